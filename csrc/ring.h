/* A first-in, first-out buffer of bytes that grows on demand up to a limit, and then wraps. */
#ifndef SLOTWISE_RING_H
#define SLOTWISE_RING_H

#include <stddef.h>

/* All zeros but for `limit` is an empty ring that owns no memory. */
typedef struct {
    char *data;
    size_t limit;
    size_t allocated;
    size_t head;
    size_t used;
} ring_t;

/* Allocates for `size` more bytes, as far as the limit allows. Returns -1 when memory runs out.
 * The caller then drops what is oldest until `used + size <= limit`, and drops at no other time:
 * so a ring wraps only at its full size, and growing never has to move a wrapped tail. */
int ring_reserve(ring_t *ring, size_t size);

void ring_push(ring_t *ring, const void *source, size_t size);
void ring_drop(ring_t *ring, size_t size);

/* Offsets count from the oldest byte. */
void ring_read(const ring_t *ring, size_t offset, void *target, size_t size);
void ring_write(ring_t *ring, size_t offset, const void *source, size_t size);

/* Empties the ring and gives its memory back. */
void ring_clear(ring_t *ring);

size_t count_newlines(const char *text, size_t size);

/* The length of `text` up to and including its last `byte`; 0 if it has none. */
size_t through_last(const char *text, size_t size, char byte);

#endif
