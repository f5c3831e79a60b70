/* Memory that another process can map, given its descriptor. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "common/base/status.h"

/* It lasts until every process that has it has freed it, or died. */
struct shm {
    void *base;
    void *private_view; /* NULL unless shm_map_privately() has made one */
    uint64_t bytes;
    int descriptor; /* -1 if this process adopted it */
    int watch;      /* the same file, if positive, through which its maker is watched */
    bool on_device;
    atomic_size_t guests; /* holders besides the first */
    void (*free)(struct shm *shm);
};

/* Adds a holder of one in host memory, who may keep anything there: so forked children get it. */
void shm_acquire(struct shm *shm);

/* Maps one that this process made in host memory again, copy-on-write: see private_view.h. */
bool shm_map_privately(struct shm *shm);

/* Gives the whole pages in a range of host memory back to the system; they then read as zero. No
 * GPU may have pinned them, in any process. */
void shm_trim(struct shm *shm, uint64_t offset, uint64_t bytes);

/* Whether another process made it, and has since died or freed it. Its connections say nothing so
 * soon, if it had forked: the children keep them open. */
bool shm_is_orphaned(const struct shm *shm);

/* Frees it, unless it has other holders. Any thread may let go of one in host memory. */
void shm_release(struct shm *shm);

/* In host memory: a sealed memfd, so it needs no /dev/shm and cannot shrink under a reader. */
struct shm *shm_create(uint64_t bytes, struct status *status);

/* Maps a peer's, once it is sure that no access can fault. The descriptor stays the caller's. */
struct shm *shm_adopt(int descriptor, uint64_t bytes, struct status *status);
