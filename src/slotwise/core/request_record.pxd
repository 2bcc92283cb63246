from slotwise.core.codec cimport Reader, Writer
from slotwise.core.request cimport Origin, Request
from slotwise.core.state cimport State


cdef int write_request(Writer out, Request request, Origin previous) except -1
cdef Request read_request(State state, Reader field, Origin previous)
cdef int check_token_is_free(Request request) except -1
