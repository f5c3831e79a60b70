/* The simulated data set. A set of samples is one word, with a bit for each index of each data
 * epoch. The reference builds such sets from the indices that trainers were given, and so shares no
 * code with the product's sets of positions. */
#pragma once

#include "tests/simulator/world.h"

enum {
    MAX_SAMPLES = 63, /* in all data epochs together */
    MAX_DATA_EPOCHS = 3,
};

/* A cursor that points into itself. */
struct sim_cursor {
    Wire__DataCursor wire;
    Wire__DataOrder order;
    uint64_t used[MAX_SAMPLES + 1];
};

Wire__DataOrder samples_order(void);

static inline uint64_t sample_bit(uint64_t data_epoch, uint64_t index)
{
    return UINT64_C(1) << (data_epoch * world.scenario.data_length + index);
}

/* Returns how many data epochs, from the first, have all their samples in the set. */
uint32_t samples_complete_epochs(uint64_t samples);

/* Returns how many samples the set has of the data epoch that follows those. */
uint32_t samples_in_current_epoch(uint64_t samples);

/* Returns the samples that a cursor says are used. NULL has used none. */
uint64_t samples_of_cursor(const Wire__DataCursor *cursor);

/* Makes the cursor that a load with this nonce brings, and returns its message. */
Wire__DataCursor *cursor_make(struct sim_cursor *cursor, uint64_t nonce);
