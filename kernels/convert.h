/* Conversion between float32 and the 16-bit types. This file is both C and CUDA.
 *
 * Narrowing rounds to nearest, ties to even, and turns every NaN into the one quiet NaN. Widening
 * is exact. Denormals survive both ways, with flush-to-zero on or off. Each function works out all
 * its cases and then picks one, so that loops over it vectorise. */
#pragma once

#include "common/base/dtype.h"
#include "kernels/arithmetic.h"

#define F16_INFINITY 0x7c00U
#define F16_NAN 0x7e00U
#define F16_LEAST_NORMAL 0x0400U

/* Moves a float16 exponent, once shifted to float32's place, to float32's bias. */
#define F16_REBIAS ((127U - 15U) << 23)

/* The least float32 magnitudes that round to infinity. */
#define F32_OVERFLOWS_BF16 0x7f7f8000U
#define F32_OVERFLOWS_F16 0x477ff000U

KERNEL_INLINE uint32_t shift_to_nearest_even(uint32_t bits, int shift)
{
    uint32_t under_half = (1U << (shift - 1)) - 1;
    return (bits + under_half + (bits >> shift & 1)) >> shift;
}

KERNEL_INLINE float bf16_widen(uint16_t bits)
{
    return float_from_bits((uint32_t)bits << 16);
}

KERNEL_INLINE uint16_t bf16_narrow(float value)
{
    return (uint16_t)shift_to_nearest_even(float_bits(canonical(value)), 16);
}

KERNEL_INLINE float f16_widen(uint16_t bits)
{
    int32_t magnitude = bits & 0x7fff;
    uint32_t normal = ((uint32_t)magnitude << 13) + F16_REBIAS;
    uint32_t subnormal = float_bits((float)magnitude * 0x1p-24F);
    uint32_t wide = magnitude < (int32_t)F16_LEAST_NORMAL ? subnormal : normal;
    wide |= magnitude >= (int32_t)F16_INFINITY ? F32_INFINITY : 0;
    return float_from_bits((uint32_t)(bits & 0x8000) << 16 | wide);
}

KERNEL_INLINE uint16_t f16_narrow(float value)
{
    float magnitude = fabsf(value);
    uint32_t normal = shift_to_nearest_even(float_bits(magnitude) - F16_REBIAS, 13);
    /* The last place of 0.5 is worth 2^-24, as a subnormal's is, so the adder does the rounding. */
    uint32_t subnormal = float_bits(magnitude + 0.5F) - float_bits(0.5F);
    uint32_t narrow = magnitude < 0x1p-14F ? subnormal : normal;
    narrow = narrow < F16_INFINITY ? narrow : F16_INFINITY;
    narrow |= float_bits(value) >> 16 & 0x8000;
    return (uint16_t)(value != value ? F16_NAN : narrow);
}

/* A sum of 2^10 values that are each below 2^118, about 3.3e35, cannot overflow float32. */
#define SUM_HEADROOM_BITS 10U

/* The least magnitude, in the bits of type `from`, that is too large to add to others once it is
 * rounded to type `to` and multiplied by up to 2^`weight_bits`. The update sums and steps in one
 * pass, so it cannot check the sum. No weight takes a finite float16 anywhere near the limit. */
KERNEL_INLINE uint32_t least_unsummable_bits(enum dtype from, enum dtype to, uint32_t weight_bits)
{
    if (from == DTYPE_F16)
        return F16_INFINITY;
    uint32_t least = F32_OVERFLOWS_F16;
    if (to != DTYPE_F16)
        least = (to == DTYPE_BF16 ? F32_OVERFLOWS_BF16 : F32_INFINITY) -
                ((SUM_HEADROOM_BITS + weight_bits) << 23);
    return from == DTYPE_BF16 ? (least + 0xffff) >> 16 : least;
}
