/* The loops of elementwise stages and reductions, which each instruction set's file compiles for
 * itself. They expect the floating-point mode of float_mode.h. */
#pragma once

#include "kernels/rules/whole.h"

/* A stage's calls are independent, which a compiler cannot see through its pointers. */
#ifdef __clang__
#define INDEPENDENT_ITERATIONS
#else
#define INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

enum {
    /* This many sums stay in the first-level cache while their terms stream past. */
    REDUCTION_BLOCK_LANES = 1024,
};

/* Defines FUNCTION_row(), which calls the function for `count` positions of one row. */
#define DEFINE_ROW_LOOP(kind, function, tag)                                              \
    static void function##_row(const uint64_t *words, struct position at, uint64_t count) \
    {                                                                                     \
        struct tag arguments;                                                             \
        _Static_assert(sizeof arguments <= ELEMENTWISE_ARGUMENT_WORDS * sizeof *words,    \
                       "a stage has room for its arguments");                             \
        memcpy(&arguments, words, sizeof arguments);                                      \
        INDEPENDENT_ITERATIONS                                                            \
        for (uint64_t i = 0; i < count; i++)                                              \
            function(&arguments, (struct position){at.row, at.column + i, at.index + i}); \
    }
FOR_EACH_ELEMENTWISE(DEFINE_ROW_LOOP)

#define ROW_LOOP_ADDRESS(kind, function, tag) [kind] = function##_row,
static void (*const row_loops[])(const uint64_t *, struct position,
                                 uint64_t) = {FOR_EACH_ELEMENTWISE(ROW_LOOP_ADDRESS)};

static void elementwise_range(const struct elementwise *stage, uint64_t begin, uint64_t end)
{
    struct position at = {begin / stage->columns, begin % stage->columns, begin};
    while (at.index < end) {
        uint64_t count = stage->columns - at.column;
        if (count > end - at.index)
            count = end - at.index;
        row_loops[stage->kind](stage->arguments, at, count);
        at = (struct position){at.row + 1, 0, at.index + count};
    }
}

/* Works out `count` neighbouring sums of one group, from `lane` on. */
KERNEL_INLINE void reduce_lanes(const struct reduction *stage, enum reduction_terms terms,
                                uint64_t group, uint64_t lane, uint64_t count)
{
    const void *elements = stage->elements;
    double *sums = stage->sums + group * stage->lanes + lane;
    uint64_t group_end = (group + 1) * stage->length;
    for (uint64_t i = 0; i < count; i++)
        sums[i] = 0;
    for (uint64_t at = group * stage->length + lane; at < group_end; at += stage->lanes) {
        if (count > group_end - at)
            count = group_end - at;
        INDEPENDENT_ITERATIONS
        for (uint64_t i = 0; i < count; i++)
            sums[i] += reduction_term(terms, elements, at + i);
    }
}

static void reduce_range(const struct reduction *stage, uint64_t begin, uint64_t end)
{
    while (begin < end) {
        uint64_t group = begin / stage->lanes;
        uint64_t lane = begin % stage->lanes;
        uint64_t count = stage->lanes - lane;
        if (count > end - begin)
            count = end - begin;
        if (count > REDUCTION_BLOCK_LANES)
            count = REDUCTION_BLOCK_LANES;
        /* Each case gets a loop of its own. */
        switch (stage->terms) {
        case REDUCE_SQUARES:
            reduce_lanes(stage, REDUCE_SQUARES, group, lane, count);
            break;
        case REDUCE_FLOATS:
            reduce_lanes(stage, REDUCE_FLOATS, group, lane, count);
            break;
        case REDUCE_DOUBLES:
            reduce_lanes(stage, REDUCE_DOUBLES, group, lane, count);
            break;
        }
        begin += count;
    }
}
