cimport cython
from libc.stdint cimport int64_t

from slotwise.core.native cimport sw_moment
from slotwise.core.request cimport Request


@cython.final
cdef class Policy:
    cdef dict values
    cdef int64_t interactive_boost, verification_boost, dependency_weight, dependency_cap
    cdef int64_t aging_interval_ms, aging_weight
    cdef int64_t lease_duration_ms, claim_window_ms, queue_wait_timeout_ms, history
    cdef int64_t preempt_grace_ms, max_preemptions

    cdef int64_t ceiling(self, Request request) except? -1
    cdef int64_t dependency(self, Request request) noexcept
    cdef int64_t unbounded_score(self, Request request) noexcept
    cdef int64_t score(self, Request request) except? -1
    cdef int rank(self, Request request) except -1
    cdef int place(self, Request request) except -1
    cdef sw_moment moment(self, int64_t now_ms) noexcept
    cdef dict parts(self, Request request, int64_t now_ms)
