from libc.stdint cimport int64_t

from slotwise.core.caller cimport Caller
from slotwise.core.request cimport Request
from slotwise.core.resource cimport Resource
from slotwise.core.state cimport State


cdef dict resource_view(Resource resource)
cdef dict status(State state, Caller caller, int64_t limit)
cdef dict explanation(State state, Caller caller, Request request)
