"""Reads the fields of a command. Nothing here changes state, so a refused command leaves no trace."""

from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_FromObject

from slotwise.core.request cimport IS_INTERACTIVE, IS_PREEMPTIBLE, IS_VERIFICATION, Origin, origin_of

import difflib
import reprlib

from slotwise import limits
from slotwise.core.caller import BATCH_BASE
from slotwise.errors import Forbidden, InvalidInput, NotFound

cdef int64_t id_bytes = limits.ID_BYTES, max_priority = limits.PRIORITY, max_count = limits.COUNT
cdef int64_t max_duration_ms = limits.DURATION_MS, max_slots = limits.REQUEST_SLOTS

cdef enum:
    PID_BITS = 22
    START_BITS = 40

# A misspelt option would silently change when a request runs, so unknown fields are refused.
cdef frozenset BASIC_FIELDS = frozenset(
    "op logical_agent_id resource_id model inference_request_id owner_id priority dependency holder".split()
)
cdef frozenset OTHER_FIELDS = frozenset(
    """mission_id assignment_id execution_id estimated_input_tokens max_output_tokens lease_duration_ms
    queue_wait_timeout_ms slots preemptible lease_id""".split()
)
cdef frozenset PRIORITY_FIELDS = frozenset(("base", "interactive", "verification"))
cdef frozenset DEPENDENCY_FIELDS = frozenset(("unblocks_count",))


cdef object wrong(str field, str expected, object value):
    return InvalidInput(f"{field} must be {expected}, not {reprlib.repr(value)}", code="invalid_field")


cdef object unknown(str within, object key, frozenset known):
    nearest = difflib.get_close_matches(str(key)[:id_bytes], sorted(known), n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"the fields are {', '.join(sorted(known - {'op'}))}"
    return InvalidInput(f"{within} has no field {reprlib.repr(key)}; {hint}", code="unknown_field")


cdef str name_at(str field, object value):
    cdef Py_ssize_t size
    if not isinstance(value, str):
        raise wrong(field, "a string", value)
    try:
        text = <const unsigned char*>PyUnicode_AsUTF8AndSize(value, &size)
    except UnicodeError:
        raise wrong(field, "valid Unicode", value) from None
    if not 0 < size <= id_bytes:
        raise InvalidInput(f"{field} must be 1 to {id_bytes} bytes long, not {size}", code="invalid_field")
    for at in range(size):
        if text[at] < 0x20 or text[at] == 0x7F:
            raise wrong(field, "free of control characters", value)
    return PyUnicode_FromObject(value)


cdef str name_in(dict body, str field, bint required):
    """Empty if it is absent. A null counts as absent everywhere."""
    value = body.get(field)
    if value is None and required:
        raise InvalidInput(f"{field} is required", code="missing_field")
    return "" if value is None else name_at(field, value)


cdef int64_t number_at(str field, object value, int64_t least, int64_t most) except? -1:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise wrong(field, f"an integer from {least} to {most}", value)
    return value


cdef int64_t number_in(dict body, str field, int64_t most) except -1:
    value = body.get(field)
    return 0 if value is None else number_at(field, value, 0, most)


cdef bint flag_at(str field, object value) except -1:
    if value is not None and not isinstance(value, bool):
        raise wrong(field, "true or false", value)
    return value is True


cdef dict object_at(str field, object value):
    if not isinstance(value, dict):
        raise wrong(field, "an object", value)
    return value if type(value) is dict else dict(value)


cdef dict object_of(str field, object value, frozenset known):
    cdef dict members = object_at(field, value)
    for key in members:
        if key not in known:
            raise unknown(field, key, known)
    return members


cdef str owner_of(object caller, dict body):
    return caller.owner_id or name_in(body, "owner_id", False) or "local"


cdef bint can_use(object caller, Resource resource) except -1:
    if resource.tenant is not None and resource.tenant != caller.tenant_id and not caller.operator:
        return False
    return caller.resources is None or caller.covers(resource.id)


cdef Resource resource_named(State state, object caller, str resource_id):
    cdef Resource resource = state.resources.get(resource_id)
    if resource is not None and can_use(caller, resource):
        return resource
    if not caller.covers(resource_id):
        raise Forbidden(f"the grant does not cover the resource {resource_id!r}", code="resource_not_granted")
    known = sorted([each.id for each in state.resources.values() if can_use(caller, each)][:20])
    hint = f"there are: {', '.join(known)}" if known else "register it first"
    raise NotFound(f"there is no resource {resource_id!r}; {hint}", code="unknown_resource")


cdef Resource resource_of(State state, object caller, dict body):
    cdef Resource resource
    if resource_id := name_in(body, "resource_id", False):
        return resource_named(state, caller, resource_id)
    if body.get("model") is None:
        raise InvalidInput("resource_id, or model {provider, id}, is required", code="missing_field")
    cdef dict model = object_at("model", body["model"])
    wanted = name_at("model.provider", model.get("provider")), name_at("model.id", model.get("id"))
    matches = [
        resource.id
        for resource in state.resources.values()
        if (resource.settings.get("backend"), resource.settings.get("model")) == wanted
        and can_use(caller, resource)
    ]
    if not matches:
        message = f"no resource has the backend {wanted[0]!r} and the model {wanted[1]!r}; register one first"
        raise NotFound(message, code="unknown_resource")
    return state.resources[min(matches)]


cdef int read_urgency(Request request, dict body) except -1:
    """Sets what the body names, and leaves the rest."""
    cdef dict members
    if (value := body.get("priority")) is not None:
        members = object_of("priority", value, PRIORITY_FIELDS)
        base = members.get("base")
        request.base = 0 if base is None else number_at("priority.base", base, -max_priority, max_priority)
        request.flags &= ~(IS_INTERACTIVE | IS_VERIFICATION)
        request.flags |= IS_INTERACTIVE * flag_at("priority.interactive", members.get("interactive"))
        request.flags |= IS_VERIFICATION * flag_at("priority.verification", members.get("verification"))
    if (value := body.get("dependency")) is not None:
        request.unblocks = number_in(object_of("dependency", value, DEPENDENCY_FIELDS), "unblocks_count", max_count)
    return 0


cdef int take_default_priority(Request request, object default) except -1:
    if default == "interactive":
        request.flags = IS_INTERACTIVE
    elif default == "verification":
        request.flags = IS_VERIFICATION
    else:
        request.base = BATCH_BASE if default == "batch" else default
    return 0


cdef tuple read_options(Request request, dict body):
    """The fields that most requests leave out. Returns those that belong to the origin."""
    request.input_tokens = number_in(body, "estimated_input_tokens", max_count)
    request.output_tokens = number_in(body, "max_output_tokens", max_count)
    request.wanted_lease_id = name_in(body, "lease_id", False) or None
    request.flags |= IS_PREEMPTIBLE * flag_at("preemptible", body.get("preemptible"))
    if (value := body.get("lease_duration_ms")) is not None:
        request.duration_ms = number_at("lease_duration_ms", value, 1, max_duration_ms)
    if (value := body.get("slots")) is not None:
        request.slots = number_at("slots", value, 1, max_slots)
    if body.get("queue_wait_timeout_ms") is not None:
        request.deadline_ms = number_in(body, "queue_wait_timeout_ms", max_duration_ms)
    return (
        name_in(body, "mission_id", False),
        name_in(body, "assignment_id", False),
        name_in(body, "execution_id", False),
    )


cdef object last_caller = None
cdef Origin last_origin = None


cdef Origin origin_for(object caller, str owner, str agent, tuple work):
    """Most requests come from where the last one did."""
    global last_caller, last_origin
    cdef Origin origin = last_origin
    if caller is last_caller and agent == origin.agent and owner == origin.owner:
        if work[0] == origin.mission and work[1] == origin.assignment and work[2] == origin.execution:
            return origin
    names = caller.tenant_id, caller.subject, caller.grant_id, owner, agent
    origin = origin_of(names + work + (caller.max_priority,))
    last_caller, last_origin = caller, origin
    return origin


cdef Request read_request(State state, object caller, dict body):
    """A request that is not in the state yet. Its id is "" if the body names none."""
    cdef Request request = Request.__new__(Request)
    cdef bint has_options = False
    for key in body:
        if key not in BASIC_FIELDS:
            if key not in OTHER_FIELDS:
                raise unknown("a request", key, BASIC_FIELDS | OTHER_FIELDS)
            has_options = True
    cdef str agent = name_in(body, "logical_agent_id", True)
    request.id = name_in(body, "inference_request_id", False)
    if body.get("priority") is None and caller.default_priority is not None:
        take_default_priority(request, caller.default_priority)
    read_urgency(request, body)
    request.deadline_ms = -1
    cdef tuple work = read_options(request, body) if has_options else ("", "", "")
    request.origin = origin_for(caller, owner_of(caller, body), agent, work)
    cdef Resource resource = resource_of(state, caller, body)
    request.resource = resource
    cdef int64_t timeout_ms = request.deadline_ms
    if timeout_ms < 0:
        timeout_ms = resource.policy.queue_wait_timeout_ms
    request.deadline_ms = state.now_ms + timeout_ms if timeout_ms else 0
    return request


cdef Peer read_holder(object value, str host):
    """The process that a request ends with, or None if it is not on this host and so cannot be watched."""
    cdef dict holder = object_at("holder", value)
    cdef Peer peer = Peer.__new__(Peer)
    peer.host = name_at("holder.host", holder.get("host"))
    peer.pid = number_at("holder.pid", holder.get("pid"), 1, (1 << PID_BITS) - 1)
    peer.start_ticks = number_at("holder.start_ticks", holder.get("start_ticks"), 0, (1LL << START_BITS) - 1)
    peer.key = peer.start_ticks << PID_BITS | peer.pid
    return peer if peer.host == host else None
