/* Checks, keeps and advances a data cursor, which says which samples have gone into a job's steps.
 * DataCursor, in model.proto, defines the fields. */
#pragma once

#include "common/model/position_set.h"
#include "stepwell/v1/model.pb-c.h"

/* A Wire__DataCursor that owns its parts. {0} is no cursor. It points into itself, so copy it with
 * data_cursor_copy(), never by assignment. */
struct data_cursor {
    Wire__DataCursor wire;
    Wire__DataOrder order;
};

/* Checks an order from a peer, a file or a user. NULL fails. */
bool data_order_check(const Wire__DataOrder *order, struct status *status);

/* Returns whether two checked orders give the same samples at the same positions. */
bool data_order_equal(const Wire__DataOrder *order, const Wire__DataOrder *other);

/* Describes an order, such as "2400 samples shuffled with seed 7". The text is returned by value,
 * for use inside a format call. */
struct order_text {
    char text[80];
};
struct order_text data_order_describe(const Wire__DataOrder *order);

/* Checks a cursor from a peer or a file. NULL is allowed. */
bool data_cursor_check(const Wire__DataCursor *cursor, struct status *status);

/* Returns how many samples of a checked cursor's current data epoch have been used. */
uint64_t data_cursor_samples_used(const Wire__DataCursor *cursor);

/* Returns whether a checked cursor has used any of the positions. If so, sets `*position`, unless
 * that is NULL, to the lowest. */
bool data_cursor_has_used(const Wire__DataCursor *cursor, struct position_set positions,
                          uint64_t *position);

/* Returns the cursor as a message, which borrows from it, or NULL if there is none. */
static inline Wire__DataCursor *data_cursor_wire(struct data_cursor *cursor)
{
    return cursor->wire.order ? &cursor->wire : NULL;
}

/* Copies a checked cursor, or none if `from` is NULL. Returns false if out of memory, and then
 * leaves the cursor as it was. */
bool data_cursor_copy(struct data_cursor *cursor, const Wire__DataCursor *from);

/* Leaves no cursor. */
void data_cursor_free(struct data_cursor *cursor);

/* Gives the cursor a checked order, and makes one at position 0 if there is none. The order may
 * differ from the present one only if no position from `first` on has been used. */
void data_cursor_set_order(struct data_cursor *cursor, const Wire__DataOrder *order);

/* Marks positions as used, and moves past each data epoch that is then complete. There must be a
 * cursor. Returns false if out of memory, and then leaves it as it was. */
bool data_cursor_advance(struct data_cursor *cursor, struct position_set used);
