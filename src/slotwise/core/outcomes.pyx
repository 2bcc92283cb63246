"""What a caller is told of one request, as the JSON objects of the wire.

Each is a filled-in copy of a form, which takes much less time than adding its keys one by one.
"""

from slotwise.core.request cimport QUEUED, RUNNING, STATE_NAMES, Lease
from slotwise.core.resource cimport Resource

from slotwise import limits

cdef int64_t exact_position = limits.EXACT_POSITION


cdef dict form(str names):
    """The attributes of an instance, whose copies share one table of keys and so hold only their values."""
    kind = type("Form", (), {})
    # CPython fits the table to its keys over the first few dozen instances.
    for _ in range(32):
        blank = kind()
        for name in names.split():
            setattr(blank, name, None)
    return vars(blank)


cdef dict PLAIN = form("status inference_request_id")
cdef dict IN_QUEUE = form("status inference_request_id position")
cdef dict IN_SLOT = form("status inference_request_id admitted")
cdef dict ADMITTED = form("inference_request_id resource_id logical_agent_id slot lease")
cdef dict LEASE = form("owner_id lease_id fencing_token slot acquired_at_ms expires_at_ms")
IN_QUEUE["status"], IN_SLOT["status"] = "queued", "admitted"


cdef int64_t position(State state, Request request) except -1:
    cdef Resource resource = <Resource>request.resource
    return 1 + resource.queue.count_ahead(request, resource.policy.moment(state.now_ms), exact_position)


cdef dict plain(str status, object id):
    cdef dict reply = PLAIN.copy()
    reply["status"], reply["inference_request_id"] = status, id
    return reply


cdef dict admitted(Request request, bint to_owner):
    cdef Lease lease = request.lease
    cdef dict terms = LEASE.copy(), view = ADMITTED.copy()
    terms["owner_id"], terms["lease_id"], terms["fencing_token"] = request.origin.owner, lease.id, lease.token
    terms["acquired_at_ms"], terms["expires_at_ms"] = lease.acquired_ms, lease.expires_ms
    terms["slot"] = view["slot"] = lease.slots[0]
    if not to_owner:
        del terms["lease_id"]
    if request.slots > 1:
        terms["slots"] = list(lease.slots)
    if lease.yield_by_ms:
        terms["yield_by_ms"] = lease.yield_by_ms
    view["inference_request_id"], view["resource_id"] = request.id, (<Resource>request.resource).id
    view["logical_agent_id"], view["lease"] = request.origin.agent, terms
    return view


cdef dict ended(Request request):
    cdef dict reply = plain("terminal", request.id)
    reply["state"] = STATE_NAMES[request.state]
    if request.ending.reason:
        reply["reason"] = request.ending.reason
    if request.ending.message:
        reply["error_message"] = request.ending.message
    if request.ending.input_tokens or request.ending.output_tokens:
        reply["usage"] = {"input": request.ending.input_tokens, "output": request.ending.output_tokens}
    return reply


cdef dict present(State state, Request request, bint to_owner):
    cdef dict reply
    if request.state == QUEUED:
        reply = IN_QUEUE.copy()
        reply["position"] = position(state, request)
    elif request.state == RUNNING:
        reply = IN_SLOT.copy()
        reply["admitted"] = admitted(request, to_owner)
    else:
        return ended(request)
    reply["inference_request_id"] = request.id
    return reply
