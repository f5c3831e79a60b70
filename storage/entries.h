/* A shard's file holds the shard's spans in the span iterator's order, cut into entries. An entry
 * is one tensor to safetensors and has one checksum, so it is the least that can be read.
 *
 * These helpers use a span iterator to go through entries. The iterator must only ever be advanced
 * by whole entries; its current entry is then the start of its `next` span. */
#pragma once

#include "common/model/span_iter.h"

/* The most elements in an entry. This is part of the format. */
#define ENTRY_ELEMENTS (UINT64_C(1) << 18)

static inline uint64_t entry_elements(const struct span_iter *iter)
{
    return iter->next.count < ENTRY_ELEMENTS ? iter->next.count : ENTRY_ELEMENTS;
}

static inline size_t entry_bytes(const struct span_iter *iter)
{
    return entry_elements(iter) * dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
}

/* Advances to the next entry. */
static inline void entry_skip(struct span_iter *iter)
{
    span_iter_advance(iter, entry_elements(iter));
}

/* Returns a started iterator over what one shard owns of a checked record, or over the whole record
 * if it has no map. */
static inline struct span_iter entries_of_shard(const Wire__Record *record, uint32_t shard)
{
    struct span_iter iter = span_iter_from_record(record);
    iter.one_shard = record->map != NULL;
    iter.shard = shard;
    span_iter_start(&iter);
    return iter;
}
