from libc.stdint cimport int64_t

from slotwise.core.request cimport Request
from slotwise.core.resource cimport Resource
from slotwise.core.state cimport State


cdef bint can_read(object caller, Request request) except -1
cdef int64_t position(State state, Request request) except -1
cdef dict admitted(Request request, bint to_owner)
cdef dict outcome(State state, Request request, bint to_owner)
cdef dict resource_view(Resource resource)
cdef dict status(State state, object caller, int64_t limit)
cdef dict explanation(State state, object caller, Request request)
