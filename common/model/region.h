/* A region is memory that one trainer shares with the shards on its machine, in host memory or on
 * its GPU. Each shard touches only its own share.
 *
 * It holds a probe word for each shard, then for each tensor a slot to push into and a slot for its
 * new weights. In host memory the trainer may keep its weights in the second, and so copy nothing
 * back. On a GPU, where memory is scarce and copies are quick, one slot serves as both if it can.
 */
#pragma once

#include "common/model/shard_layout.h"
#include "kernels/device.h"

enum region_area {
    REGION_PUSH,
    REGION_WEIGHTS,
};

struct region_setup {
    const struct model *model;
    struct wire_dtypes dtypes;
    struct device *device; /* that will work on it; it must outlive the region */
    bool on_device;
};

struct region;

struct region *region_create(const struct region_setup *setup, struct status *status);

/* Maps a trainer's region. The descriptor stays the caller's. */
struct region *region_adopt(const struct region_setup *setup, int descriptor,
                            struct status *status);

/* The device must have finished with it. NULL is allowed. */
void region_free(struct region *region);

Wire__Transport region_transport(const struct region *region);

struct shm *region_shm(const struct region *region);

/* A piece, if its tensor is held as `dtype`. */
struct operand region_range(const struct region *region, enum region_area area,
                            const struct tensor_range *range, enum dtype dtype);

/* As shm_trim(), for a tensor's slots in host memory. The one that `weights` points to stays.
 */
void region_trim(const struct region *region, size_t tensor, const void *weights);

/* For the round trip at join: the trainer writes a word, and the shard inverts it. The device
 * moves it, as it will the payloads. */
bool region_write_probe(const struct region *region, uint32_t shard, uint64_t word,
                        struct status *status);
bool region_read_probe(const struct region *region, uint32_t shard, uint64_t *word,
                       struct status *status);
