/* A gradient's norm, built up from parts in any order with the same result.
 *
 * A device reduces each chunk in one fixed order. The chunks' results are then added exactly, as
 * one long integer, so threads and shards can take them in any order. norm_chunk.h defines both
 * steps. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum norm_kind {
    NORM_1,
    NORM_2,
    NORM_INFINITY,
};

enum {
    NORM_WORDS = 24
};

/* A partial norm. All zeros is the norm of no elements. Any words are safe to merge and to read, so
 * a peer's need no check. */
struct norm {
    uint64_t words[NORM_WORDS];
};

/* Converts torch's `norm_type`. Returns false unless it is 1, 2 or infinity. */
bool norm_kind_of(double norm_type, enum norm_kind *kind);

void norm_merge(struct norm *into, const struct norm *part, enum norm_kind kind);

/* Returns the norm. It is NaN if any element was, and otherwise infinite if any element was. */
double norm_value(const struct norm *norm, enum norm_kind kind);
