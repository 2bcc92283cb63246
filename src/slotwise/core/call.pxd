cimport cython
from libc.stdint cimport int64_t

from slotwise.core.request cimport Request


@cython.final
cdef class Call:
    cdef readonly str op
    cdef readonly object caller
    cdef readonly dict body
    cdef readonly int64_t wait_ms
    cdef readonly bint may_wait
    cdef public object result, on_answer

    cdef Call target
    cdef Request request
    cdef object claimed_token
    cdef bint created


cdef Call new_call(str op, object caller, object body, object on_answer)
