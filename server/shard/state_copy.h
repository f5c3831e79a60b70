/* An image holds some of a store's arrays in host memory: a snapshot that training has moved on
 * from, or a load that waits to be adopted. */
#pragma once

#include "server/shard/param_store.h"

/* It frees itself when its loan is dropped for the last time. */
struct state_copy {
    struct refcount refcount;
    void (*release)(struct device *device, void *memory, uint64_t bytes);
    struct budget *budget;
    char *memory;
    uint64_t bytes;
    uint64_t backed_bytes;
    char *arrays[][1 + RULE_MAX_MOMENTS]; /* by tensor; NULL for those that it does not have */
};

/* With room for those of `arrays` that the store has. `host` is a CPU. Back it before use. */
struct state_copy *state_copy_new(const struct param_store *params, const uint8_t *arrays,
                                  struct device *host, struct status *status);

/* As `back` in device.h. NULL counts as backed. */
static inline bool state_copy_is_backed(const struct state_copy *copy)
{
    return !copy || copy->backed_bytes == copy->bytes;
}

bool state_copy_back_slice(struct state_copy *copy, struct device *host, struct status *status);

/* While true, the network or the storage still refers to it. */
static inline bool state_copy_is_lent(const struct state_copy *copy)
{
    return atomic_load(&copy->refcount.holders) > 1;
}

/* Gives one that is not lent over to other arrays. False if they do not fit. */
bool state_copy_reuse(struct state_copy *copy, const struct param_store *params,
                      const uint8_t *arrays);

/* NULL is allowed. */
void state_copy_drop(struct state_copy *copy);

/* Where a span of the store's walk lies in the image or, with no image, in the store. Its data is
 * NULL if it is not there. */
struct operand state_copy_span(const struct state_copy *copy, const struct param_store *params,
                               const struct span *span);

/* A copy between a store and an image, which goes a slice at a time. All zero is no copy. */
struct copying {
    const struct param_store *params;
    const struct state_copy *copy;
    bool inward; /* into the store, where what the image does not have becomes zero */
    struct span_iter iter;
    uint64_t mark;
};

static inline bool copying_is_busy(const struct copying *copying)
{
    return copying->params != NULL;
}

/* Fails only if the device does. */
bool copying_advance(struct copying *copying, struct batch *batch, struct status *status);

/* Must come before the image of an unfinished copy is dropped. */
void copying_stop(struct copying *copying);
