/* A shard's file holds its spans in walking order, cut into entries. An entry is one tensor to
 * safetensors and has one checksum, so it is the least that can be read. */
#pragma once

#include "common/model/span_iter.h"

/* Part of the format. */
#define ENTRY_ELEMENTS (UINT64_C(1) << 18)

/* The entry at the start of `next`, for a walk that is advanced by whole entries. */
static inline uint64_t entry_elements(const struct span_iter *iter)
{
    return iter->next.count < ENTRY_ELEMENTS ? iter->next.count : ENTRY_ELEMENTS;
}

static inline size_t entry_bytes(const struct span_iter *iter)
{
    return entry_elements(iter) * dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
}

static inline void entry_skip(struct span_iter *iter)
{
    span_iter_advance(iter, entry_elements(iter));
}

/* A started walk over one shard's part of a checked record, or over all if it has no map. */
static inline struct span_iter entries_of_shard(const Wire__Record *record, uint32_t shard)
{
    struct span_iter iter = iter_of(record);
    iter.one_shard = record->map != NULL;
    iter.shard = shard;
    span_iter_start(&iter);
    return iter;
}
