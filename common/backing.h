/* Memory that another process can map, given its descriptor. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "common/status.h"

/* It lasts until every process that has it has freed it, or died. */
struct backing {
    void *base;
    void *private_view; /* NULL unless backing_map_privately() has made one */
    uint64_t bytes;
    int descriptor; /* -1 if this process adopted it */
    int watch;      /* the same file, if positive, through which its maker is watched */
    bool on_device;
    atomic_size_t guests; /* holders besides the first */
    void (*free)(struct backing *backing);
};

/* Adds a holder of one in host memory, who may keep anything there: so forked children get it. */
void backing_hold(struct backing *backing);

/* Maps one that this process made in host memory again, copy-on-write: see private_view.h. */
bool backing_map_privately(struct backing *backing);

/* Gives the whole pages in a range of host memory back to the system; they then read as zero. No
 * GPU may have pinned them, in any process. */
void backing_trim(struct backing *backing, uint64_t offset, uint64_t bytes);

/* Whether another process made it, and has since died or freed it. Its connections say nothing so
 * soon, if it had forked: the children keep them open. */
bool backing_is_orphaned(const struct backing *backing);

/* Frees it, unless it has other holders. Any thread may let go of one in host memory. */
void backing_drop(struct backing *backing);

/* In host memory: a sealed memfd, so it needs no /dev/shm and cannot shrink under a reader. */
struct backing *backing_create(uint64_t bytes, struct status *status);

/* Maps a peer's, once it is sure that no access can fault. The descriptor stays the caller's. */
struct backing *backing_adopt(int descriptor, uint64_t bytes, struct status *status);
