/* The map says which shard owns each chunk of a model. The lead makes it, and sends it to the
 * shards and the trainers. */
#pragma once

#include "common/model/model.h"
#include "stepwell/v1/training.pb-c.h"

/* Divides the model among the shards. `work` is NULL, or has for each tensor the cost of its update
 * if it must lie *whole* on one shard, and 0 if it may be *striped* over them all. The whole
 * tensors are balanced by both work and bytes, and the stripes even out the bytes as far as they
 * go. The tensors in the bit set `trained` are divided separately from the rest, since only they
 * cost moments and traffic. The caller frees the map with free(). Returns NULL if out of memory. */
Wire__Map *map_make(const struct model *model, const uint8_t *trained, const uint64_t *work,
                    uint32_t shards);

/* Returns whether a map that has been checked has each tensor with any `work` on one shard. */
bool map_keeps_whole(const Wire__Map *map, const struct model *model, const uint64_t *work);

/* Copies a map that has been checked. The caller frees the copy with free(). Returns NULL if out of
 * memory. */
Wire__Map *map_copy(const Wire__Map *map);

/* Checks that a peer's map, which may be NULL, covers the model exactly in whole chunks. */
bool map_check(const Wire__Map *map, const struct model *model, struct status *status);
