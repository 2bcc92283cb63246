"""The commands that answer at once. Each checks its caller and its fields, and then applies a rule."""

from cpython.unicode cimport PyUnicode_DecodeASCII
from libc.stdint cimport INT64_MAX, int64_t

from slotwise.core cimport rules, views
from slotwise.core.choice cimport allowance, room_for
from slotwise.core.fields cimport (
    can_use,
    flag_at,
    name_in,
    number_in,
    object_at,
    owner_of,
    read_holder,
    read_request,
    read_urgency,
    resource_named,
)
from slotwise.core.request cimport (
    CANCELLED,
    COMPLETED,
    INTERRUPTED,
    QUEUED,
    RUNNING,
    STATE_NAMES,
    Ending,
)
from slotwise.core.resource cimport Resource
from slotwise.core.state cimport Peer

import reprlib

from slotwise import limits
from slotwise.errors import Conflict, Forbidden, InvalidInput, NotFound, QueueFull, SlotwiseError, TooLarge

cdef int64_t max_count = limits.COUNT

cdef enum:
    SERIAL_DIGITS = 14
    STATUS_QUEUE_DEFAULT = 100


cdef Request visible_request(State state, object caller, dict body):
    """The request that the body names, or None if there is none that the caller may know of."""
    cdef str id = name_in(body, "inference_request_id", True)
    cdef Request request = state.find(caller.tenant_id, id)
    if request is None and caller.operator:
        request = state.find_in_any_tenant(id)
    return request if request is not None and views.can_read(caller, request) else None


cdef bint owns(object caller, dict body, Request request) except -1:
    origin = request.origin
    return origin.owner == owner_of(caller, body) and (origin.tenant, origin.subject) == (
        caller.tenant_id, caller.subject
    )


cdef dict tell(State state, object caller, dict body, Request request):
    """A request's present state. Its owner, by hearing of a lease, claims the whole of it."""
    cdef bint to_owner = request.state == RUNNING and owns(caller, body, request)
    if to_owner and request.lease.unclaimed:
        if state.read_only:
            to_owner = False
        else:
            rules.claim(state, request)
    return views.outcome(state, request, to_owner)


cdef str fresh_id(State state, str tenant):
    """`r` and a fixed-width number that follows the clock, so ids sort by arrival and never repeat."""
    cdef char[1 + SERIAL_DIGITS] text
    cdef const char* hexadecimal = "0123456789abcdef"
    cdef int digit
    text[0] = b"r"
    while True:
        state.last_serial = max(state.last_serial + 1, state.now_ms * 1000)
        for digit in range(SERIAL_DIGITS):
            text[SERIAL_DIGITS - digit] = hexadecimal[state.last_serial >> (4 * digit) & 15]
        id = PyUnicode_DecodeASCII(text, sizeof(text), NULL)
        if state.find(tenant, id) is None:
            return id


cdef int check_room(Resource resource, Request request) except -1:
    if request.slots > resource.capacity > 0:
        message = f"slots is {request.slots}, and {resource.id!r} has only {resource.capacity}"
        raise InvalidInput(message, code="too_many_slots")
    if resource.queue.depth >= resource.max_queue:
        if request.slots > room_for(resource, resource.policy.rank(request)) or not allowance(resource, request):
            message = f"the queue of {resource.id!r} is at its max_queue of {resource.max_queue}; retry later"
            raise QueueFull(message)
    return 0


cdef Request known_or_new(State state, object caller, dict body, int flags, bint* created):
    cdef Request request = read_request(state, caller, body)
    cdef Peer holder = None if body.get("holder") is None else read_holder(body["holder"], state.host)
    cdef Request known = state.find(request.origin.tenant, request.id) if request.id else None
    created[0] = known is None
    if known is not None:
        if not views.can_read(caller, known):
            message = f"inference_request_id {request.id!r} belongs to someone else; choose another"
            raise Conflict(message, code="id_taken")
        return known
    check_room(<Resource>request.resource, request)
    request.flags |= flags
    request.id = request.id or fresh_id(state, request.origin.tenant)
    if holder is not None:
        request.holder = holder.key
        if holder.key not in state.peers:
            rules.introduce(state, holder)
    rules.add(state, request)
    return request


cdef dict enqueue(State state, object caller, dict body):
    cdef bint created
    cdef Request request = known_or_new(state, caller, body, 0, &created)
    return views.outcome(state, request, True) if created else tell(state, caller, body, request)


cdef dict get(State state, object caller, dict body):
    cdef Request request = visible_request(state, caller, body)
    return reply("unknown", body) if request is None else tell(state, caller, body, request)


cdef inline dict reply(str status, dict body):
    return {"status": status, "inference_request_id": body["inference_request_id"]}


cdef str fault_of_lease(Request request, dict body):
    """Why the body's lease is not good, or None if it is."""
    cdef str lease_id = name_in(body, "lease_id", True), owner = name_in(body, "owner_id", False)
    if request is None:
        return "unknown_request"
    if request.state == QUEUED:
        return "not_running"
    if request.state != RUNNING:
        return request.ending.reason or "released"
    if request.lease.id != lease_id:
        return "lease_mismatch"
    if owner and owner != request.origin.owner and not request.origin.subject:
        return "not_owner"
    return None


cdef int64_t judged_at(State state, dict body) except -1:
    """A caller may have leases judged at a later time. That never moves the ledger's clock."""
    return max(state.now_ms, number_in(body, "now_ms", state.now_ms + limits.DURATION_MS))


cdef dict renew(State state, object caller, dict body):
    cdef Request request = visible_request(state, caller, body)
    cdef int64_t at_ms = judged_at(state, body), cost = number_in(body, "preempt_cost", max_count)
    preemptible = body.get("preemptible")
    flag_at("preemptible", preemptible)
    fault = fault_of_lease(request, body)
    if fault or request.lease.expires_ms <= at_ms:
        return reply("not_found", body) | {"reason": fault or "expired"}
    request.lease.preempt_cost = cost or request.lease.preempt_cost
    rules.renew(state, request, at_ms)
    if preemptible is not None:
        rules.protect(state, request, not preemptible)
    cdef dict renewed = reply("renewed", body)
    renewed["expires_at_ms"] = request.lease.expires_ms
    if request.lease.yield_by_ms:
        renewed["yield_by_ms"] = request.lease.yield_by_ms
    return renewed


cdef int read_ending(Ending ending, dict body) except -1:
    """Fills in what a release reports, and returns its final state."""
    cdef dict usage
    if (value := body.get("usage")) is not None:
        usage = object_at("usage", value)
        ending.input_tokens = number_in(usage, "input", max_count)
        ending.output_tokens = number_in(usage, "output", max_count)
    if (value := body.get("error_message")) is not None:
        if not isinstance(value, str):
            raise InvalidInput("error_message must be a string", code="invalid_field")
        ending.message = value[:limits.ERROR_MESSAGE_CHARS].encode(errors="replace").decode()
    if (value := body.get("state")) is None:
        return COMPLETED
    if value not in STATE_NAMES[COMPLETED:]:
        message = f"state must be one of {', '.join(STATE_NAMES[COMPLETED:])}, not {reprlib.repr(value)}"
        raise InvalidInput(message, code="invalid_field")
    return STATE_NAMES.index(value)


cdef dict release(State state, object caller, dict body):
    cdef Request request = visible_request(state, caller, body)
    cdef Ending ending = Ending.__new__(Ending)
    cdef int final_state = read_ending(ending, body)
    if fault := fault_of_lease(request, body):
        return reply("not_found", body) | {"reason": fault}
    rules.finish(state, request, final_state, ending)
    return reply("released", body)


cdef dict requeue(State state, object caller, dict body):
    cdef Request request = visible_request(state, caller, body)
    if fault := fault_of_lease(request, body):
        return reply("not_found", body) | {"reason": fault}
    rules.requeue(state, request)
    return tell(state, caller, body, request)


cdef dict cancel(State state, object caller, dict body):
    cdef Request request = visible_request(state, caller, body)
    if request is None or request.state > RUNNING:
        return reply("not_found", body)
    if request.state == RUNNING and not (caller.admin or owns(caller, body, request)):
        return reply("running", body)
    rules.finish(state, request, CANCELLED, rules.because("cancelled"))
    return reply("cancelled", body)


cdef dict reprioritize(State state, object caller, dict body):
    cdef Request request = visible_request(state, caller, body)
    cdef Request changed = Request.__new__(Request)
    if body.get("priority") is None and body.get("dependency") is None:
        raise InvalidInput("priority or dependency is required", code="missing_field")
    if request is not None:
        changed.base, changed.flags, changed.unblocks = request.base, request.flags, request.unblocks
    read_urgency(changed, body)
    if request is None or request.state > RUNNING:
        return reply("not_found", body)
    if request.state == QUEUED:
        rules.reprioritize(state, request, changed)
    return reply("running", body) if request.state == RUNNING else views.outcome(state, request, False)


cdef dict check(State state, object caller, dict body):
    cdef Resource resource = resource_named(state, caller, name_in(body, "resource_id", True))
    if body.get("fencing_token") is None:
        raise InvalidInput("fencing_token is required", code="missing_field")
    cdef Request request = resource.running.get(number_in(body, "fencing_token", INT64_MAX))
    if request is None or request.lease.expires_ms <= state.now_ms:
        return {"status": "stale", "inference_request_id": None}
    return {"status": "active", "inference_request_id": request.id if views.can_read(caller, request) else None}


cdef dict verify(State state, object caller, dict body):
    """Finds a lease by its id, for work that is to run on a lease already held."""
    cdef Resource resource = resource_named(state, caller, name_in(body, "resource_id", True))
    cdef Request request
    lease_id = name_in(body, "lease_id", True)
    for request in resource.running.values():
        if request.lease.id == lease_id and request.lease.expires_ms > state.now_ms:
            if views.can_read(caller, request) and fault_of_lease(request, body) is None:
                return views.outcome(state, request, True)
    return {"status": "stale", "inference_request_id": None}


cdef dict explain(State state, object caller, dict body):
    cdef Request request = visible_request(state, caller, body)
    if request is None:
        message = f"no request {body['inference_request_id']!r} is queued, running or in the recent history"
        raise NotFound(message, code="unknown_request")
    return views.explanation(state, caller, request)


cdef dict recover(State state, object caller, dict body):
    cdef int64_t at_ms = judged_at(state, body)
    cdef Resource resource
    cdef Request request
    resources = [resource for resource in state.resources.values() if can_use(caller, resource)]
    ended, unchanged = [request for request in state.reconciled if views.can_read(caller, request)], 0
    for resource in resources:
        for request in [resource.running[token] for token in sorted(resource.running)]:
            mine = caller.operator or caller.admin or owns(caller, body, request)
            if request.lease.expires_ms <= at_ms and mine and views.can_read(caller, request):
                rules.finish(state, request, INTERRUPTED, rules.because("expired"))
                ended.append(request)
            else:
                unchanged += 1
    actions = [
        {
            "inference_request_id": request.id,
            "resource_id": (<Resource>request.resource).id,
            "action": STATE_NAMES[request.state].lower(),
            "reason": request.ending.reason,
        }
        for request in ended
    ]
    return {
        "scanned_resources": len(resources),
        "reconciled_requests": len(actions),
        "unchanged_running": unchanged,
        # A ledger with a damaged entry is refused whole, so no resource is ever partly readable.
        "corrupt_resources": 0,
        "actions": actions,
    }


cdef dict status(State state, object caller, dict body):
    limit = STATUS_QUEUE_DEFAULT if body.get("limit") is None else number_in(body, "limit", limits.STATUS_QUEUE)
    return views.status(state, caller, limit)


cdef dict list_resources(State state, object caller, dict body):
    usable = [resource for _, resource in sorted(state.resources.items()) if can_use(caller, resource)]
    return {"resources": [views.resource_view(resource) for resource in usable]}


cdef dict get_resource(State state, object caller, dict body):
    return views.resource_view(resource_named(state, caller, name_in(body, "resource_id", True)))


cdef dict put_resource(State state, object caller, dict body):
    """`settings` have been checked against `ResourceSettings` before they come here."""
    id = name_in(body, "resource_id", True)
    if not caller.covers(id):
        resource_named(state, caller, id)
    cdef Resource resource = state.resources.get(id)
    if resource is None:
        if len(state.resources) >= limits.RESOURCES:
            raise TooLarge(f"a ledger holds at most {limits.RESOURCES} resources; delete one first")
        state.last_resource_key += 1
        resource = state.resource_at(state.last_resource_key)
        resource.id = id
    rules.put_resource(state, resource, body["settings"])
    return views.resource_view(resource)


cdef dict delete_resource(State state, object caller, dict body):
    cdef Resource resource = resource_named(state, caller, name_in(body, "resource_id", True))
    if resource.running or resource.queue.depth:
        use = f"{len(resource.running)} running and {resource.queue.depth} queued"
        raise Conflict(f"{resource.id!r} has {use}; release or cancel them first", code="resource_in_use")
    state.drop_resource(resource)
    return {"status": "deleted", "resource_id": resource.id}


cdef dict preempt(State state, object caller, dict body):
    cdef Resource resource = resource_named(state, caller, name_in(body, "resource_id", True))
    asked = list(resource.preemptible)
    for request in asked:
        rules.ask_to_yield(state, request)
    return {"resource_id": resource.id, "asked": len(asked)}


cdef dict set_policy(State state, object caller, dict body):
    """`policy` has been checked against `Policy` before it comes here."""
    rules.set_default_policy(state, body["policy"] if body["replace"] else state.defaults.policy | body["policy"])
    return {"policy": dict(state.defaults.policy)}


cdef dict batchable(State state, object op, object caller, dict body):
    if op == "enqueue":
        return enqueue(state, caller, body)
    if op == "release":
        return release(state, caller, body)
    if op == "renew":
        return renew(state, caller, body)
    if op == "cancel":
        return cancel(state, caller, body)
    if op == "get":
        return get(state, caller, body)
    if op == "check":
        return check(state, caller, body)
    if op == "reprioritize":
        return reprioritize(state, caller, body)
    if op == "requeue":
        return requeue(state, caller, body)
    if op == "verify":
        return verify(state, caller, body)
    known = "enqueue, release, renew, cancel, get, check, reprioritize, requeue or verify"
    raise InvalidInput(f"op must be {known}, not {reprlib.repr(op)}", code="invalid_field")


cdef dict batch(State state, object caller, dict body):
    cdef list results = []
    cdef dict command
    commands, owner = body.get("commands"), name_in(body, "owner_id", False)
    if not isinstance(commands, list):
        raise InvalidInput("commands must be a list of objects", code="invalid_field")
    if len(commands) > limits.BATCH_COMMANDS:
        raise TooLarge(f"a batch holds at most {limits.BATCH_COMMANDS} commands, not {len(commands)}; split it")
    for item in <list>commands:
        try:
            command = object_at("a command", item)
            if owner and "owner_id" not in command:
                command = command.copy()
                command["owner_id"] = owner
            results.append(batchable(state, command.get("op"), caller, command))
        except SlotwiseError as error:
            results.append({"status": "error"} | error.to_wire())
    return {"results": results}


cdef dict administer(State state, object op, object caller, dict body):
    if not caller.operator:
        raise Forbidden("changing resources needs an admin grant of the default tenant")
    if op == "put_resource":
        return put_resource(state, caller, body)
    if op == "delete_resource":
        return delete_resource(state, caller, body)
    if op == "preempt":
        return preempt(state, caller, body)
    return set_policy(state, caller, body)


cdef dict execute(State state, object op, object caller, dict body):
    if op == "batch":
        return batch(state, caller, body)
    if op == "status":
        return status(state, caller, body)
    if op == "explain":
        return explain(state, caller, body)
    if op == "recover":
        return recover(state, caller, body)
    if op == "list_resources":
        return list_resources(state, caller, body)
    if op == "get_resource":
        return get_resource(state, caller, body)
    if op in ("put_resource", "delete_resource", "preempt", "set_policy"):
        return administer(state, op, caller, body)
    return batchable(state, op, caller, body)
