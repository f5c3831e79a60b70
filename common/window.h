/* A window is a small ring of shared memory, through which a shard sends state to a reader on its
 * machine. It spares both the kernel's two copies. A slot is large enough to be written past the
 * caches, which is quicker than taking its lines back from the reader's core. */
#pragma once

#include "common/backing.h"

enum {
    WINDOW_SLOTS = 4,
    WINDOW_SLOT_BYTES = 2 << 20,
    WINDOW_BYTES = WINDOW_SLOTS * WINDOW_SLOT_BYTES,
};

/* Starts zeroed. */
struct window {
    struct backing *backing; /* NULL until the reader has passed one */
    uint64_t used;           /* slots so far */
};

static inline void *window_take_slot(struct window *window)
{
    return (char *)window->backing->base + window->used++ % WINDOW_SLOTS * WINDOW_SLOT_BYTES;
}

static inline void window_close(struct window *window)
{
    if (window->backing)
        backing_drop(window->backing);
    *window = (struct window){0};
}
