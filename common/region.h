/* A region is memory that one trainer shares with the shards on its machine.
 *
 * It is a sealed memfd, so it needs no /dev/shm, vanishes with its last user, and cannot shrink
 * under a shard. It holds a probe word for each shard, then a slot for each tensor. The trainer
 * pushes into the slot, and the new weights come back in the same place, unless their types differ.
 * Each shard touches only its own share. */
#pragma once

#include "common/share.h"

enum region_area {
    REGION_PUSH,
    REGION_WEIGHTS,
};

struct region;

struct region *region_create(const struct model *model, struct wire_dtypes dtypes,
                             struct status *status);

/* Maps a trainer's region, once it is sure that no access can fault. The descriptor stays the
 * caller's. */
struct region *region_adopt(int descriptor, const struct model *model, struct wire_dtypes dtypes,
                            struct status *status);
void region_free(struct region *region);

/* Of a region that this process created. */
int region_descriptor(const struct region *region);

/* Where a piece starts, if its tensor is held as `dtype`. */
void *region_piece(const struct region *region, enum region_area area, const struct piece *piece,
                   enum dtype dtype);

/* A word for the round trip at join: the trainer writes it, and the shard inverts it. */
volatile uint64_t *region_probe(const struct region *region, uint32_t shard);
