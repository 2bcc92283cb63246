/* A multimap from a hash to pointers, with linear probing. Removal shifts entries back instead of leaving
 * tombstones, so a table at a steady size never has to pause and rebuild. A zeroed struct is empty. */
#ifndef SW_IDTABLE_H
#define SW_IDTABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t hash;
    void *value;
} sw_cell;

typedef struct {
    sw_cell *cells;
    size_t width, count;
} sw_table;

/* False if memory ran out. */
bool sw_table_add(sw_table *table, uint64_t hash, void *value);
void sw_table_remove(sw_table *table, uint64_t hash, void *value);

/* The next value with this hash, or NULL. `*step` starts at zero. */
void *sw_table_find(const sw_table *table, uint64_t hash, size_t *step);

void sw_table_free(sw_table *table);

#endif
