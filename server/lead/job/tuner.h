/* Finds how a job's gRPC routes are used best, by trying settings during its first steps.
 *
 * It starts from those that suit the network, changes one at a time, and keeps a change only if
 * steps are faster with it than both before and after. No setting changes a step's bits. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* As in Tuning. */
struct tuning {
    uint32_t fusion_bytes;
    uint32_t fusion_wait_ms;
    bool early_weights;
    bool early_push;
};

struct trial {
    const char *job;
    uint64_t step; /* at which it ended */
    struct tuning tuning;
    double step_ms;
    bool kept; /* this is no new trial, but the best of those before */
};

enum early {
    EARLY_AUTO,
    EARLY_NONE,
    EARLY_WEIGHTS,
    EARLY_PUSH,
    EARLY_BOTH,
};

/* What the user has fixed. 0 leaves a setting to the tuner. */
struct tuner_setup {
    uint32_t fusion_bytes;
    uint32_t fusion_wait_ms;
    enum early early;
    void (*report)(void *context, const struct trial *trial); /* may be NULL */
    void *context;
};

/* What lies between a job's members and its shards, at the most. */
enum distance {
    DISTANCE_NONE, /* only regions, so there is nothing to tune */
    DISTANCE_LOOPBACK,
    DISTANCE_NETWORK,
};

enum {
    TRIAL_SAMPLES = 3
};

/* Starts zeroed. */
struct tuner {
    const struct tuner_setup *setup;
    const char *job;
    enum distance distance;
    struct tuning best;
    struct tuning current;
    bool settled;

    uint32_t change; /* the next to try */
    double best_ms;  /* of a step; 0 until `best` has been tried */
    struct tuning challenger;
    double challenger_ms; /* not 0 while `best` is tried again, having lost once */

    /* The trial in hand. */
    uint32_t warming; /* steps still to be passed over */
    uint64_t sample_began_ms;
    uint32_t sample_steps;
    uint32_t sample_count;
    double samples_ms[TRIAL_SAMPLES];
};

/* Starts again if this is farther than before, and says whether it did. What the pointers refer to
 * must outlive the tuner. */
bool tuner_meet(struct tuner *tuner, const struct tuner_setup *setup, const char *job,
                enum distance distance);

/* Counts an applied step. Returns whether `current` has changed. */
bool tuner_count_step(struct tuner *tuner, uint64_t step, uint64_t now_ms);
