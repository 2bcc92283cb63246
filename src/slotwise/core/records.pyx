"""Format 1 of the ledger's entries: a header, then the new state of each thing that changed.

Entries hold effects and never commands, so any later version replays them to the same state. The tags below
are stored: they are never reassigned, and a reader skips those that it does not know.
"""

from cpython.ref cimport PyObject
from libc.stdint cimport INT64_MAX
from libc.string cimport memset

from slotwise.core.codec cimport Reader, field_bytes, field_text, next_field, reading, unzigzag, zigzag
from slotwise.core.log cimport Logged
from slotwise.core.request cimport (
    COMPLETED,
    INTERRUPTED,
    RUNNING,
    Ending,
    Lease,
    Origin,
    Request,
    Span,
    origin_of,
)
from slotwise.core.resource cimport COUNTERS, Resource, Tally
from slotwise.core.state cimport Defaults, Peer

import orjson

from slotwise import limits

cdef enum:
    HEADER = 1
    REQUEST = 2
    RESOURCE = 3
    TALLY = 4
    PEER = 5
    DEFAULTS = 6

cdef enum:
    HEADER_TIME = 1
    HEADER_SKEW = 2
    HEADER_ALARM = 3
    HEADER_LAST_TOKEN = 4
    HEADER_LAST_SERIAL = 5
    HEADER_LAST_RESOURCE = 6
    HEADER_NEEDED_FROM = 7

cdef enum:
    # These two come first, since together they name the request.
    REQUEST_ID = 1
    REQUEST_ORIGIN = 2
    REQUEST_RESOURCE = 3
    REQUEST_STATE = 4
    REQUEST_ENQUEUED = 5
    REQUEST_BASE = 6
    REQUEST_FLAGS = 7
    REQUEST_UNBLOCKS = 8
    REQUEST_INPUT_TOKENS = 9
    REQUEST_OUTPUT_TOKENS = 10
    REQUEST_DURATION = 11
    REQUEST_EXTRA_SLOTS = 12
    REQUEST_DEADLINE = 13
    REQUEST_HOLDER = 14
    REQUEST_WATCHER = 15
    REQUEST_PREEMPTIONS = 16
    REQUEST_SPAN = 17
    REQUEST_WANTED_LEASE_ID = 18
    REQUEST_LEASE = 19
    REQUEST_ENDING = 20

cdef enum:
    LEASE_ID = 1
    LEASE_TOKEN = 2
    LEASE_SLOT = 3
    LEASE_ACQUIRED = 4
    LEASE_EXPIRES = 5
    LEASE_YIELD_BY = 6
    LEASE_PREEMPT_COST = 7
    LEASE_UNCLAIMED = 8
    LEASE_PROTECTED = 9

cdef enum:
    SPAN_SLOT = 1
    SPAN_STARTED = 2
    SPAN_LENGTH = 3
    SPAN_NEXT_STATE = 4
    SPAN_YIELDED = 5

cdef enum:
    ENDING_ORDINAL = 1
    ENDING_TIME = 2
    ENDING_REASON = 3
    ENDING_MESSAGE = 4
    ENDING_INPUT_TOKENS = 5
    ENDING_OUTPUT_TOKENS = 6

cdef enum:
    # An origin's first eight tags are its names in order. A tally's other tags are its counters.
    ORIGIN_CEILING = 9
    TALLY_RESOURCE = 0
    TALLY_SHARES = 1

cdef enum:
    CACHED_ORIGINS = 4096

cdef int64_t max_capacity = limits.CAPACITY
cdef dict decoded_origins = {}


cdef int write_json(Writer out, int tag, object value) except -1:
    cdef bytes text = orjson.dumps(value)
    return out.blob(tag, text, len(text))


cdef bytes encode_origin(Origin origin):
    cdef Writer out = Writer()
    names = origin.tenant, origin.subject, origin.grant, origin.owner, origin.agent
    for tag, name in enumerate(names + (origin.mission, origin.assignment, origin.execution), 1):
        out.text(tag, name)
    if origin.ceiling is not None:
        write_json(out, ORIGIN_CEILING, origin.ceiling)
    return out.take()


cdef Origin read_origin(bytes encoded):
    cdef Origin origin = decoded_origins.get(encoded)
    if origin is not None:
        return origin
    cdef list names = [""] * 8 + [None]
    cdef Reader field = reading(encoded, len(encoded))
    while next_field(&field):
        if field.tag == ORIGIN_CEILING:
            names[-1] = orjson.loads(field_bytes(&field))
        elif 1 <= field.tag < ORIGIN_CEILING:
            names[field.tag - 1] = field_text(&field)
    if len(decoded_origins) >= CACHED_ORIGINS:
        decoded_origins.clear()
    origin = decoded_origins[encoded] = origin_of(tuple(names))
    return origin


cdef int write_lease(Writer out, Lease lease) except -1:
    cdef Py_ssize_t start = out.open(REQUEST_LEASE)
    out.text(LEASE_ID, lease.id)
    out.number(LEASE_TOKEN, lease.token)
    for slot in lease.slots:
        out.item(LEASE_SLOT, slot)
    out.number(LEASE_ACQUIRED, lease.acquired_ms)
    out.number(LEASE_EXPIRES, lease.expires_ms)
    out.number(LEASE_YIELD_BY, lease.yield_by_ms)
    out.number(LEASE_PREEMPT_COST, lease.preempt_cost)
    out.number(LEASE_UNCLAIMED, lease.unclaimed != 0)
    out.number(LEASE_PROTECTED, lease.protected != 0)
    out.close(start)
    return 0


cdef Lease read_lease(Reader field):
    cdef Lease lease = Lease.__new__(Lease)
    lease.slots = ()
    while next_field(&field):
        if field.tag == LEASE_ID:
            lease.id = field_text(&field)
        elif field.tag == LEASE_TOKEN:
            lease.token = field.number
        elif field.tag == LEASE_SLOT:
            if field.number >= max_capacity:
                raise ValueError("a slot is out of range")
            lease.slots += (field.number,)
        elif field.tag == LEASE_ACQUIRED:
            lease.acquired_ms = field.number
        elif field.tag == LEASE_EXPIRES:
            lease.expires_ms = field.number
        elif field.tag == LEASE_YIELD_BY:
            lease.yield_by_ms = field.number
        elif field.tag == LEASE_PREEMPT_COST:
            lease.preempt_cost = field.number
        elif field.tag == LEASE_UNCLAIMED:
            lease.unclaimed = field.number != 0
        elif field.tag == LEASE_PROTECTED:
            lease.protected = field.number != 0
    if not (lease.id and lease.token and lease.slots):
        raise ValueError("a lease is incomplete")
    return lease


cdef int write_span(Writer out, Span span) except -1:
    cdef Py_ssize_t start = out.open(REQUEST_SPAN)
    for slot in span.slots:
        out.item(SPAN_SLOT, slot)
    out.number(SPAN_STARTED, span.started_ms)
    out.number(SPAN_LENGTH, span.ended_ms - span.started_ms)
    out.number(SPAN_NEXT_STATE, span.next_state)
    out.number(SPAN_YIELDED, span.yielded != 0)
    out.close(start)
    return 0


cdef Span read_span(Reader field):
    cdef Span span = Span.__new__(Span)
    span.slots = ()
    while next_field(&field):
        if field.tag == SPAN_SLOT:
            span.slots += (field.number,)
        elif field.tag == SPAN_STARTED:
            span.started_ms = field.number
        elif field.tag == SPAN_LENGTH:
            span.ended_ms = field.number
        elif field.tag == SPAN_NEXT_STATE:
            span.next_state = min(field.number, INTERRUPTED)
        elif field.tag == SPAN_YIELDED:
            span.yielded = field.number != 0
    span.ended_ms += span.started_ms
    return span


cdef int write_ending(Writer out, Ending ending) except -1:
    cdef Py_ssize_t start = out.open(REQUEST_ENDING)
    out.number(ENDING_ORDINAL, ending.ordinal)
    out.number(ENDING_TIME, ending.ended_ms)
    out.text(ENDING_REASON, ending.reason)
    out.text(ENDING_MESSAGE, ending.message)
    out.number(ENDING_INPUT_TOKENS, ending.input_tokens)
    out.number(ENDING_OUTPUT_TOKENS, ending.output_tokens)
    out.close(start)
    return 0


cdef Ending read_ending(Reader field):
    cdef Ending ending = Ending.__new__(Ending)
    while next_field(&field):
        if field.tag == ENDING_ORDINAL:
            ending.ordinal = field.number
        elif field.tag == ENDING_TIME:
            ending.ended_ms = field.number
        elif field.tag == ENDING_REASON:
            ending.reason = field_text(&field)
        elif field.tag == ENDING_MESSAGE:
            ending.message = field_text(&field)
        elif field.tag == ENDING_INPUT_TOKENS:
            ending.input_tokens = field.number
        elif field.tag == ENDING_OUTPUT_TOKENS:
            ending.output_tokens = field.number
    return ending


cdef int write_request(Writer out, Request request) except -1:
    if request.origin.encoded is None:
        request.origin.encoded = encode_origin(request.origin)
    out.text(REQUEST_ID, request.id)
    out.blob(REQUEST_ORIGIN, request.origin.encoded, len(request.origin.encoded))
    out.number(REQUEST_RESOURCE, (<Resource>request.resource).key)
    out.number(REQUEST_STATE, request.state)
    out.number(REQUEST_ENQUEUED, request.enqueued_ms)
    out.number(REQUEST_BASE, zigzag(request.base))
    out.number(REQUEST_FLAGS, request.flags)
    out.number(REQUEST_UNBLOCKS, request.unblocks)
    out.number(REQUEST_INPUT_TOKENS, request.input_tokens)
    out.number(REQUEST_OUTPUT_TOKENS, request.output_tokens)
    out.number(REQUEST_DURATION, request.duration_ms)
    out.number(REQUEST_EXTRA_SLOTS, request.slots - 1)
    out.number(REQUEST_DEADLINE, request.deadline_ms)
    out.number(REQUEST_HOLDER, request.holder)
    for key in request.watchers:
        out.item(REQUEST_WATCHER, key)
    out.number(REQUEST_PREEMPTIONS, request.preemptions)
    for span in request.spans:
        write_span(out, <Span>span)
    out.text(REQUEST_WANTED_LEASE_ID, request.wanted_lease_id)
    if request.lease is not None:
        write_lease(out, request.lease)
    if request.ending is not None:
        write_ending(out, request.ending)
    return 0


cdef Request read_request(State state, Reader field):
    """A known request is changed in place, since parked calls refer to it."""
    if not (next_field(&field) and field.tag == REQUEST_ID):
        raise ValueError("a request has no id")
    cdef str id = field_text(&field)
    if not (next_field(&field) and field.tag == REQUEST_ORIGIN):
        raise ValueError("a request has no origin")
    cdef Origin origin = read_origin(field_bytes(&field))
    cdef Request request = state.find(origin.tenant, id)
    if request is None:
        request = Request.__new__(Request)
        request.id, request.origin = id, origin
        state.remember(request)
    else:
        state.unindex(request)

    cdef int64_t[REQUEST_ENDING] numbers
    memset(numbers, 0, sizeof(numbers))
    request.origin, request.watchers, request.spans = origin, (), ()
    request.wanted_lease_id = request.lease = request.ending = None
    while next_field(&field):
        if field.tag == REQUEST_WATCHER:
            request.watchers += (field.number,)
        elif field.tag == REQUEST_SPAN:
            request.spans += (read_span(reading(field.data, field.size)),)
        elif field.tag == REQUEST_WANTED_LEASE_ID:
            request.wanted_lease_id = field_text(&field)
        elif field.tag == REQUEST_LEASE:
            request.lease = read_lease(reading(field.data, field.size))
        elif field.tag == REQUEST_ENDING:
            request.ending = read_ending(reading(field.data, field.size))
        elif field.tag < REQUEST_ENDING:
            numbers[field.tag] = field.number
    if (
        numbers[REQUEST_STATE] > INTERRUPTED
        or (numbers[REQUEST_STATE] == RUNNING) != (request.lease is not None)
        or (numbers[REQUEST_STATE] >= COMPLETED) != (request.ending is not None)
    ):
        raise ValueError("a request's state does not match its fields")
    request.resource = state.resource_at(numbers[REQUEST_RESOURCE])
    request.state, request.flags = numbers[REQUEST_STATE], numbers[REQUEST_FLAGS]
    request.enqueued_ms = numbers[REQUEST_ENQUEUED]
    request.base, request.unblocks = unzigzag(numbers[REQUEST_BASE]), numbers[REQUEST_UNBLOCKS]
    request.input_tokens, request.output_tokens = numbers[REQUEST_INPUT_TOKENS], numbers[REQUEST_OUTPUT_TOKENS]
    request.duration_ms, request.deadline_ms = numbers[REQUEST_DURATION], numbers[REQUEST_DEADLINE]
    request.slots, request.preemptions = numbers[REQUEST_EXTRA_SLOTS] + 1, numbers[REQUEST_PREEMPTIONS]
    request.holder = numbers[REQUEST_HOLDER]
    state.save(request)
    return request


cdef int write_tally(Writer out, Tally tally) except -1:
    out.number(TALLY_RESOURCE, tally.key)
    for tag in range(COMPLETED, COUNTERS):
        out.number(tag, tally.counts[tag])
    if (shares := tally.shares.stored()) is not None:
        write_json(out, TALLY_SHARES, shares)
    return 0


cdef Tally read_tally(State state, Reader field):
    if not (next_field(&field) and field.tag == TALLY_RESOURCE):
        raise ValueError("a tally names no resource")
    cdef Resource resource = state.resource_at(field.number)
    cdef list shares = None
    for tag in range(COUNTERS):
        resource.tally.counts[tag] = 0
    while next_field(&field):
        if field.tag == TALLY_SHARES:
            shares = orjson.loads(field_bytes(&field))
        elif field.tag < COUNTERS:
            resource.tally.counts[field.tag] = field.number
    if shares or resource.tally.shares.served:
        resource.tally.shares.restore(shares)
    state.log.touch(resource.tally)
    return resource.tally


# Resources, peers and the default policy change seldom, so each of their records is one JSON object.

cdef dict describe_resource(Resource resource):
    return {"key": resource.key, "id": resource.id, "settings": resource.settings, "deleted": resource.deleted}


cdef Resource read_resource(State state, dict record):
    cdef Resource resource = state.resource_at(record["key"])
    resource.id = record["id"]
    if record["deleted"]:
        state.drop_resource(resource)
        return None
    state.configure(resource, record["settings"])
    state.resources[resource.id] = resource
    state.log.touch(resource)
    return resource


cdef dict describe_peer(Peer peer):
    return {
        "key": peer.key,
        "host": peer.host,
        "pid": peer.pid,
        "start_ticks": peer.start_ticks,
        "listens": peer.listens,
        "gone": peer.gone,
    }


cdef Peer read_peer(State state, dict record):
    cdef Peer peer = state.peers.pop(record["key"], None)
    if peer is not None:
        state.log.drop(peer)
    state.peers_changed = True
    if record["gone"]:
        return None
    peer = state.peers[record["key"]] = Peer.__new__(Peer)
    peer.key, peer.host, peer.listens = record["key"], record["host"], record["listens"]
    peer.pid, peer.start_ticks = record["pid"], record["start_ticks"]
    state.log.touch(peer)
    return peer


cdef Defaults read_defaults(State state, dict record):
    cdef Resource resource
    state.defaults.policy = record["policy"]
    for resource in state.resources_by_key.values():
        state.configure(resource, resource.settings)
    state.log.touch(state.defaults)
    return state.defaults


cdef Py_ssize_t write_record(Writer out, Logged thing) except -1:
    cdef Py_ssize_t start = out.length
    if type(thing) is Request:
        start = out.open(REQUEST)
        write_request(out, <Request>thing)
        return out.close(start)
    if type(thing) is Tally:
        start = out.open(TALLY)
        write_tally(out, <Tally>thing)
        return out.close(start)
    if type(thing) is Resource:
        write_json(out, RESOURCE, describe_resource(<Resource>thing))
    elif type(thing) is Peer:
        write_json(out, PEER, describe_peer(<Peer>thing))
    else:
        write_json(out, DEFAULTS, {"policy": (<Defaults>thing).policy})
    return out.length - start


cdef bytes write_entry(State state, Writer out, int64_t slack_bytes):
    """Encodes what has changed since the last entry, and moves the log past it."""
    state.log.clean(slack_bytes)
    cdef Py_ssize_t start = out.open(HEADER)
    out.number(HEADER_TIME, state.now_ms)
    out.number(HEADER_SKEW, state.skew_ms)
    out.number(HEADER_ALARM, state.alarm_ms if state.alarm_ms < INT64_MAX else 0)
    out.number(HEADER_LAST_TOKEN, state.last_token)
    out.number(HEADER_LAST_SERIAL, state.last_serial)
    out.number(HEADER_LAST_RESOURCE, state.last_resource_key)
    out.number(HEADER_NEEDED_FROM, state.log.needed_from())
    out.close(start)
    # What left comes first: its id may have been taken again since.
    for departed in state.log.departed:
        write_record(out, <Logged>departed)
    state.log.departed.clear()
    cdef PyObject* thing = state.log.first_dirty()
    while thing:
        state.log.resize(<Logged>thing, write_record(out, <Logged>thing))
        thing = (<Logged>thing).newer
    state.log.position += out.length
    return out.take()


cdef int64_t read_header(State state, Reader field) except -1:
    cdef int64_t needed_from = 0
    state.skew_ms, state.alarm_ms = 0, INT64_MAX
    while next_field(&field):
        if field.tag == HEADER_TIME:
            state.now_ms = max(state.now_ms, field.number)
        elif field.tag == HEADER_SKEW:
            state.skew_ms = field.number
        elif field.tag == HEADER_ALARM:
            state.alarm_ms = field.number
        elif field.tag == HEADER_LAST_TOKEN:
            state.last_token = field.number
        elif field.tag == HEADER_LAST_SERIAL:
            state.last_serial = field.number
        elif field.tag == HEADER_LAST_RESOURCE:
            state.last_resource_key = field.number
        elif field.tag == HEADER_NEEDED_FROM:
            needed_from = field.number
    return needed_from


cdef int64_t replay_entry(State state, const unsigned char* data, Py_ssize_t size) except -1:
    """Applies the entry at the log's position. Returns the oldest position that its writer still needed."""
    cdef Reader field = reading(data, size), record
    cdef int64_t needed_from = 0
    cdef Logged thing
    cdef list tallied = []
    while next_field(&field):
        record, thing = reading(field.data, field.size), None
        if field.tag == REQUEST:
            thing = read_request(state, record)
        elif field.tag == HEADER:
            needed_from = read_header(state, record)
        elif field.tag == TALLY:
            thing = read_tally(state, record)
            tallied.append(state.resource_at((<Tally>thing).key))
        elif field.tag == RESOURCE:
            thing = read_resource(state, orjson.loads(field_bytes(&field)))
        elif field.tag == PEER:
            thing = read_peer(state, orjson.loads(field_bytes(&field)))
        elif field.tag == DEFAULTS:
            thing = read_defaults(state, orjson.loads(field_bytes(&field)))
        if thing is not None:
            state.log.resize(thing, field.size)
    for resource in tallied:
        state.trim_history(resource)
    # Whoever wrote the entry has seen to these.
    state.log.departed.clear()
    state.to_wake.clear()
    state.wake_all = False
    state.log.position += size
    return needed_from


cdef int finish_loading(State state) except -1:
    cdef Request request
    cdef Resource resource
    cdef list kept = []
    for request in state.all_requests():
        resource = <Resource>request.resource
        if resource.deleted:
            state.forget(request)
        elif resource.id is None:
            raise ValueError(f"the resource of request {request.id!r} is missing")
        else:
            kept.append(request)
    state.loading = False
    for request in kept:
        state.index(request)
    for resource in state.resources.values():
        state.trim_history(resource)
    state.wake_all = False
    return 0
