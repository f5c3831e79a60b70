/* The map says which shard owns each chunk. The lead makes it; everyone else follows it. */
#pragma once

#include "common/model/model.h"
#include "stepwell/v1/training.pb-c.h"

/* Deals the model out evenly by bytes. The `trained` tensors are dealt apart from the rest, since
 * only they cost moments and traffic. Free the map with free(); NULL if out of memory. */
Wire__Map *map_make(const struct model *model, const uint8_t *trained, uint32_t shards);

/* Of a checked map. Free it as one from map_make(). */
Wire__Map *map_copy(const Wire__Map *map);

/* Checks that a peer's map, which may be NULL, covers the model exactly in whole chunks. */
bool map_check(const Wire__Map *map, const struct model *model, struct status *status);
