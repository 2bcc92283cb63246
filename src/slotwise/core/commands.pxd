from slotwise.core.fields cimport Fields
from slotwise.core.request cimport Request
from slotwise.core.state cimport State


cdef Request visible_request(State state, Fields fields)
cdef bint owns(Fields fields, Request request) except -1
cdef str fault_of_lease(Request request, Fields fields)
cdef dict reply(str status, Fields fields)
cdef dict tell(State state, Fields fields, Request request)
cdef Request known_or_new(State state, Fields fields, int flags, bint* created)
cdef dict execute(State state, object op, Fields fields)
