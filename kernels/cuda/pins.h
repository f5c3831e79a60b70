/* Pins host memory, so that kernels may read and write it where it lies, across the bus.
 *
 * A shard touches only its own ranges of a trainer's region, and locking a page allocates it. So
 * memory is locked a block at a time, when work first touches it. The GPU must be current. */
#pragma once

#include <stdint.h>

struct pins {
    struct pin *first;
};

enum pinning {
    PINNED_NOWHERE,
    PINNED_IN_PART, /* kernels cannot use all of it, but may have been given some */
    PINNED_THROUGHOUT,
};

/* Registers memory that may be locked. This cannot fail, since memory that is not pinned is copied
 * instead. */
void pins_add(struct pins *pins, void *memory, uint64_t bytes);

/* These unlock and forget one registered range, and all of them. No kernel may still be using the
 * memory. */
void pins_remove(struct pins *pins, const void *memory);
void pins_clear(struct pins *pins);

/* Locks the blocks under these bytes, unless that has been tried. */
enum pinning pins_lock(struct pins *pins, const void *memory, uint64_t bytes);
