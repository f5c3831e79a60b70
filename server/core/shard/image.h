/* An image holds some of a store's arrays in host memory: a snapshot that training has moved on
 * from, or a load that waits to be adopted. */
#pragma once

#include "server/core/shard/store.h"

/* It frees itself when its loan is dropped for the last time. */
struct image {
    struct loan loan;
    void (*release)(struct device *device, void *memory, uint64_t bytes);
    struct budget *budget;
    char *memory;
    uint64_t bytes;
    uint64_t backed_bytes;
    char *arrays[][1 + RULE_MAX_MOMENTS]; /* by tensor; NULL for those that it does not have */
};

/* With room for those of `arrays` that the store has. `host` is a CPU. Back it before use. */
struct image *image_new(const struct store *store, const uint8_t *arrays, struct device *host,
                        struct status *status);

/* As `back` in device.h. NULL counts as backed. */
static inline bool image_is_backed(const struct image *image)
{
    return !image || image->backed_bytes == image->bytes;
}

bool image_back_slice(struct image *image, struct device *host, struct status *status);

/* While true, the network or the storage still refers to it. */
static inline bool image_is_lent(const struct image *image)
{
    return atomic_load(&image->loan.holders) > 1;
}

/* Gives one that is not lent over to other arrays. False if they do not fit. */
bool image_reuse(struct image *image, const struct store *store, const uint8_t *arrays);

/* NULL is allowed. */
void image_drop(struct image *image);

/* Where a span of the store's walk lies in the image or, with no image, in the store. Its data is
 * NULL if it is not there. */
struct operand image_span(const struct image *image, const struct store *store,
                          const struct span *span);

/* A copy between a store and an image, which goes a slice at a time. All zero is no copy. */
struct copying {
    const struct store *store;
    const struct image *image;
    bool inward; /* into the store, where what the image does not have becomes zero */
    struct walk walk;
    uint64_t mark;
};

static inline bool copying_is_busy(const struct copying *copying)
{
    return copying->store != NULL;
}

/* Fails only if the device does. */
bool copying_advance(struct copying *copying, struct batch *batch, struct status *status);

/* Must come before the image of an unfinished copy is dropped. */
void copying_stop(struct copying *copying);
