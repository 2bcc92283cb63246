#define _GNU_SOURCE
#include "ring.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_ALLOCATION = 256, COUNT_BLOCK = 240 };

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

int ring_reserve(ring_t *ring, size_t size) {
    size_t needed = smaller(ring->used + size, ring->limit);
    if (needed <= ring->allocated) return 0;

    size_t grown = ring->allocated ? ring->allocated + ring->allocated / 2 : FIRST_ALLOCATION;
    grown = smaller(grown < needed ? needed : grown, ring->limit);
    char *data = realloc(ring->data, grown);
    if (!data) return -1;
    ring->data = data;
    ring->allocated = grown;
    return 0;
}

void ring_push(ring_t *ring, const void *source, size_t size) {
    ring_write(ring, ring->used, source, size);
    ring->used += size;
}

void ring_drop(ring_t *ring, size_t size) {
    ring->head = (ring->head + size) % ring->allocated;
    ring->used -= size;
}

void ring_read(const ring_t *ring, size_t offset, void *target, size_t size) {
    if (!size) return;
    size_t start = (ring->head + offset) % ring->allocated;
    size_t before_wrap = smaller(size, ring->allocated - start);
    memcpy(target, ring->data + start, before_wrap);
    memcpy((char *)target + before_wrap, ring->data, size - before_wrap);
}

void ring_write(ring_t *ring, size_t offset, const void *source, size_t size) {
    if (!size) return;
    size_t start = (ring->head + offset) % ring->allocated;
    size_t before_wrap = smaller(size, ring->allocated - start);
    memcpy(ring->data + start, source, before_wrap);
    memcpy(ring->data, (const char *)source + before_wrap, size - before_wrap);
}

void ring_clear(ring_t *ring) {
    free(ring->data);
    *ring = (ring_t){.limit = ring->limit};
}

size_t count_newlines(const char *text, size_t size) {
    size_t total = 0, at = 0;
    /* A fixed trip count and a one-byte sum are what compilers need to vectorise this at -O2. */
    for (; size - at >= COUNT_BLOCK; at += COUNT_BLOCK) {
        unsigned char in_block = 0;
        for (int i = 0; i < COUNT_BLOCK; i++) in_block += text[at + i] == '\n';
        total += in_block;
    }
    for (; at < size; at++) total += text[at] == '\n';
    return total;
}

size_t through_last(const char *text, size_t size, char byte) {
    const char *found = size ? memrchr(text, byte, size) : NULL;
    return found ? (size_t)(found - text) + 1 : 0;
}
