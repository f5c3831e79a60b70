/* Memory that another process can map, given its descriptor. */
#pragma once

#include <stdint.h>

#include "common/status.h"

/* It lasts until every process that has it has freed it, or died. */
struct backing {
    void *base;
    uint64_t bytes;
    int descriptor; /* -1 if this process adopted it */
    bool on_device;
    void (*free)(struct backing *backing);
};

/* In host memory: a sealed memfd, so it needs no /dev/shm and cannot shrink under a reader. */
struct backing *backing_create(uint64_t bytes, struct status *status);

/* Maps a peer's, once it is sure that no access can fault. The descriptor stays the caller's. */
struct backing *backing_adopt(int descriptor, uint64_t bytes, struct status *status);
