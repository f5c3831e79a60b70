/* A window is a small ring of shared memory, through which a shard sends state to a reader on its
 * machine. It spares both the kernel's two copies. A slot is large enough to be written past the
 * caches, which is quicker than taking its lines back from the reader's core. */
#pragma once

#include "common/shm/shm.h"

enum {
    SHM_RING_SLOTS = 4,
    SHM_RING_SLOT_BYTES = 2 << 20,
    SHM_RING_BYTES = SHM_RING_SLOTS * SHM_RING_SLOT_BYTES,
};

/* Starts zeroed. */
struct shm_ring {
    struct shm *shm; /* NULL until the reader has passed one */
    uint64_t used;   /* slots so far */
};

static inline void *shm_ring_take_slot(struct shm_ring *ring)
{
    return (char *)ring->shm->base + ring->used++ % SHM_RING_SLOTS * SHM_RING_SLOT_BYTES;
}

static inline void shm_ring_close(struct shm_ring *ring)
{
    if (ring->shm)
        shm_release(ring->shm);
    *ring = (struct shm_ring){0};
}
