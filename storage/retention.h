/* Which of an experiment's checkpoints to keep. It does no I/O. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The counts that Determined calls save_experiment_best, save_trial_best and save_trial_latest. */
struct retention {
    uint64_t experiment_best;
    uint64_t trial_best;
    uint64_t trial_latest;
};

/* A whole checkpoint. */
struct candidate {
    const char *job;
    const char *trial;
    const char *metric; /* its name, or NULL for none */
    double value;
    bool larger_is_better;
    bool retired;
    bool keep; /* the answer */
};

/* Each takes the candidates oldest first. The rule keeps the union of what its counts name. */
void retention_apply_rule(struct retention counts, struct candidate *candidates, size_t count);

/* Also keeps what each job would resume from, and the newest of all if nothing else is left. */
void retention_spare(struct candidate *candidates, size_t count);
