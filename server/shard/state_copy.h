/* A state copy keeps some of a param store's arrays in host memory. It is either a snapshot that
 * training has moved on from, or a load that waits to be committed. */
#pragma once

#include "server/shard/param_store.h"

/* A copy of all the room that an array had when the copy was laid out. So a copy needs to know
 * nothing of the rules. */
struct copied_array {
    char *data;
    uint64_t elements; /* 0 for an array that the copy lacks */
};

/* Messages point into a copy and hold references to it. The copy frees itself when the last
 * reference is released, which may happen on any thread and after the shard has gone. */
struct state_copy {
    struct refcount refcount;
    void (*release_memory)(struct device *device, void *memory, uint64_t bytes);
    struct budget *budget;
    struct cache_pool *caches; /* the shard's, which only backing uses */
    char *memory;
    uint64_t bytes;
    uint64_t backed_bytes;
    struct copied_array arrays[][1 + RULE_MAX_MOMENTS]; /* by tensor */
};

/* Makes a copy with room for each array in the set `arrays` that the param store has. `host` is a
 * CPU. The copy must be backed before it is used. */
struct state_copy *state_copy_new(const struct param_store *params, const uint8_t *arrays,
                                  struct device *host, struct status *status);

/* Releases the owner's reference. NULL is allowed. */
void state_copy_release(struct state_copy *copy);

/* Returns whether all of the copy's memory is backed with pages. NULL counts as backed. */
static inline bool state_copy_is_backed(const struct state_copy *copy)
{
    return !copy || copy->backed_bytes == copy->bytes;
}

/* Backs the next slice of the copy's memory. Fails if memory is short. */
bool state_copy_back_slice(struct state_copy *copy, struct device *host, struct status *status);

/* Returns whether the network or the checkpoint storage still refers to the copy. */
static inline bool state_copy_is_referenced(const struct state_copy *copy)
{
    return atomic_load(&copy->refcount.holders) > 1;
}

/* Lays the copy's memory out afresh for another set of arrays. Nothing else may refer to the copy.
 * Returns false if the arrays do not fit or are empty, and the copy can then only be released. */
bool state_copy_reuse(struct state_copy *copy, const struct param_store *params,
                      const uint8_t *arrays);

/* Returns where a span from param_store_iter() lies in the copy or, if `copy` is NULL, in the
 * store. The operand's data is NULL if any of the span is not there. */
struct operand state_copy_span(const struct state_copy *copy, const struct param_store *params,
                               const struct span *span);

/* ---- Copying between a param store and a state copy, a slice at a time */

enum copier_direction {
    COPY_OUT_OF_STORE,
    COPY_INTO_STORE, /* whatever the state copy lacks becomes zero in the param store */
};

/* All zero while it is idle. */
struct state_copier {
    const struct param_store *params;
    const struct state_copy *copy; /* may be NULL for COPY_INTO_STORE, and then lacks every array */
    enum copier_direction direction;
    const uint8_t *arrays;
    /* The next element to copy. */
    uint32_t tensor;
    uint32_t array;
    uint64_t position;
    uint64_t mark;
};

/* Begins to copy the set `arrays`. The param store, the copy and the set must last until the copier
 * is idle again. */
void state_copier_start(struct state_copier *copier, enum copier_direction direction,
                        const struct param_store *params, const struct state_copy *copy,
                        const uint8_t *arrays);

static inline bool state_copier_is_busy(const struct state_copier *copier)
{
    return copier->params != NULL;
}

/* Queues the next slice once the device has finished the last. Fails only if the device does. */
bool state_copier_poll(struct state_copier *copier, struct batch *batch, struct status *status);

/* Waits for the slice in hand, and gives up the rest. Call this before releasing the state copy. */
void state_copier_stop(struct state_copier *copier);
