/* The trainer's channels to the shards, taken together: opening them, polling them, noticing that a
 * shard has hung up, and closing them. The device must be borrowed around these functions. */
#pragma once

#include "client/core/trainer_state.h"

/* Opens a channel to each shard that the latest JoinResponse names. There must be none yet. */
bool connections_open(struct trainer *trainer, struct status *status);

/* Polls every channel. If a shard has hung up, it asks the lead for another JoinResponse, or fails
 * if that cannot help. */
bool connections_poll(struct trainer *trainer, uint64_t now_ms, bool *active,
                      struct status *status);

bool connections_are_idle(const struct trainer *trainer);

/* Logs how many shards each transport reaches, and frees any region that no channel has chosen. */
void connections_review_transports(struct trainer *trainer);

/* Closes the team, any upload and the channels. The regions stay, for the next channels to use. */
void connections_close(struct trainer *trainer);

/* Frees the regions. The channels must be closed. */
void connections_free_regions(struct trainer *trainer);
