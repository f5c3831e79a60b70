/* A cluster of child processes on loopback, for `stepwell local` and for a private shard. */
#pragma once

#include <stdint.h>

#include "common/base/status.h"

/* The last line of a shard that has an owner is the first of these, or the second and the cause. */
#define LAUNCH_STOPPED "stopped"
#define LAUNCH_FAILED "failed: "

struct launch;

/* STEPWELL_THREADS and STEPWELL_DEVICE, if set, overrule the last three. */
struct launch_plan {
    uint32_t shards;
    uint32_t threads;   /* to share among them, at least one each; 0 leaves it to each */
    const char *device; /* for all; or NULL */
    uint32_t gpus;      /* with no device: how many GPUs the shards take in turn */
};

/* Starts servers on free ports and returns once each is listening. The server is the one installed
 * beside the program or library that holds this code. The shards end with this process, however it
 * ends, and do not get the terminal's Ctrl-C. */
struct launch *launch_start(const struct launch_plan *plan, struct status *status);

/* The lead's HOST:PORT. */
const char *launch_address(const struct launch *launch);

/* Asked every few milliseconds while shards save their jobs. False gives up on that. */
struct timeout {
    bool (*lasts)(void *context);
    void *context;
};

/* Ends the shards and waits for them. If they have checkpoint storage, it fails unless all say that
 * the jobs are saved: with CODE_CANCELLED if the patience or the time ran out, and otherwise with
 * CODE_DATA_LOSS. Either of the first two may be NULL. A forked child leaves the shards running. */
bool launch_stop(struct launch *launch, const struct timeout *timeout, struct status *status);
