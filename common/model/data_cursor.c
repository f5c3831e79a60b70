#include "common/model/data_cursor.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/limits.h"
#include "common/base/text.h"

bool data_order_check(const Wire__DataOrder *order, struct status *status)
{
    if (!order)
        return fail(status, CODE_INVALID, "the samples have no order; give the data set's length");
    if (order->length == 0 || order->length > MAX_DATA_LENGTH)
        return fail(status, CODE_INVALID,
                    "the data set has %" PRIu64 " samples; it must have from 1 to 2^48",
                    order->length);
    return true;
}

bool data_order_equal(const Wire__DataOrder *order, const Wire__DataOrder *other)
{
    if (order->length != other->length || !order->shuffle != !other->shuffle)
        return false;
    return !order->shuffle || order->seed == other->seed;
}

struct order_text data_order_describe(const Wire__DataOrder *order)
{
    struct order_text order_text;
    text_format(order_text.text, sizeof order_text.text, "%" PRIu64 " samples", order->length);
    if (order->shuffle)
        text_append(order_text.text, sizeof order_text.text, " shuffled with seed %" PRIu64,
                    order->seed);
    else
        text_append(order_text.text, sizeof order_text.text, " with no shuffle");
    return order_text;
}

bool data_cursor_check(const Wire__DataCursor *cursor, struct status *status)
{
    if (!cursor)
        return true;
    if (!data_order_check(cursor->order, status) ||
        !position_set_check(POSITIONS(cursor, used), "used", status))
        return false;
    if (cursor->first > MAX_POSITION || cursor->data_epoch > cursor->first)
        return fail(status, CODE_INVALID,
                    "the data cursor has %" PRIu64 " epochs end at position %" PRIu64
                    "; each epoch takes at least one position, and the limit is 2^55",
                    cursor->data_epoch, cursor->first);
    if (cursor->n_used > 0 && cursor->used[0] < cursor->first)
        return fail(status, CODE_INVALID,
                    "the data cursor lists position %" PRIu64
                    " as used, but its epoch begins at %" PRIu64 "; list no earlier one",
                    cursor->used[0], cursor->first);
    if (data_cursor_samples_used(cursor) == cursor->order->length)
        return fail(status, CODE_INVALID,
                    "the data cursor has used all of epoch %" PRIu64 "; move it to the next",
                    cursor->data_epoch);
    return true;
}

uint64_t data_cursor_samples_used(const Wire__DataCursor *cursor)
{
    return position_set_count(POSITIONS(cursor, used), cursor->first,
                              cursor->first + cursor->order->length);
}

bool data_cursor_has_used(const Wire__DataCursor *cursor, struct position_set positions,
                          uint64_t *position)
{
    if (positions.bound_count == 0 || positions.bounds[0] >= cursor->first)
        return position_set_overlap(POSITIONS(cursor, used), positions, position);
    if (position)
        *position = positions.bounds[0];
    return true;
}

/* Takes over `used`, in place of the cursor's list. */
static void replace_used(struct data_cursor *cursor, struct position_set used)
{
    free(cursor->wire.used);
    cursor->wire.used = used.bounds;
    cursor->wire.n_used = used.bound_count;
}

bool data_cursor_copy(struct data_cursor *cursor, const Wire__DataCursor *from)
{
    if (!from) {
        data_cursor_free(cursor);
        return true;
    }
    struct position_set used = {0};
    if (!position_set_copy(&used, POSITIONS(from, used)))
        return false;
    data_cursor_set_order(cursor, from->order);
    cursor->wire.data_epoch = from->data_epoch;
    cursor->wire.first = from->first;
    replace_used(cursor, used);
    return true;
}

void data_cursor_free(struct data_cursor *cursor)
{
    free(cursor->wire.used);
    *cursor = (struct data_cursor){0};
}

void data_cursor_set_order(struct data_cursor *cursor, const Wire__DataOrder *order)
{
    if (!cursor->wire.order)
        wire__data_cursor__init(&cursor->wire);
    Wire__DataOrder copy = WIRE__DATA_ORDER__INIT;
    copy.length = order->length;
    copy.shuffle = order->shuffle;
    copy.seed = order->seed;
    cursor->order = copy;
    cursor->wire.order = &cursor->order;
}

bool data_cursor_advance(struct data_cursor *cursor, struct position_set used)
{
    Wire__DataCursor *wire = &cursor->wire;
    struct position_set all = {0};
    /* With the complete epochs included, the first range ends at the first unused position. */
    bool ok = position_set_copy(&all, POSITIONS(wire, used));
    if (ok)
        ok = position_set_add(&all, used);
    if (ok)
        ok = position_set_add_range(&all, 0, wire->first);
    uint64_t epochs = 0;
    if (ok && all.bound_count > 0 && all.bounds[0] == 0)
        epochs = (all.bounds[1] - wire->first) / cursor->order.length;
    uint64_t first = wire->first + epochs * cursor->order.length;
    if (!ok || !position_set_remove_range(&all, 0, first)) {
        position_set_free(&all);
        return false;
    }
    wire->data_epoch += epochs;
    wire->first = first;
    replace_used(cursor, all);
    return true;
}
