/* Sets of positions in a job's order of samples, as sorted ranges. DataCursor, in model.proto,
 * defines a position. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/status.h"

/* `bounds` holds each range's first position and its end, in strictly ascending order, which is
 * also the form on the wire. So no range is empty, and no two touch. {0} is the empty set.
 *
 * A set that is passed by value is only read, and may borrow its bounds. A set that is passed by
 * pointer owns them, and position_set_free() releases them. */
struct position_set {
    uint64_t *bounds;
    size_t bound_count;
};

/* Borrows a message's list as a set, as in POSITIONS(batches, used). */
#define POSITIONS(message, field) ((struct position_set){(message)->field, (message)->n_##field})

/* Checks the order and the limits of a list from a peer or a file, which the error calls "the
 * `name` positions". The other functions take only sets that have passed. */
bool position_set_check(struct position_set set, const char *name, struct status *status);

/* Leaves the set empty. */
void position_set_free(struct position_set *set);

/* These return false if out of memory, and then leave the set as it was. The operand may borrow
 * from the set itself, and a range may be empty. */
bool position_set_copy(struct position_set *set, struct position_set from);
bool position_set_add(struct position_set *set, struct position_set other);
bool position_set_remove(struct position_set *set, struct position_set other);
bool position_set_add_range(struct position_set *set, uint64_t first, uint64_t end);
bool position_set_remove_range(struct position_set *set, uint64_t first, uint64_t end);

/* Returns whether the sets share a position. If so, sets `*position`, unless that is NULL, to the
 * lowest. */
bool position_set_overlap(struct position_set set, struct position_set other, uint64_t *position);

/* Returns how many positions the set has from `first` up to `end`, which is not counted. */
uint64_t position_set_count(struct position_set set, uint64_t first, uint64_t end);
