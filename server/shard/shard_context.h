/* What all of a shard's parts share. */
#pragma once

#include "common/model/payload_io.h"
#include "server/shard/shard.h"

struct shard_context {
    struct shard_setup setup;
    struct link *lead; /* it may have ended; NULL before the first, and after the last */
    struct shard_counts counts;
    struct batch *batch;
};

/* Sends an ShmOffer, and returns the ticket in it. */
struct ticket shard_context_offer_shm(const struct shard_context *context, struct link *link);

/* Tells the lead how far a Save or a Load is. Starts zeroed but for the id. */
struct transfer_progress {
    uint64_t id;
    uint64_t bytes;
    uint64_t reported_bytes;
    bool no_copy; /* as in TransferProgress */
};

void transfer_progress_add(struct transfer_progress *transfer_progress,
                           const struct shard_context *context, uint64_t bytes);

/* With a `failure`, or else with a Save's receipt or NULL. */
void transfer_progress_finish(const struct transfer_progress *transfer_progress,
                              const struct shard_context *context, uint64_t held_bytes,
                              const struct status *failure, Wire__Receipt *receipt);

/* Sends the checkpoint storage an errand, which is given this shard's index. */
struct link *shard_context_run_request(const struct shard_context *context,
                                       Wire__StorageRequest *request, struct status *status);
