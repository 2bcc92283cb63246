cdef extern from "ring.h" nogil:
    ctypedef struct ring_t:
        size_t limit
        size_t allocated
        size_t used

    int ring_reserve(ring_t *ring, size_t size)
    void ring_push(ring_t *ring, const void *source, size_t size)
    void ring_drop(ring_t *ring, size_t size)
    void ring_read(const ring_t *ring, size_t offset, void *target, size_t size)
    void ring_write(ring_t *ring, size_t offset, const void *source, size_t size)
    void ring_clear(ring_t *ring)
    size_t count_newlines(const char *text, size_t size)
    size_t through_last(const char *text, size_t size, char byte)
