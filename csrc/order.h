/* An ordered index that stays exact under floored aging.
 *
 * With interval I and weight W, write a request's enqueue time as q*I + r and the present as Q*I + R. Then
 *
 *     score + floor((now - enqueued) / I) * W  =  (score - q*W)  +  Q*W  -  (r > R ? W : 0)
 *
 * Q*W is the same for everyone. So a node has a fixed `key`, score - q*W, and a fixed `phase`, r, and at any
 * moment it stands at its key, or W lower if it is "late" (r > R). The queue is then a merge of two
 * subsequences of one static order. Each subtree knows its range of phases, which finds the head of either
 * in O(log n), however many different scores there are.
 *
 * The tree is weight-balanced and intrusive: it never allocates. With a zero moment it is a plain ordered set.
 */
#ifndef SW_ORDER_H
#define SW_ORDER_H

#include <stdbool.h>
#include <stdint.h>

typedef struct sw_node {
    struct sw_node *left, *right;
    int64_t key;  /* Highest first, */
    int64_t time; /* then earliest, */
    uint32_t size, phase, min_phase, max_phase;
    const char *id;     /* then smallest id, */
    const char *tenant; /* which is unique only within a tenant. */
    void *owner;
} sw_node;

typedef struct {
    uint32_t phase; /* R */
    int64_t weight; /* W */
} sw_moment;

void sw_insert(sw_node **root, sw_node *node);
void sw_remove(sw_node **root, sw_node *node);

/* The first node by key alone, or NULL. */
sw_node *sw_first(sw_node *root);

/* Whether `a` stands ahead of `b` at that moment. */
bool sw_is_ahead(const sw_node *a, const sw_node *b, sw_moment moment);

/* The best node behind `after`, which may be of another tree. With a NULL `after`, the best of all. */
sw_node *sw_next(sw_node *root, const sw_node *after, sw_moment moment);

/* How many nodes stand ahead of `node`. From `exact` up, the count may include some that are just behind. */
uint64_t sw_count_ahead(const sw_node *root, const sw_node *node, sw_moment moment, uint64_t exact);

#endif
