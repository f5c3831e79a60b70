/* Takes a trainer from its Join to having a channel to every shard.
 *
 * The first JoinResponse answers the Join. The lead sends another whenever the trainer's sessions
 * at the shards are gone. Each one names the round that left the job's state as it is, and from
 * that the trainer works out how much of its current call remains to be done. */
#pragma once

#include "client/core/trainer_state.h"

/* Sends the lead a Join. */
void join_send(struct trainer *trainer);

/* Handles the end of the lead's link, which the network or a restart may cause. It closes the
 * channels, dials the lead again and sends another Join. */
bool join_on_lead_lost(struct trainer *trainer, uint64_t now_ms, struct status *status);

/* Handles the JoinResponse that is waiting in the lead's link, and moves to PHASE_ATTACHING. */
bool join_on_response(struct trainer *trainer, struct status *status);

/* Reports the chosen transports, and moves to PHASE_STARTING. Every channel must have a transport,
 * and the lead must have sent an Open and a HeartbeatReply. */
void join_finish_attaching(struct trainer *trainer);
