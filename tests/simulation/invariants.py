"""What has to hold after every step. The core is seen only through its own read calls."""

import difflib
import json
import math
from operator import itemgetter

from slotwise.core.call import Call
from slotwise.core.caller import EMBEDDED, Caller
from tests.simulation import oracle
from tests.simulation.workload import CALLERS, IDS

CAPACITY = "holders never exceed capacity, and each has slots of its own"
TOKENS = "fencing tokens rise"
DURABILITY = "nothing acknowledged is lost"
AGREEMENT = "every replica agrees with a fresh load"
IDLENESS = "no slot idles beside an eligible waiter"
ORDER = "the order is the oracle's"
ANSWERS = "every call gets the answer that the model gives"
WAKING = "a process is woken when one of its waits can end"
TIME = "ledger time never runs backwards or slow"
RUNNING = "nothing raises"

ONLOOKERS = [
    Caller(tenant, owner_id="onlooker", operator=True)
    for tenant in sorted({each.tenant_id for each in CALLERS})
]
QUESTIONS = {"commands": [{"op": "get", "inference_request_id": id} for id in IDS]}

_REQUEST_FIELDS = ("tenant_id", "inference_request_id", "resource_id", "enqueued_at_ms", "slots")
_WAITER_FIELDS = (*_REQUEST_FIELDS, "preemptions", "priority_class", "effective_priority")
_of_waiter = itemgetter(*_WAITER_FIELDS)
_of_holder = itemgetter(*_WAITER_FIELDS, "fencing_token", "slot", "expires_at_ms", "yield_by_ms")
_of_resource = itemgetter("resource_id", "capacity", "state")
_of_agent = itemgetter("tenant_id", "owner_id", "logical_agent_id")
_of_span = itemgetter("resource_id", "slot")


class Broken(Exception):
    def __init__(self, invariant, detail):
        super().__init__(invariant, detail)
        self.invariant, self.detail = invariant, detail


def require(condition, invariant, detail, *values):
    if not condition:
        raise Broken(invariant, detail.format(*values))


def glance():
    """The reads that follow each step: the holders and waiters, and which slots are held."""
    return [Call.of("status", EMBEDDED, {}), Call.of("timeline", EMBEDDED, {"since_ms": 1 << 60})]


def survey():
    """The reads that show all that can be seen of a state. An onlooker's questions claim no lease."""
    reads = [Call.of(op, EMBEDDED, {}) for op in ("status", "timeline", "list_resources")]
    return reads + [Call.of("batch", onlooker, QUESTIONS) for onlooker in ONLOOKERS]


def picture(reads):
    status, timeline, *rest = (each.result for each in reads)
    # A timeline lists the holders in no particular order.
    return [status, sorted(timeline["spans"], key=itemgetter("tenant_id", "inference_request_id")), *rest]


def check_agreement(seen, loaded):
    if seen != loaded:
        ours, theirs = (json.dumps(each, indent=1, sort_keys=True).splitlines() for each in (seen, loaded))
        changes = difflib.unified_diff(ours, theirs, "the replica", "a fresh load", n=8, lineterm="")
        raise Broken(AGREEMENT, "\n".join(changes))


def check_time(process, host, committed_ms):
    now_ms, earliest_ms = process.ledger.machine.now_ms, max(committed_ms, host.wall_ms)
    if process.last_round:
        then_ms, uptime_ms = process.last_round
        earliest_ms = max(earliest_ms, then_ms + host.uptime_ms - uptime_ms)
    require(now_ms >= earliest_ms, TIME, "it is {}, and ought to be {} or later", now_ms, earliest_ms)
    process.last_round = now_ms, host.uptime_ms


def check_waking(processes, calls):
    """Nothing polls, so a process with waits needs a ring or a timer for whatever could end one."""
    for process in processes:
        if (parked := calls.parked[process.pid]) and not process.is_woken:
            for order in parked:
                require(not calls.is_due(order), WAKING, "process {} sleeps on {}", process.pid, order)
            due_ms = min([each.due_ms or math.inf for each in calls.model.live()])
            alarm_ms = process.ledger.machine.alarm_ms or math.inf
            require(alarm_ms <= due_ms, WAKING, "process {} sleeps past {}", process.pid, due_ms)


class Inspector:
    """Checks one step after another, from a `glance` at each."""

    def __init__(self, model):
        self.model, self.tokens, self.last_token = model, set(), 0

    def check(self, status, timeline):
        model, queue = self.model, status["queue"]
        holders = [each for each in queue if each["position"] is None]
        resources = set(map(_of_resource, status["resources"]))
        registered = {(each.id, each.capacity, each.state) for each in model.resources.values()}
        require(resources == registered, DURABILITY, "there are {} in place of {}", resources, registered)
        self.check_slots(status, holders, timeline["spans"])
        self.check_arrivals(holders)
        seen = [_of_waiter(each) if each["position"] else _of_holder(each) for each in queue]
        if seen != (expected := self.listing()):
            raise self.diagnose(seen, expected)
        for resource in model.resources.values():
            if resource.waiters and oracle.room(resource, oracle.INTERACTIVE):
                require(not is_idling(resource), IDLENESS, "{} has room for a waiter: {}", resource.id, seen)

    def check_slots(self, status, holders, spans):
        slots = list(map(_of_span, spans))
        counts = len(slots), len(set(slots)), sum([each["slots"] for each in holders])
        require(
            counts == (status["aggregate"]["busy_slots"],) * 3, CAPACITY, "{} are held by {}", slots, holders
        )
        depth = status["aggregate"]["queue_depth"]
        require(depth == len(status["queue"]) - len(holders), DURABILITY, "{} are said to wait", depth)

    def check_arrivals(self, holders):
        tokens = {each["fencing_token"] for each in holders}
        require(len(tokens) == len(holders), TOKENS, "two share a token: {}", holders)
        for each in holders:
            if (token := each["fencing_token"]) not in self.tokens:
                require(token > self.last_token, TOKENS, "{} follows {}", token, self.last_token)
                resource = self.model.resources[each["resource_id"]]
                here = [other for other in holders if other["resource_id"] == resource.id]
                require(had_room(each, here, resource), CAPACITY, "{} joined {}", each, resource.settings)
        self.tokens, self.last_token = tokens, max(self.last_token, *tokens, 0)

    def listing(self):
        """What `status` ought to list, as `_of_holder` and `_of_waiter` would have it."""
        rows, now_ms = [], self.model.now_ms
        for id, resource in sorted(self.model.resources.items()):
            interval_ms, weight = resource.policy["aging_interval_ms"], resource.policy["aging_weight"]
            for each in resource.holders + oracle.in_order(resource, now_ms):
                lease = each.lease
                aging = ((lease.acquired_ms if lease else now_ms) - each.enqueued_ms) // interval_ms * weight
                rank = oracle.CLASS_NAMES[each.rank]
                row = (
                    *each.key,
                    id,
                    each.enqueued_ms,
                    each.slots,
                    each.preemptions,
                    rank,
                    each.score + aging,
                )
                rows.append(
                    (*row, lease.token, lease.slots[0], lease.expires_ms, lease.yield_by_ms) if lease else row
                )
        return rows

    def diagnose(self, seen, expected):
        def requests(rows):
            return {row[: len(_REQUEST_FIELDS)] for row in rows}

        def holders(rows):
            return {row[:2] for row in rows if len(row) > len(_WAITER_FIELDS)}

        if requests(seen) != requests(expected):
            invariant = DURABILITY
        elif holders(seen) < holders(expected):
            invariant = IDLENESS
        elif holders(seen) != holders(expected) or [row[:2] for row in seen] != [row[:2] for row in expected]:
            invariant = ORDER
        else:
            invariant = DURABILITY
        lines = ["the core lists", *map(str, seen), "and the model", *map(str, expected)]
        return Broken(invariant, "\n".join(lines))


def is_idling(resource):
    """Only a waiter that is saving up several slots may hold back one that fits."""
    eligible = list(filter(oracle.is_eligible, resource.waiters))
    saving_up = any(each.slots > 1 and not oracle.fits(each) for each in eligible)
    return any(map(oracle.fits, eligible)) and not saving_up


def had_room(arrival, holders, resource):
    """A lowered capacity or cap may be exceeded while it drains, but never by an admission."""
    ordinary = [each for each in holders if each["priority_class"] != "interactive"]
    unreserved = resource.capacity - resource.reserved_slots
    alike = [each for each in holders if _of_agent(each) == _of_agent(arrival)]
    return (
        resource.state == "available"
        and arrival["slot"] + arrival["slots"] <= resource.capacity
        and sum(each["slots"] for each in holders) <= resource.capacity
        and (arrival not in ordinary or sum(each["slots"] for each in ordinary) <= unreserved)
        and len(alike) <= (resource.max_per_agent or math.inf)
    )
