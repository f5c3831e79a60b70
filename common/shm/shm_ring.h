/* A small ring of shared memory, through which state passes between a shard and a reader or a
 * trainer on its machine. It avoids the two copies that the kernel makes for a socket. A slot is
 * large enough for a shard to write it past the caches, which is quicker than taking its cache
 * lines back from the reader's core. */
#pragma once

#include "common/shm/shm.h"

enum {
    SHM_RING_SLOTS = 4,
    SHM_RING_SLOT_BYTES = 2 << 20,
    SHM_RING_BYTES = SHM_RING_SLOTS * SHM_RING_SLOT_BYTES,
};

/* One end of a ring. It starts zeroed. */
struct shm_ring {
    struct shm *shm; /* NULL until the shard's peer has made the memory and passed it on */
    uint64_t used;   /* how many slots have been taken so far */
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
