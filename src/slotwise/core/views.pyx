"""Status and explanations, as the JSON objects of the wire. These functions change nothing."""

from slotwise.core.choice cimport allowance, room_for, slots_for
from slotwise.core.native cimport sw_moment
from slotwise.core.outcomes cimport position
from slotwise.core.request cimport (
    CANCELLED,
    COMPLETED,
    FAILED,
    INTERACTIVE,
    INTERRUPTED,
    IS_PREEMPTIBLE,
    QUEUED,
    RANK_NAMES,
    RUNNING,
    STATE_NAMES,
    Lease,
)
from slotwise.core.resource cimport (
    ADMITTED_COUNT,
    COUNTERS,
    EXPIRED_COUNT,
    IDLE_MS,
    IDLE_SINCE_MS,
    INPUT_TOKENS,
    MAX_QUEUE_DEPTH,
    OUTPUT_TOKENS,
    PREEMPTED_COUNT,
    RUN_MS,
    TYPICAL_RUN_MS,
    WAIT_BUCKETS,
    WAIT_MS,
)

import itertools

from slotwise import limits

cdef int64_t max_listed = limits.STATUS_QUEUE

cdef enum:
    RIVALS_EXPLAINED = 10


cdef dict resource_view(Resource resource):
    return {"resource_id": resource.id} | resource.settings | {"policy": dict(resource.policy.values)}


cdef dict totals(State state, Resource resource):
    cdef int64_t* counts = resource.tally.counts
    cdef int64_t idle_now_ms = state.now_ms - counts[IDLE_SINCE_MS] if counts[IDLE_SINCE_MS] else 0
    return {
        "capacity": resource.capacity,
        "busy_slots": resource.busy_slots,
        "idle_slots": max(0, resource.capacity - resource.busy_slots),
        "queue_depth": resource.queue.depth,
        "max_queue_depth": counts[MAX_QUEUE_DEPTH],
        "admitted_count": counts[ADMITTED_COUNT],
        "completed_count": counts[COMPLETED],
        "failed_count": counts[FAILED],
        "cancelled_count": counts[CANCELLED],
        "interrupted_count": counts[INTERRUPTED],
        "expired_count": counts[EXPIRED_COUNT],
        "preempted_count": counts[PREEMPTED_COUNT],
        "total_wait_ms": counts[WAIT_MS],
        "total_run_ms": counts[RUN_MS],
        "total_input_tokens": counts[INPUT_TOKENS],
        "total_output_tokens": counts[OUTPUT_TOKENS],
        "estimated_tokens_running": resource.running_tokens,
        "estimated_tokens_queued": resource.queue.estimated_tokens,
        "avoidable_idle_ms": counts[IDLE_MS] + idle_now_ms,
    }


cdef dict resource_status(State state, Resource resource):
    cdef dict view = {"resource_id": resource.id, "state": resource.settings["state"]}
    view |= totals(state, resource)
    view["wait_buckets"] = [resource.tally.counts[bucket] for bucket in range(WAIT_BUCKETS, COUNTERS)]
    return view


cdef dict request_status(State state, Request request, object place):
    cdef Resource resource = <Resource>request.resource
    cdef Lease lease = request.lease
    # A request stops aging when it leaves the queue.
    cdef int64_t until_ms = state.now_ms
    if request.state != QUEUED:
        until_ms = lease.acquired_ms if request.state == RUNNING else request.ending.ended_ms
    cdef dict parts = resource.policy.parts(request, until_ms)
    cdef dict view = {
        "inference_request_id": request.id,
        "resource_id": resource.id,
        "logical_agent_id": request.origin.agent,
        "owner_id": request.origin.owner,
        "tenant_id": request.origin.tenant,
        "state": STATE_NAMES[request.state],
        "priority_class": RANK_NAMES[resource.policy.rank(request)],
        "position": place,
        "effective_priority": sum(parts.values()),
        "priority_parts": parts,
        "enqueued_at_ms": request.enqueued_ms,
        "waited_ms": until_ms - request.enqueued_ms,
        "slots": request.slots,
        "preemptible": request.flags & IS_PREEMPTIBLE != 0 and not (lease is not None and lease.protected),
        "preemptions": request.preemptions,
        "mission_id": request.origin.mission or None,
        "assignment_id": request.origin.assignment or None,
        "execution_id": request.origin.execution or None,
    }
    if lease is not None:
        view["slot"], view["fencing_token"] = lease.slots[0], lease.token
        view["acquired_at_ms"], view["expires_at_ms"] = lease.acquired_ms, lease.expires_ms
        view["yield_by_ms"] = lease.yield_by_ms or None
    return view


cdef list holders(State state, Caller caller, Resource resource):
    listed = sorted(itertools.islice(resource.running, max_listed))
    running = [resource.running[token] for token in listed]
    return [request_status(state, request, None) for request in running if state.can_read(caller, request)]


cdef list first_waiters(State state, Caller caller, Resource resource, int64_t limit, Request until):
    """The first that the caller may read, from among the first `max_listed`."""
    cdef sw_moment moment = resource.policy.moment(state.now_ms)
    cdef Request request = None
    cdef list views = []
    for place in range(1, max_listed + 1):
        request = resource.queue.after(request, moment)
        if request is None or request is until or len(views) >= limit:
            break
        if state.can_read(caller, request):
            views.append(request_status(state, request, place))
    return views


cdef dict status(State state, Caller caller, int64_t limit):
    cdef Resource resource
    cdef list resources = [], queue = []
    cdef dict aggregate = totals(state, Resource(0))
    for resource in state.resources_of(caller):
        resources.append(view := resource_status(state, resource))
        for name in aggregate:
            aggregate[name] += view[name]
        if limit:
            queue += holders(state, caller, resource) + first_waiters(state, caller, resource, limit, None)
    return {"resources": resources, "queue": queue, "aggregate": aggregate, "observed_at_ms": state.now_ms}


cdef str why_ahead(dict rival, dict own):
    lead = rival["effective_priority"] - own["effective_priority"]
    if lead == 0:
        sooner = rival["enqueued_at_ms"] < own["enqueued_at_ms"]
        return "the same score, and it came first" if sooner else "the same score and time, and a smaller id"
    gaps = [(amount - own["priority_parts"][part], part) for part, amount in rival["priority_parts"].items()]
    return f"scores {lead:,} more, mostly for {max(gaps)[1]}"


cdef str why_waiting(Request request, int64_t ahead):
    cdef Resource resource = <Resource>request.resource
    if not resource.available:
        return f"{resource.id} is unavailable, and admits nothing"
    if request.slots > slots_for(resource, request.rank):
        usable = max(0, slots_for(resource, request.rank))
        return f"it needs {request.slots} of the slots, and its class may use {usable}"
    if allowance(resource, request) == 0:
        return "its agent or its grant already runs as many requests as it may"
    cause = f"{resource.busy_slots} of {resource.capacity} slots are held"
    if room_for(resource, INTERACTIVE) and not room_for(resource, request.rank):
        cause += " and the rest are reserved for interactive requests"
    if resource.yielding_slots:
        cause += f", {resource.yielding_slots} asked to yield"
    cause += f"; {ahead:,} ahead by score" if ahead else "; it is next by score"
    return cause + (", though within a class the least served agent goes first" if resource.fair else "")


cdef object estimated_wait_ms(State state, Request request, int64_t ahead):
    """Supposes that every run takes as long as recent ones did. None where there is nothing to go by."""
    cdef Resource resource = <Resource>request.resource
    cdef Request holder
    cdef int64_t run_ms = resource.tally.counts[TYPICAL_RUN_MS], slots = slots_for(resource, request.rank)
    if request.state != QUEUED:
        return 0
    if not resource.available or slots < request.slots:
        return None
    free_in_ms = []
    for holder in itertools.islice(resource.running.values(), max_listed):
        if holder.lease.yield_by_ms and holder.rank < request.rank:
            free_in_ms.append(0)
        elif run_ms:
            # One that has already outrun the usual is taken to have a usual run still to go.
            left_ms = holder.lease.acquired_ms + run_ms - state.now_ms
            free_in_ms.append(left_ms if left_ms > 0 else run_ms)
    free_in_ms.sort()
    if ahead % slots >= len(free_in_ms) or not (run_ms or ahead < slots):
        return (ahead // slots + 1) * run_ms or None
    return ahead // slots * run_ms + free_in_ms[ahead % slots]


cdef dict explanation(State state, Caller caller, Request request):
    cdef Resource resource = <Resource>request.resource
    cdef int64_t ahead = position(state, request) - 1 if request.state == QUEUED else 0
    cdef dict own = request_status(state, request, ahead + 1 if request.state == QUEUED else None)
    cdef list rivals = first_waiters(state, caller, resource, RIVALS_EXPLAINED, request) if ahead else []
    if request.state == QUEUED:
        summary = f"Waiting: {why_waiting(request, ahead)}."
    elif request.state == RUNNING:
        summary = f"Running in slot {request.lease.slots[0]} of {resource.id}."
    else:
        reason = f" ({request.ending.reason})" if request.ending.reason else ""
        summary = f"Ended {STATE_NAMES[request.state]}{reason}."
    return {
        "inference_request_id": request.id,
        "request": own,
        "resource": resource_status(state, resource),
        "summary": summary,
        "ahead_count": ahead,
        "ahead": [rival | {"why": why_ahead(rival, own)} for rival in rivals],
        "holders": holders(state, caller, resource),
        "estimated_wait_ms": estimated_wait_ms(state, request, ahead),
    }
