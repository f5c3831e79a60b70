/* What all of a shard's parts share. */
#pragma once

#include "kernels/batch.h"
#include "server/core/shard/shard.h"

struct site {
    struct shard_setup setup;
    struct link *lead; /* it may have ended; NULL before the first, and after the last */
    struct shard_counts counts;
    struct batch *batch;
};

/* Sends an Invitation, and returns the ticket in it. */
struct ticket site_invite(const struct site *site, struct link *link);

/* Tells the lead how far a Save or a Load is. Starts zeroed but for the id. */
struct headway {
    uint64_t id;
    uint64_t bytes;
    uint64_t reported_bytes;
    bool no_copy; /* as in Headway */
};

void headway_add(struct headway *headway, const struct site *site, uint64_t bytes);

/* With a `failure`, or else with a Save's receipt or NULL. */
void headway_finish(const struct headway *headway, const struct site *site, uint64_t held_bytes,
                    const struct status *failure, Wire__Receipt *receipt);

/* Sends the checkpoint storage an errand, which is given this shard's index. */
struct link *site_run_errand(const struct site *site, Wire__Errand *errand, struct status *status);
