from libc.stdint cimport int64_t

from slotwise.core.request cimport Request
from slotwise.core.resource cimport Resource
from slotwise.core.state cimport Peer, State


cdef str name_in(dict body, str field, bint required)
cdef int64_t number_in(dict body, str field, int64_t most) except -1
cdef dict object_at(str field, object value)
cdef bint flag_at(str field, object value) except -1
cdef str owner_of(object caller, dict body)
cdef bint can_use(object caller, Resource resource) except -1
cdef Resource resource_named(State state, object caller, str resource_id)
cdef int read_urgency(Request request, dict body) except -1
cdef Request read_request(State state, object caller, dict body)
cdef Peer read_holder(object value, str host)
