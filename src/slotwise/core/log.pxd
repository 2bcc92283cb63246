cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t


cdef class Logged:
    cdef PyObject* older
    cdef PyObject* newer
    cdef int64_t position
    cdef int32_t size_bytes
    cdef bint listed


@cython.final
cdef class Log:
    cdef PyObject* oldest
    cdef PyObject* newest
    cdef int64_t position, live_bytes
    cdef list departed

    cdef void unlink(self, Logged thing) noexcept
    cdef void touch(self, Logged thing) noexcept
    cdef void resize(self, Logged thing, Py_ssize_t size_bytes) noexcept
    cdef int drop(self, Logged thing) except -1
    cdef bint is_dirty(self) noexcept
    cdef PyObject* first_dirty(self) noexcept
    cdef int64_t needed_from(self) noexcept
    cdef void clean(self, int64_t slack_bytes) noexcept
