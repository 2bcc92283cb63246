// Follows a log by its cursor, and keeps the end of it.

import { get } from "./api.js";
import { h } from "./dom.js";
import { clock } from "./format.js";
import { empty, name } from "./widgets.js";

const TAIL = 300;
const KEPT_LINES = 1_000;
const LINE_CHARS = 2_000;
const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export class LogFeed {
  #route;
  #query;
  #namesOps;
  #after = null;
  #lines = [];

  constructor(route, query = {}, { namesOps = false } = {}) {
    [this.#route, this.#query, this.#namesOps] = [route, query, namesOps];
  }

  async read() {
    const ask = (where) => get(this.#route, { ...this.#query, ...where, limit: TAIL });
    let page = await ask(this.#after === null ? { tail: TAIL } : { after: this.#after });
    // Output that comes faster than anyone could read is skipped, so that the end stays in sight.
    const isBehind = page.has_more;
    if (isBehind) {
      const last = await ask({ tail: TAIL });
      const fresh = last.logs.filter((entry) => entry.seq > page.next_after);
      this.#add(page.logs);
      page = { ...last, logs: fresh, missed: fresh.length === TAIL };
    }
    if (page.missed && this.#after !== null) {
      this.#lines.push(h("div.line.info", { key: `gap ${page.next_after}` }, "… lines skipped …"));
    }
    this.#add(page.logs);
    this.#after = page.next_after;
  }

  draw() {
    if (this.#after === null) return h("p.loading", "Loading…");
    if (!this.#lines.length) return empty("No output", "Lines appear here as they are written.");
    // The stylesheet reverses this box, which keeps it scrolled to the end until the reader scrolls away.
    return h(
      "div.log",
      { role: "log", "aria-live": "off", "aria-label": "Log", tabindex: 0 },
      h("div", this.#lines),
    );
  }

  #add(entries) {
    this.#lines = [...this.#lines, ...entries.map((entry) => this.#line(entry))].slice(-KEPT_LINES);
  }

  #line({ seq, op_id, type, stream, timestamp, message }) {
    const text =
      message.slice(0, LINE_CHARS).replace(TERMINAL_CODES, "") + (message.length > LINE_CHARS ? "…" : "");
    return h(
      "div.line",
      { key: seq, class: stream ?? type },
      h("time", clock(timestamp)),
      this.#namesOps && name(op_id),
      h("span", text),
    );
  }
}
