from libc.stdint cimport int64_t

from slotwise.core.codec cimport Writer
from slotwise.core.state cimport State


cdef bytes write_entry(State state, Writer out, int64_t slack_bytes)
cdef int64_t replay_entry(State state, const unsigned char* data, Py_ssize_t size) except -1
cdef int finish_loading(State state) except -1
