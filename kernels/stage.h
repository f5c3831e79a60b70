/* The three kinds of stage from which a whole-tensor update is made. This file is both C and CUDA,
 * and its pointers are to the device's memory. */
#pragma once

#include "kernels/arithmetic.h"

/* ---- Elementwise stages */

/* The functions that an elementwise stage can call. A row is a kind, its function, and the tag of
 * the struct that the function gets. rules/whole.h includes their definitions. */
#define FOR_EACH_ELEMENTWISE(ROW)                                   \
    ROW(MUON_MOMENTUM, muon_momentum, muon_step)                    \
    ROW(MUON_FIND_SCALE, muon_find_scale, muon_step)                \
    ROW(MUON_NORMALIZE, muon_normalize, muon_step)                  \
    ROW(MUON_APPLY, muon_apply, muon_step)                          \
    ROW(ADAFACTOR_AVERAGE, adafactor_average, adafactor_factor)     \
    ROW(ADAFACTOR_ROW_SHARE, adafactor_row_share, adafactor_step)   \
    ROW(ADAFACTOR_FACTORED, adafactor_factored, adafactor_step)     \
    ROW(ADAFACTOR_UNFACTORED, adafactor_unfactored, adafactor_step) \
    ROW(ADAFACTOR_FIND_SIZE, adafactor_find_size, adafactor_step)   \
    ROW(ADAFACTOR_APPLY, adafactor_apply, adafactor_step)

#define ELEMENTWISE_KIND(kind, function, tag) kind,
enum elementwise_kind {
    FOR_EACH_ELEMENTWISE(ELEMENTWISE_KIND)
};

enum {
    ELEMENTWISE_ARGUMENT_WORDS = 20,
};

/* Where one call of an elementwise function is. */
struct position {
    uint64_t row;
    uint64_t column;
    uint64_t index; /* row * columns + column */
};

/* Calls a function for each position of a grid, in any order. So no call may read what another
 * writes. The function must compute only by way of arithmetic.h, or in float64. */
struct elementwise {
    enum elementwise_kind kind;
    uint64_t columns;
    uint64_t arguments[ELEMENTWISE_ARGUMENT_WORDS]; /* a copy of the function's struct */
};

/* This and f64_narrow() convert with the same bits on every device. No float64 that a
 * stage works with is small enough to be a denormal. */
KERNEL_INLINE double f32_widen(float value)
{
    return (double)flush(value);
}

/* ---- Reductions */

enum reduction_terms {
    REDUCE_SQUARES, /* of float32 elements */
    REDUCE_FLOATS,
    REDUCE_DOUBLES,
};

/* Adds up the terms of an array in float64, in one fixed order. The array is cut into groups of
 * `length` elements, and each group has `lanes` sums. Sum l starts at 0, and takes in the group's
 * terms l, l + lanes, l + 2 * lanes and so on, first to last. Neighbouring sums thus read
 * neighbouring elements, which suits a GPU's threads and a CPU's vectors alike. */
struct reduction {
    enum reduction_terms terms;
    const void *elements;
    uint64_t length;
    uint64_t lanes; /* at most `length` */
    double *sums;   /* by group, then by lane */
};

KERNEL_INLINE double reduction_term(enum reduction_terms terms, const void *elements,
                                    uint64_t index)
{
    if (terms == REDUCE_DOUBLES)
        return ((const double *)elements)[index];
    double value = f32_widen(((const float *)elements)[index]);
    return terms == REDUCE_SQUARES ? value * value : value;
}

/* ---- Matrix products */

/* A BLAS counts a matrix's sides in 32 bits. */
#define MAX_MATRIX_SIDE ((uint64_t)INT32_MAX)

enum {
    /* A library may choose its method by its operands' alignment, up to this many bytes. So a
     * rule's matrices all have this alignment, wherever the workspace lies. */
    MATRIX_ALIGNMENT = 256,
};

/* A contiguous row-major matrix of the device's `product_dtype`. */
struct matrix_operand {
    const void *data;
    bool transposed; /* the product takes the transpose of what is stored */
};

/* result = alpha * left * right + beta * addend, where `left` is `rows` by `depth` and `right` is
 * `depth` by `columns`. Sums are kept in float32. No side is 0, and the result overlaps nothing. */
struct matrix_product {
    uint64_t rows;
    uint64_t columns;
    uint64_t depth;
    float alpha;
    struct matrix_operand left;
    struct matrix_operand right;
    float beta;
    const void *addend; /* or NULL */
    void *result;
    /* `right` is the transpose of `left`, and any addend is symmetric. So the result is too, and a
     * device may work out only half of it. */
    bool symmetric;
};
