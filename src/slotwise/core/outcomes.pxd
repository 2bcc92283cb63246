from libc.stdint cimport int64_t

from slotwise.core.request cimport Request
from slotwise.core.state cimport State


cdef int64_t position(State state, Request request) except -1
cdef dict plain(str status, object id)
cdef dict present(State state, Request request, bint to_owner)
