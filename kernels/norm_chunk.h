/* How one chunk enters a norm, on every device. This file is both C and CUDA.
 *
 * The order. A chunk, padded with zeros, is 4 rows of 32 lanes of 8 columns: element
 * 256 * row + 8 * lane + column. Each element becomes a double by norm_term(), which is exact, and
 * these are joined by norm_join():
 *
 *   1. down the rows, first to last;
 *   2. within a lane, by halves: column c takes in c + 4, then c + 2, then c + 1;
 *   3. across the lanes, by halves: lane l takes in l + 16, l + 8, l + 4, l + 2, then l + 1.
 *
 * A lane is a thread of a warp. Its 8 columns are one 16-byte load of a 16-bit type or two of
 * float32, and step 3 is five shuffles.
 *
 * The words. Word 0 holds the bits of the largest result of any chunk, with NaN above infinity.
 * The rest hold the sum of the results in fixed point, a 32-bit digit in each. Carries stay where
 * they arise, with room for 2^32 chunks, so adding a chunk is three independent additions. */
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/norm.h"

enum {
    NORM_ROWS = 4,
    NORM_LANES = 32,
    NORM_COLUMNS = 8,

    NORM_LARGEST_WORD = 0,
    NORM_FIRST_DIGIT_WORD = 1,
    NORM_DIGIT_BITS = 32,
    NORM_ENTRY_DIGITS = 3,
    /* The last place of the least result there can be: FLT_MIN squared, as a double. */
    NORM_LEAST_EXPONENT = -252 - 52,
};

#define F64_INFINITY UINT64_C(0x7ff0000000000000)
#define F64_NAN UINT64_C(0x7ff8000000000000)

KERNEL_INLINE double norm_term(float element, enum norm_kind kind)
{
    double magnitude = (double)fabsf(flush(element));
    return kind == NORM_2 ? magnitude * magnitude : magnitude;
}

KERNEL_INLINE double norm_join(double left, double right, enum norm_kind kind)
{
    if (kind != NORM_INFINITY)
        return left + right;
    double ordered = left > right ? left : right;
    return left != left ? left : ordered;
}

/* What one chunk does to the words: it raises word 0 to `largest`, and adds `digits` to the words
 * from `word` on. */
struct norm_entry {
    uint64_t largest;
    uint32_t word;
    uint32_t digits[NORM_ENTRY_DIGITS];
};

KERNEL_INLINE struct norm_entry norm_entry_of(double result, enum norm_kind kind)
{
    struct norm_entry entry = {F64_NAN, NORM_FIRST_DIGIT_WORD, {0, 0, 0}};
    if (result == result)
        memcpy(&entry.largest, &result, sizeof result);
    if (kind == NORM_INFINITY || entry.largest == 0 || entry.largest >= F64_INFINITY)
        return entry;

    uint64_t leading_one = UINT64_C(1) << 52;
    uint64_t significand = leading_one | (entry.largest & (leading_one - 1));
    int exponent = (int)(entry.largest >> 52) - 1023 - 52;
    uint32_t place = (uint32_t)(exponent - NORM_LEAST_EXPONENT);
    uint32_t shift = place % NORM_DIGIT_BITS;
    uint64_t upper = significand >> (NORM_DIGIT_BITS - shift);
    entry.word += place / NORM_DIGIT_BITS;
    entry.digits[0] = (uint32_t)(significand << shift);
    entry.digits[1] = (uint32_t)upper;
    entry.digits[2] = (uint32_t)(upper >> NORM_DIGIT_BITS);
    return entry;
}

/* Adds a chunk's entry to a norm that only one thread uses. Threads that share a norm do the same
 * with atomics. */
KERNEL_INLINE void norm_enter(struct norm *norm, struct norm_entry entry)
{
    if (entry.largest > norm->words[NORM_LARGEST_WORD])
        norm->words[NORM_LARGEST_WORD] = entry.largest;
    for (uint32_t i = 0; i < NORM_ENTRY_DIGITS; i++)
        norm->words[entry.word + i] += entry.digits[i];
}
