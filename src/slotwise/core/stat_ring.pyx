"""One op's newest samples, bounded in bytes, packed so that numpy can look at them without a copy."""

from libc.math cimport NAN
from libc.stdint cimport int64_t, uint64_t

cdef enum:
    MEASURES = 8

cdef struct Sample:
    int64_t timestamp_ms
    double measures[MEASURES]

SAMPLE_BYTES = sizeof(Sample)


cdef class StatRing:
    cdef bytearray samples
    cdef Py_ssize_t capacity_bytes

    def __cinit__(self, size_t capacity_bytes):
        if capacity_bytes < sizeof(Sample):
            raise ValueError(f"a stat ring needs at least {sizeof(Sample)} bytes")
        self.samples = bytearray()
        self.capacity_bytes = capacity_bytes

    def __len__(self):
        return len(self.samples) // sizeof(Sample)

    def add(self, int64_t timestamp_ms, tuple measures not None):
        """A measure of None is kept as NaN."""
        cdef Sample sample
        cdef Py_ssize_t index
        if len(measures) != MEASURES:
            raise ValueError(f"a sample has {MEASURES} measures, not {len(measures)}")
        sample.timestamp_ms = timestamp_ms
        for index, measure in enumerate(measures):
            sample.measures[index] = NAN if measure is None else measure
        self.samples += (<const char *>&sample)[:sizeof(Sample)]
        if len(self.samples) > self.capacity_bytes:
            del self.samples[:sizeof(Sample)]  # A bytearray drops its front without moving the rest.

    def take(self):
        """Empties the ring and returns its samples, oldest first."""
        samples, self.samples = self.samples, bytearray()
        return bytes(samples)


def thin(const int64_t[:] timestamps_ms not None, uint64_t interval_ms):
    """The positions of the first time, and then of each at least `interval_ms` after the last one kept."""
    cdef list kept = []
    cdef int64_t last_ms = 0, time_ms
    cdef Py_ssize_t index
    for index in range(timestamps_ms.shape[0]):
        time_ms = timestamps_ms[index]
        # Unsigned, since two times may be further apart than a signed number can say.
        if index == 0 or (time_ms >= last_ms and <uint64_t>time_ms - <uint64_t>last_ms >= interval_ms):
            kept.append(index)
            last_ms = time_ms
    return kept
