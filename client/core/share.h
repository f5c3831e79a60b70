/* A member's share of an Assignment. Every member divides the positions in the same way, so their
 * shares are disjoint although they exchange no message.
 *
 * In each data epoch, the positions that are neither used nor drawn are cut, in ascending order,
 * into *rows* that hold one batch for each member, by rank. The last row may be short. It is split
 * as evenly as the batch sizes allow, so that every member has a batch while there are enough
 * samples. */
#pragma once

#include "common/base/limits.h"
#include "common/model/position_set.h"
#include "stepwell/v1/training.pb-c.h"

/* A batch of samples. It owns its positions, which are all of one data epoch. */
struct sample_batch {
    struct position_set positions;
    uint64_t data_epoch;
    uint64_t epoch_first; /* the first position of that data epoch */
};

/* {0} is an empty share. */
struct share {
    uint64_t length;           /* of a data epoch, or 0 if the share is empty */
    struct position_set taken; /* the positions that are used or drawn */
    uint32_t rank;
    uint32_t rank_count;
    uint64_t batch_sizes[MAX_TRAINERS];

    /* Where the search for the next batch begins. */
    uint64_t data_epoch;
    uint64_t epoch_first;
    uint64_t row;
};

/* Checks an Assignment from the lead. NULL is allowed. */
bool assignment_check(const Wire__Assignment *assignment, struct status *status);

/* Makes an empty share into `rank`'s share of a checked Assignment. */
bool share_make(struct share *share, const Wire__Assignment *assignment, uint32_t rank,
                struct status *status);

/* Leaves the share empty. */
void share_free(struct share *share);

/* Finds the share's next batch, for the caller to free. It has no positions if there is none up to
 * `last_data_epoch`. The same batch is found again until share_advance() is called. */
bool share_find_batch(struct share *share, uint64_t last_data_epoch, struct sample_batch *batch,
                      struct status *status);

/* Moves past the batch that has just been found. */
static inline void share_advance(struct share *share)
{
    share->row++;
}
