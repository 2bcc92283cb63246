from slotwise.core.codec cimport Reader, Writer
from slotwise.core.request cimport Request
from slotwise.core.state cimport State


cdef int write_request(Writer out, Request request) except -1
cdef Request read_request(State state, Reader field)
