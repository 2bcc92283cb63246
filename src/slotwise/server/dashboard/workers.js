// The machines that have joined this server, and their pools.

import { get, nowMs, path, post } from "./api.js";
import { confirmThen } from "./dialogs.js";
import { h } from "./dom.js";
import { NONE, ago, count, plural } from "./format.js";
import {
  action,
  actionsColumn,
  card,
  empty,
  figures,
  heading,
  meter,
  name,
  pager,
  pill,
  search,
  table,
  tags,
} from "./widgets.js";

const ROWS_SHOWN = 100;
const MEMBERS_NAMED = 6;
const DRAIN = {
  verb: "Drain",
  consequence: "It gets no new work, and goes offline once its claims have ended.",
  done: "Worker is draining.",
};
const RECOVER = {
  verb: "Recover",
  consequence: "It takes work again once it has reconciled its claims with the server.",
  done: "Worker is recovering.",
};
const MOVES = {
  REGISTERED: [DRAIN],
  READY: [DRAIN],
  BUSY: [DRAIN],
  RECOVERING: [DRAIN],
  DRAINING: [RECOVER],
  OFFLINE: [RECOVER],
};

const labelsOf = (labels) => Object.entries(labels ?? {}).map(([key, value]) => `${key}=${value}`);
const tagsOrNone = (texts) => (texts.length ? tags(texts) : NONE);

export function open(page) {
  const [workerPager, poolPager] = [pager(ROWS_SHOWN, page.redraw), pager(ROWS_SHOWN, page.redraw)];
  let filter = "";

  function moveButton(worker, { verb, consequence, done }) {
    const run = () => post(path`v1/workers/${worker.worker_id}/${verb.toLowerCase()}`).then(() => done);
    const ask = () =>
      confirmThen({ verb: `${verb} worker`, subject: worker.name, consequence, run }, page.refresh);
    return action(verb, worker.name, ask);
  }

  const workerColumns = [
    ["Worker", (worker) => h("b", name(worker.name))],
    ["State", (worker) => pill(worker.lifecycle)],
    ["Health", (worker) => pill(worker.health), "minor"],
    ["Load", ({ capacity }) => use(capacity.active, capacity.concurrency), "minor"],
    [
      "Capabilities and labels",
      (worker) => tagsOrNone([...worker.granted_capabilities, ...labelsOf(worker.labels)]),
      "minor wide",
    ],
    ["Version", (worker) => name(worker.version || NONE), "minor"],
    ["Last seen", (worker) => ago(worker.last_seen, nowMs()), "minor"],
    actionsColumn((worker) => (MOVES[worker.lifecycle] ?? []).map((move) => moveButton(worker, move))),
  ];

  function draw({ workers, pools, ready, busy }) {
    const matching = workers.filter((worker) =>
      [worker.name, ...labelsOf(worker.labels)].join(" ").toLowerCase().includes(filter),
    );
    const setFilter = (text) => ((filter = text.toLowerCase()), page.redraw());
    const join = `slotwise worker join ${new URL(".", location).href.slice(0, -1)} --token GRANT`;
    const advice = /^(localhost|127\.[\d.]+|\[::1\])$/.test(location.hostname)
      ? "A worker adds its models and runs ops. From another machine, join at an address that it can reach (see --host):"
      : "Another machine adds its models and runs ops once it has joined:";
    const none = workers.length
      ? empty("No worker matches", "Clear the filter to see them all.")
      : empty("No workers yet", advice, join);
    return [
      heading(
        "Workers",
        "Other machines that serve models and run ops.",
        workers.length > 0 && search("Filter workers", setFilter),
      ),
      workers.length > 0 && totals(workers, pools, ready, busy),
      card(
        { key: "workers", title: "Machines" },
        matching.length
          ? table("Workers", workerColumns, workerPager.first(matching), (worker) => worker.worker_id)
          : none,
        workerPager.more(matching),
      ),
      card(
        { key: "pools", title: "Pools" },
        pools.length
          ? table("Pools", poolColumns(workers), poolPager.first(pools), (pool) => pool.pool_id)
          : empty(
              "No pools",
              "A pool is a set of workers that an op can be placed on.",
              "slotwise pool create NAME",
            ),
        poolPager.more(pools),
      ),
    ];
  }

  return { title: "Workers", needsGrant: true, load, draw };
}

async function load() {
  const mesh = await get("v1/mesh/status");
  while (mesh.next) {
    const { workers, next } = await get("v1/workers", { after: mesh.next });
    Object.assign(mesh, { workers: [...mesh.workers, ...workers], next });
  }
  mesh.workers.sort((a, b) => a.name.localeCompare(b.name));
  return mesh;
}

function use(active, most) {
  const text = `${count(active)} of ${count(most)}`;
  return h("span.use", meter(text, most, [[active, "active"]]), text);
}

function totals(workers, pools, ready, busy) {
  const claims = workers.reduce((sum, worker) => sum + worker.claims.length, 0);
  return figures(
    ["Ready", count(ready), "with room for more"],
    ["Busy", count(busy), "at their capacity"],
    ["Not taking work", count(workers.length - ready - busy), "joining, draining or offline"],
    ["Claims", count(claims), `on ${plural(workers.length, "worker")}, in ${plural(pools.length, "pool")}`],
  );
}

function poolColumns(workers) {
  const names = new Map(workers.map((worker) => [worker.worker_id, worker.name]));
  const members = ({ worker_ids: ids }) => {
    const named = ids.slice(0, MEMBERS_NAMED).map((id) => names.get(id) ?? id);
    if (!ids.length) return h("span.note", "any worker that qualifies");
    return tags(
      ids.length > MEMBERS_NAMED ? [...named, `and ${count(ids.length - MEMBERS_NAMED)} more`] : named,
    );
  };
  return [
    ["Pool", (pool) => h("b", name(pool.name))],
    ["Members", members],
    [
      "Requires",
      (pool) => tagsOrNone([...pool.capabilities, ...labelsOf(pool.required_labels)]),
      "minor wide",
    ],
    ["Most claims", (pool) => count(pool.max_concurrency), "number minor"],
  ];
}
