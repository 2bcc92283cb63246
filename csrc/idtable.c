#include "idtable.h"

#include <stdlib.h>

enum { MIN_WIDTH = 64 };

static void place(sw_cell *cells, size_t width, sw_cell cell) {
    size_t at = cell.hash & (width - 1);
    while (cells[at].value) at = (at + 1) & (width - 1);
    cells[at] = cell;
}

static bool resize(sw_table *table, size_t width) {
    sw_cell *cells = calloc(width, sizeof *cells);
    if (!cells) return false;
    for (size_t at = 0; at < table->width; at++)
        if (table->cells[at].value) place(cells, width, table->cells[at]);
    free(table->cells);
    table->cells = cells;
    table->width = width;
    return true;
}

bool sw_table_add(sw_table *table, uint64_t hash, void *value) {
    if (table->count * 3 >= table->width * 2 && !resize(table, table->width ? table->width * 2 : MIN_WIDTH))
        return false;
    place(table->cells, table->width, (sw_cell){hash, value});
    table->count++;
    return true;
}

void sw_table_remove(sw_table *table, uint64_t hash, void *value) {
    sw_cell *cells = table->cells;
    size_t mask = table->width - 1, hole = hash & mask;
    while (cells[hole].value != value) hole = (hole + 1) & mask;
    for (size_t at = (hole + 1) & mask; cells[at].value; at = (at + 1) & mask) {
        size_t from_home = (at - cells[at].hash) & mask;
        if (from_home >= ((at - hole) & mask)) {
            cells[hole] = cells[at];
            hole = at;
        }
    }
    cells[hole].value = NULL;
    /* If shrinking fails, the table is still good as it is. */
    if (--table->count * 16 < table->width && table->width > MIN_WIDTH) resize(table, table->width / 2);
}

void *sw_table_find(const sw_table *table, uint64_t hash, size_t *step) {
    if (!table->width) return NULL;
    for (;;) {
        const sw_cell *cell = &table->cells[(hash + (*step)++) & (table->width - 1)];
        if (!cell->value || cell->hash == hash) return cell->value;
    }
}

void sw_table_free(sw_table *table) {
    free(table->cells);
    *table = (sw_table){0};
}
