/* A shard's file holds its spans in walking order, cut into entries. An entry is one tensor to
 * safetensors and has one checksum, so it is the least that can be read. */
#pragma once

#include "common/walk.h"

/* Part of the format. */
#define ENTRY_ELEMENTS (UINT64_C(1) << 18)

/* The entry at the start of `next`, for a walk that is advanced by whole entries. */
static inline uint64_t entry_elements(const struct walk *walk)
{
    return walk->next.count < ENTRY_ELEMENTS ? walk->next.count : ENTRY_ELEMENTS;
}

static inline size_t entry_bytes(const struct walk *walk)
{
    return entry_elements(walk) * dtype_bytes(walk_dtype(walk, DTYPE_F32));
}

static inline void entry_skip(struct walk *walk)
{
    walk_advance(walk, entry_elements(walk));
}

/* A started walk over one shard's part of a checked record, or over all if it has no map. */
static inline struct walk entries_of_shard(const Wire__Record *record, uint32_t shard)
{
    struct walk walk = walk_of(record);
    walk.one_shard = record->map != NULL;
    walk.shard = shard;
    walk_start(&walk);
    return walk;
}
