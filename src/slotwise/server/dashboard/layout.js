// Places a job's ops in columns: each to the right of all that it needs, and group after group.

/** Gives `nodes` by id, `columns` of nodes from the top, and `groups` with their first and last column. */
export function layOut(ops) {
  const nodes = new Map(
    ops.map((op) => [op.id, { id: op.id, needs: [], dependents: [], column: 0, row: 0 }]),
  );
  for (const op of ops) {
    for (const needed of op.depends_on) {
      nodes.get(op.id).needs.push(nodes.get(needed));
      nodes.get(needed).dependents.push(nodes.get(op.id));
    }
  }
  const columns = [];
  const groups = [];
  for (const [name, members] of Map.groupBy(ops, (op) => op.group)) {
    const first = columns.length;
    const group = { name, first, isImplicit: members.length === 1 && name.startsWith(members[0].id) };
    for (const layer of layers(members.map((op) => nodes.get(op.id)))) {
      // Ordering by the mean row of what they need keeps most edges from crossing.
      const pull = new Map(layer.map((node) => [node, mean(node.needs.map((needed) => needed.row))]));
      layer.sort((a, b) => pull.get(a) - pull.get(b));
      layer.forEach((node, row) => Object.assign(node, { column: columns.length, row, group }));
      columns.push(layer);
    }
    groups.push(Object.assign(group, { last: columns.length - 1 }));
  }
  return { nodes, columns, groups };
}

/** Peels off, again and again, the members that need no other member which is left. */
function* layers(members) {
  const inside = new Set(members);
  const unmet = new Map(
    members.map((node) => [node, node.needs.filter((needed) => inside.has(needed)).length]),
  );
  let layer = members.filter((node) => unmet.get(node) === 0);
  while (layer.length) {
    yield layer;
    const next = [];
    for (const dependent of layer.flatMap((node) => node.dependents).filter((node) => inside.has(node))) {
      unmet.set(dependent, unmet.get(dependent) - 1);
      if (unmet.get(dependent) === 0) next.push(dependent);
    }
    layer = next;
  }
}

const mean = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / (numbers.length || 1);
