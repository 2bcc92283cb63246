"""The guarantees that a history must keep. Each rule yields its violations.

A history ends with an audit: once every client has stopped, a status, a `get` of every request, and a listing
of the jobs and the grants.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict

FINAL_STATES = ("COMPLETED", "FAILED", "CANCELLED", "INTERRUPTED")
LIVE = ("queued", "admitted", "renewed", "active")
# `cancel` refuses an unknown request and an ended one in the same words.
SAYS_NOTHING = (None, "error", "not_found")


def no_call_is_refused(evidence):
    yield from (str(call) for call in evidence.calls if call.status == "error")


def no_request_is_lost(evidence):
    for request in evidence.requests:
        denials = [
            call
            for call in request.calls
            if call.status == "unknown" or call.reply.get("reason") == "unknown_request"
        ]
        proofs = [call for call in request.calls if call.status not in SAYS_NOTHING and call not in denials]
        known_ms = min((call.answered_ms for call in proofs), default=math.inf)
        for call in denials:
            if call.sent_ms > known_ms:
                yield f"{request.id} was acknowledged, and then {call}"


def endings_stay(evidence):
    for request in evidence.requests:
        endings = [(call, ending) for call in request.calls if (ending := _ending(call))]
        if len({ending for _, ending in endings}) > 1 or sum(call.op == "release" for call, _ in endings) > 1:
            yield f"{request.id} ended in several ways: {'; '.join(str(call) for call, _ in endings)}"
        ended_ms = min((call.answered_ms for call, _ in endings), default=math.inf)
        for call in request.calls:
            if call.sent_ms > ended_ms and call.status in LIVE:
                yield f"{request.id} had ended, and then {call}"


def endings_have_a_cause(evidence):
    for request in evidence.requests:
        for ending in set(filter(None, map(_ending, request.calls))):
            causes = {
                None: ending in map(_released_as, request.attempts_to("release")),
                "cancelled": request.attempts_to("cancel"),
                "waiter_gone": request.calls[0].op == "acquire" and not all(c.reply for c in request.calls),
                "holder_gone": request.holder_gone_ms < math.inf,
                "queue_timeout": request.terms.get("queue_wait_timeout_ms"),
                # `leases_last` says whether these came too soon.
                "expired": True,
                "unclaimed": True,
            }
            if not causes.get(ending[1]):
                yield f"{request.id} ended as {ending}, and nothing caused that"


def leases_last(evidence):
    snapshots = evidence.answered("status")
    for lease in evidence.leases:
        for call in _during(lease, lease.request.calls):
            if lease.is_meant_by(call) and call.status not in ("admitted", "renewed", "active", "error"):
                yield f"{lease} was held, and {call}"
        first = bisect.bisect(snapshots, lease.heard_ms, key=lambda call: call.sent_ms)
        last = bisect.bisect(snapshots, lease.expires_ms, key=lambda call: call.sent_ms)
        for call in _during(lease, snapshots[first:last]):
            if lease.token not in (each["fencing_token"] for each in _running(call)):
                yield f"{lease} was held, and the status at {call.sent_ms:.0f} lacks it"


def an_attempt_is_admitted_once(evidence):
    for request in evidence.requests:
        for earlier, later in itertools.pairwise(request.leases):
            if not any(map(earlier.is_meant_by, request.attempts_to("requeue"))):
                yield f"{later} came after {earlier}, which was not requeued"


def a_slot_has_one_holder(evidence):
    by_slot = defaultdict(list)
    for lease in sorted(evidence.leases, key=lambda lease: lease.token):
        for slot in lease.slots:
            by_slot[lease.resource_id, slot].append(lease)
    for (resource_id, slot), leases in by_slot.items():
        for earlier, later in itertools.pairwise(leases):
            if later.acquired_ms < math.floor(earlier.held_until_ms):
                yield f"slot {slot} of {resource_id} went to {later} while {earlier} had it"
    for call in evidence.answered("status"):
        holders = Counter((each["resource_id"], each["slot"]) for each in _running(call))
        for (resource_id, slot), count in holders.items():
            if count > 1:
                yield f"slot {slot} of {resource_id} has {count} holders in the status at {call.sent_ms:.0f}"


def holders_fit_the_capacity(evidence):
    for lease in evidence.leases:
        if max(lease.slots) >= evidence.capacities[lease.resource_id]:
            yield f"{lease} has slot {max(lease.slots)}, which {lease.resource_id} does not have"
    for call in evidence.answered("status"):
        for resource_id, capacity in evidence.capacities.items():
            held = sum(each["slots"] for each in _running(call) if each["resource_id"] == resource_id)
            if held > capacity:
                yield f"{held} slots of {resource_id} are held in the status at {call.sent_ms:.0f}"


def tokens_rise(evidence):
    for lower, higher in itertools.pairwise(sorted(evidence.leases, key=lambda lease: lease.token)):
        if lower.token == higher.token:
            yield f"{lower} and {higher} have one token"
        elif lower.acquired_ms > higher.acquired_ms:
            yield f"{lower} was acquired after {higher}"
    # The same by the callers' clock, which does not rely on what the ledger says of the time.
    heard = sorted(evidence.leases, key=lambda lease: lease.heard_ms)
    highest = list(itertools.accumulate((lease.token for lease in heard), max, initial=0))
    for lease in heard:
        known = highest[bisect.bisect_left(heard, lease.request.calls[0].sent_ms, key=lambda e: e.heard_ms)]
        if known > lease.token:
            yield f"{lease} was asked for after token {known} had been given out"


def nothing_is_left_over(evidence):
    ended = Counter()
    for request in evidence.requests:
        audit = request.calls[-1]
        if audit.status == "terminal":
            ended[request.terms["resource_id"], audit.reply["state"]] += 1
        elif audit.status != "unknown":
            yield f"{request.id} has not ended: {audit}"
    for resource in evidence.answered("status")[-1].reply["resources"]:
        name, busy, waiting = resource["resource_id"], resource["busy_slots"], resource["queue_depth"]
        if busy or waiting:
            yield f"{name} is left with {busy} busy slots and {waiting} waiters"
        for state in FINAL_STATES:
            if (counted := resource[f"{state.lower()}_count"]) != ended[name, state]:
                yield f"{name} counts {counted} requests as {state}, and {ended[name, state]} were found"


def no_job_is_lost(evidence):
    found = {job["job_id"]: job["status"] for job in _listed(evidence, "jobs")}
    for job_id in (call.reply["job_id"] for call in evidence.answered("submit_job")):
        if found.get(job_id) != "success":
            yield f"{job_id} was accepted, and is {found.get(job_id, 'missing')}"


def no_grant_is_lost(evidence):
    found = {grant["grant_id"]: grant["state"] for grant in _listed(evidence, "grants")}
    allowed = {call.reply["grant_id"]: ("active",) for call in evidence.answered("issue_grant")}
    allowed |= {call.body["grant_id"]: ("active", "revoked") for call in evidence.sent("revoke_grant")}
    allowed |= {call.body["grant_id"]: ("revoked",) for call in evidence.answered("revoke_grant")}
    for grant_id, states in allowed.items():
        if found.get(grant_id) not in states:
            yield f"{grant_id} should be {' or '.join(states)}, and is {found.get(grant_id, 'missing')}"


RULES = (
    no_call_is_refused,
    no_request_is_lost,
    endings_stay,
    endings_have_a_cause,
    leases_last,
    an_attempt_is_admitted_once,
    a_slot_has_one_holder,
    holders_fit_the_capacity,
    tokens_rise,
    nothing_is_left_over,
    no_job_is_lost,
    no_grant_is_lost,
)


def violations(evidence):
    return [f"{rule.__name__}: {violation}" for rule in RULES for violation in rule(evidence)]


def _ending(call):
    """The state, reason and input tokens with which a reply says that its request ended, if it does."""
    match call.status:
        case "released":
            return _released_as(call)
        case "cancelled":
            return "CANCELLED", call.reply.get("reason", "cancelled"), None
        case "queue_timeout":
            return "CANCELLED", "queue_timeout", None
        case "terminal":
            return call.reply["state"], call.reply.get("reason"), call.reply.get("usage", {}).get("input")
    return None


def _released_as(release):
    return release.body["state"], None, (release.body.get("usage") or {}).get("input")


def _during(lease, calls):
    until_ms = lease.held_until_ms
    return [call for call in calls if lease.heard_ms < call.sent_ms and call.answered_ms < until_ms]


def _running(status):
    return [each for each in status.reply["queue"] if each["state"] == "RUNNING"]


def _listed(evidence, things):
    return [each for page in evidence.answered(f"list_{things}") for each in page.reply[things]]
