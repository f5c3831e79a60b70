/* Starts a trainer's collection from all shards. The channels do the receiving. */
#pragma once

#include "client/core/trainer_state.h"

/* Starts to collect the result of the round that the trainer pushed to, and moves to
 * PHASE_COLLECTING. The shards send the tensors in `trainer->planned` without being asked. */
void collect_begin(struct trainer *trainer);

/* Asks the shards for all of the job's weights, and moves to PHASE_COLLECTING. A tensor for which
 * the job has no weights keeps the caller's. */
void collect_begin_pull(struct trainer *trainer);

/* Returns the frozen tensors' pages of the host region to the system. Those tensors pass through
 * the region only when all weights do. */
void collect_trim_region(const struct trainer *trainer);
