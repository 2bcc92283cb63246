// Views describe elements with `h`, and `render` changes only what differs, so that focus, selection and
// scrolling outlive each update. A string only ever becomes the content of a text node.

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap();

/** `h("td.number", {title: "Score"}, 12)`. The attributes are optional; a `key` tells siblings apart. */
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const hasAttributes = content[0]?.constructor === Object && !content[0].tag;
  const { key, ...attributes } = hasAttributes ? content.shift() : {};
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  return { tag, key, attributes, children: flatten(content) };
}

export function render(parent, ...content) {
  update(parent, flatten(content));
}

function flatten(content) {
  return content
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child.tag ? child : { tag: "#text", text: String(child) }));
}

function update(parent, children) {
  const oldIdentity = identities();
  const old = new Map([...parent.childNodes].map((node) => [oldIdentity(described.get(node) ?? {}), node]));
  const newIdentity = identities();
  const nodes = children.map((child) => old.get(newIdentity(child)) ?? create(parent, child.tag));
  // Removing first means that the nodes which stay are seldom moved, and a move loses the focus.
  const kept = new Set(nodes);
  for (const node of old.values()) if (!kept.has(node)) node.remove();
  const focused = document.activeElement;
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    fill(node, children[index]);
  });
  if (document.activeElement !== focused && focused?.isConnected) focused.focus({ preventScroll: true });
}

/** Siblings of one tag and key are told apart by their order. */
function identities() {
  const seen = new Map();
  return ({ tag, key }) => {
    const name = `${tag} ${key}`;
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return `${seen.get(name)} ${name}`;
  };
}

function create(parent, tag) {
  if (tag === "#text") return document.createTextNode("");
  const isSvg = tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function fill(node, wanted) {
  const before = described.get(node);
  if (before === wanted) return;
  described.set(node, wanted);
  if (wanted.tag === "#text") {
    if (before?.text !== wanted.text) node.textContent = wanted.text;
    return;
  }
  for (const name in { ...before?.attributes, ...wanted.attributes }) {
    const [was, value] = [before?.attributes[name], wanted.attributes[name]];
    if (was !== value) assign(node, name, value, was);
  }
  update(node, wanted.children);
}

function assign(node, name, value, was) {
  if (name.startsWith("on")) {
    node[name] = value ?? null;
  } else if (name === "style") {
    // The Content-Security-Policy forbids the attribute, but not its object model.
    for (const property in { ...was, ...value }) {
      if (was?.[property] !== value?.[property]) node.style.setProperty(property, value?.[property] ?? "");
    }
  } else if (value == null || (value === false && !name.startsWith("aria-"))) {
    node.removeAttribute(name);
  } else {
    node.setAttribute(name, value);
  }
}
