/* A trainer's data loader. It draws batches ahead of their steps, and records which samples the
 * core has given it, so that the reference can tell which samples each gradient stands for. */
#pragma once

#include "client/core/trainer.h"
#include "tests/simulator/samples.h"

enum {
    MAX_PREFETCH = 3
};

/* The sets of samples are as in samples.h. It starts zeroed. */
struct loader {
    struct process *process;
    struct trainer *core;
    uint32_t batch_size;
    uint32_t prefetch;     /* how many batches it draws beyond those that it uses */
    uint32_t accumulation; /* how many batches a step takes, if there are that many */
    bool crosses_epochs;   /* it draws from the next data epoch before this one is complete */

    bool wants_share;
    uint64_t drawn[MAX_PREFETCH]; /* the batches that are not yet used, oldest first */
    size_t drawn_count;
    uint64_t used; /* the samples that the next step takes */
};

/* Draws the loader's settings. */
void loader_begin(struct loader *loader, struct process *process, struct trainer *core);

/* Returns the samples that are drawn or used, and in no step yet. */
uint64_t loader_held_samples(const struct loader *loader);

/* Uses the next step's batches. Returns false if the trainer must sit out to get some. */
bool loader_use_batches(struct loader *loader);

/* Draws ahead while a step is decided but still pending, and may use a batch for the one after. */
void loader_run_ahead(struct loader *loader);

/* Prepares for a round that the script chooses to sit out. Mostly the loader then gives back what
 * it has drawn, and wants no share; but it may hold on to both. */
void loader_pause(struct loader *loader);

/* Gives back the batches that were to go into the next step, because their gradient is dropped. */
void loader_drop_used(struct loader *loader);

/* Takes note that the core has given back every batch by itself. */
void loader_forget(struct loader *loader);
