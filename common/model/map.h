/* The map says which shard owns each chunk of a model. The lead makes it, and sends it to the
 * shards and the trainers. */
#pragma once

#include "common/model/model.h"
#include "stepwell/v1/training.pb-c.h"

/* Divides the model evenly among the shards, by bytes. The tensors in the bit set `trained` are
 * divided separately from the rest, since only they cost moments and traffic. The caller frees the
 * map with free(). Returns NULL if out of memory. */
Wire__Map *map_make(const struct model *model, const uint8_t *trained, uint32_t shards);

/* Copies a map that has been checked. The caller frees the copy with free(). Returns NULL if out of
 * memory. */
Wire__Map *map_copy(const Wire__Map *map);

/* Checks that a peer's map, which may be NULL, covers the model exactly in whole chunks. */
bool map_check(const Wire__Map *map, const struct model *model, struct status *status);
