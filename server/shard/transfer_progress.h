/* Tells the lead how far this shard has got with a Save or a Load. */
#pragma once

#include "server/shard/shard_context.h"

/* Starts zeroed but for the id. */
struct transfer_progress {
    uint64_t id; /* the Save's or the Load's */
    uint64_t bytes;
    uint64_t reported_bytes;
    bool no_copy; /* a save failed because there was no memory for a copy of its snapshot */
};

/* Counts bytes that have been moved, and reports the total every so many. */
void transfer_progress_add(struct transfer_progress *progress, const struct shard_context *context,
                           uint64_t bytes);

/* Reports that the transfer is over. `failure` is NULL if it succeeded, and a save that succeeded
 * has a `receipt`. `held_bytes` is the size of the job's master weights and moments here. */
void transfer_progress_finish(const struct transfer_progress *progress,
                              const struct shard_context *context, uint64_t held_bytes,
                              const struct status *failure, Wire__Receipt *receipt);
