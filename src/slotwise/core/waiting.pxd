cimport cython

from slotwise.core.call cimport Call
from slotwise.core.state cimport Peer, State


@cython.final
cdef class Waiters:
    cdef Peer peer
    cdef dict parked

    cdef dict start(self, State state, Call call)
    cdef int park(self, State state, Call call) except -1
    cdef int unpark(self, State state, Call call) except -1
    cdef int resume(self, State state, list answered) except -1
    cdef int withdraw(self, State state, Call call, bint heard, list answered) except -1
    cdef int relink(self, State state, list answered) except -1
