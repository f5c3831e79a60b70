#include "tests/simulator/samples.h"

#include <inttypes.h>

#include "client/core/permutation.h"

Wire__DataOrder samples_order(void)
{
    Wire__DataOrder order = WIRE__DATA_ORDER__INIT;
    order.length = world.scenario.data_length;
    order.shuffle = world.scenario.shuffle;
    order.seed = world.seed;
    return order;
}

static uint32_t count_in_epoch(uint64_t samples, uint32_t data_epoch)
{
    uint64_t first = sample_bit(data_epoch, 0);
    uint64_t whole_epoch = (first << world.scenario.data_length) - first;
    return (uint32_t)__builtin_popcountll(samples & whole_epoch);
}

uint32_t samples_complete_epochs(uint64_t samples)
{
    uint32_t count = 0;
    while (count < world.scenario.data_epochs &&
           count_in_epoch(samples, count) == world.scenario.data_length)
        count++;
    return count;
}

uint32_t samples_in_current_epoch(uint64_t samples)
{
    return count_in_epoch(samples, samples_complete_epochs(samples));
}

/* Returns the samples at the positions from `first` up to `end`. */
static uint64_t samples_at(uint64_t first, uint64_t end)
{
    Wire__DataOrder order = samples_order();
    if (end > order.length * world.scenario.data_epochs) {
        report_violation("a cursor has used position %" PRIu64 ", which nobody drew", end - 1);
        return 0;
    }
    uint64_t samples = 0;
    for (uint64_t position = first; position < end; position++) {
        uint64_t data_epoch = position / order.length;
        samples |=
            sample_bit(data_epoch, permutation_index(&order, data_epoch, position % order.length));
    }
    return samples;
}

uint64_t samples_of_cursor(const Wire__DataCursor *cursor)
{
    if (!cursor)
        return 0;
    uint64_t samples = samples_at(0, cursor->first);
    for (size_t i = 0; i < cursor->n_used; i += 2)
        samples |= samples_at(cursor->used[i], cursor->used[i + 1]);
    require(cursor->data_epoch == samples_complete_epochs(samples),
            "a cursor is in the wrong data epoch");
    return samples;
}

Wire__DataCursor *cursor_make(struct sim_cursor *cursor, uint64_t nonce)
{
    uint64_t length = world.scenario.data_length;
    uint64_t bits = mix(nonce + 1);
    Wire__DataCursor *wire = &cursor->wire;
    *wire = (Wire__DataCursor)WIRE__DATA_CURSOR__INIT;
    cursor->order = samples_order();
    wire->order = &cursor->order;
    wire->data_epoch = mix(bits) % world.scenario.data_epochs;
    wire->first = wire->data_epoch * length;
    wire->used = cursor->used;

    /* Any positions from `first` on may be used, but for one, which keeps the epoch incomplete. */
    bits &= ~(UINT64_C(1) << (wire->first + mix(bits + 1) % length));
    uint64_t end = length * world.scenario.data_epochs;
    for (uint64_t position = wire->first; position <= end; position++) {
        bool is_used = position < end && bits >> position & 1;
        if (is_used != (wire->n_used % 2 == 1))
            cursor->used[wire->n_used++] = position;
    }
    return wire;
}
