from slotwise.core.request cimport Request
from slotwise.core.state cimport State


cdef Request visible_request(State state, object caller, dict body)
cdef bint owns(object caller, dict body, Request request) except -1
cdef str fault_of_lease(Request request, dict body)
cdef dict tell(State state, object caller, dict body, Request request)
cdef Request known_or_new(State state, object caller, dict body, int flags, bint* created)
cdef dict execute(State state, object op, object caller, dict body)
