/* The loops of elementwise stages and reductions, which each instruction set's file compiles for
 * itself. They expect the floating-point mode of float_mode.h. */
#pragma once

#include "kernels/rules/whole.h"

/* A stage's calls are independent, which a compiler cannot see through its pointers. */
#ifdef __clang__
#define INDEPENDENT_CALLS
#else
#define INDEPENDENT_CALLS _Pragma("GCC ivdep")
#endif

enum {
    /* This many sums stay in the first-level cache while their terms stream past. */
    REDUCTION_BLOCK_LANES = 1024,
    /* Fewer sums than this are quicker to work out one at a time. */
    LEAST_VECTOR_LANES = 8,
};

/* Defines FUNCTION_range(), which calls the function at some of a stage's positions, row by row. */
#define DEFINE_RANGE_LOOP(kind, function, tag)                                                  \
    static void function##_range(const struct elementwise *stage, uint64_t begin, uint64_t end) \
    {                                                                                           \
        struct tag arguments;                                                                   \
        _Static_assert(sizeof arguments <= sizeof stage->arguments, "the arguments fit");       \
        memcpy(&arguments, stage->arguments, sizeof arguments);                                 \
        uint64_t columns = stage->columns;                                                      \
        for (uint64_t row = begin / columns, index = begin; index < end; row++) {               \
            uint64_t first = row * columns;                                                     \
            uint64_t row_end = end - first < columns ? end : first + columns;                   \
            INDEPENDENT_CALLS                                                                   \
            for (; index < row_end; index++)                                                    \
                function(&arguments, (struct position){row, index - first, index});             \
        }                                                                                       \
    }
FOR_EACH_ELEMENTWISE(DEFINE_RANGE_LOOP)

static void elementwise_range(const struct elementwise *stage, uint64_t begin, uint64_t end)
{
#define RANGE_LOOP_ADDRESS(kind, function, tag) [kind] = function##_range,
    static void (*const loops[])(const struct elementwise *, uint64_t,
                                 uint64_t) = {FOR_EACH_ELEMENTWISE(RANGE_LOOP_ADDRESS)};
    loops[stage->kind](stage, begin, end);
}

/* Works out `count` neighbouring sums of one group, from `lane` on. */
KERNEL_INLINE void reduce_lanes(const struct reduction *stage, enum reduction_terms terms,
                                uint64_t group, uint64_t lane, uint64_t count)
{
    const void *elements = stage->elements;
    double *sums = stage->sums + group * stage->lanes + lane;
    uint64_t group_end = (group + 1) * stage->length;
    uint64_t first = group * stage->length + lane;
    if (count < LEAST_VECTOR_LANES) {
        for (uint64_t i = 0; i < count; i++) {
            double sum = 0;
            for (uint64_t at = first + i; at < group_end; at += stage->lanes)
                sum += reduction_term(terms, elements, at);
            sums[i] = sum;
        }
        return;
    }
    for (uint64_t i = 0; i < count; i++)
        sums[i] = 0;
    for (uint64_t at = first; at < group_end; at += stage->lanes) {
        if (count > group_end - at)
            count = group_end - at;
        INDEPENDENT_CALLS
        for (uint64_t i = 0; i < count; i++)
            sums[i] += reduction_term(terms, elements, at + i);
    }
}

KERNEL_INLINE void reduce_terms(const struct reduction *stage, enum reduction_terms terms,
                                uint64_t begin, uint64_t end)
{
    uint64_t group = begin / stage->lanes;
    uint64_t lane = begin % stage->lanes;
    while (begin < end) {
        uint64_t count = stage->lanes - lane;
        if (count > end - begin)
            count = end - begin;
        if (count > REDUCTION_BLOCK_LANES)
            count = REDUCTION_BLOCK_LANES;
        reduce_lanes(stage, terms, group, lane, count);
        begin += count;
        lane += count;
        if (lane == stage->lanes) {
            group++;
            lane = 0;
        }
    }
}

/* Each kind of term is made a constant, so that it gets loops of its own. */
static void reduce_range(const struct reduction *stage, uint64_t begin, uint64_t end)
{
    switch (stage->terms) {
    case REDUCE_SQUARES:
        reduce_terms(stage, REDUCE_SQUARES, begin, end);
        break;
    case REDUCE_FLOATS:
        reduce_terms(stage, REDUCE_FLOATS, begin, end);
        break;
    case REDUCE_DOUBLES:
        reduce_terms(stage, REDUCE_DOUBLES, begin, end);
        break;
    }
}
