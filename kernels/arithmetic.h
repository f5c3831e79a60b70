/* Float32 arithmetic that gives the same bits on x86, Arm and CUDA, and never meets the slow path
 * that processors keep for denormals. This file is both C and CUDA.
 *
 * Kernels round to nearest and run with the hardware's flush-to-zero on, so arithmetic reads and
 * writes a denormal as a zero of its sign. Copies and conversions are not arithmetic, and keep
 * denormals. Under that mode +, - and sqrtf() agree everywhere. Three things do not, and each has a
 * function here:
 *
 * - A product or quotient so little under FLT_MIN that, at full precision, it rounds up to FLT_MIN.
 *   x86 keeps it and Arm flushes it. product() and quotient() keep it everywhere.
 * - Which of two values is larger, when one is NaN or denormal: larger().
 * - A NaN's sign and payload. Whatever is stored goes through canonical().
 *
 * Compile with -ffp-contract=off, or with nvcc's --fmad=false --ftz=true. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define KERNEL_INLINE static __host__ __device__ __forceinline__
#else
#define KERNEL_INLINE static inline __attribute__((always_inline))
#endif

#define F32_MAGNITUDE 0x7fffffffU
#define F32_INFINITY 0x7f800000U
#define F32_NAN 0x7fc00000U

KERNEL_INLINE uint32_t float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

KERNEL_INLINE float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

KERNEL_INLINE float flush(float value)
{
    return fabsf(value) < FLT_MIN ? 0.0F : value;
}

/* Rounds to float32, and flushes by hand, since not every thread's conversions do. */
KERNEL_INLINE float f64_narrow(double value)
{
    return fabs(value) < (double)FLT_MIN ? 0.0F : (float)value;
}

KERNEL_INLINE float canonical(float value)
{
    return value != value ? float_from_bits(F32_NAN) : value;
}

/* Flushes `result` only if it is still under FLT_MIN after rounding at full precision. `doubled` is
 * twice the result, which is clear of the denormals and so shows how it rounds. The portable build
 * takes this long way on x86 too, so that tests can compare it with the hardware. */
KERNEL_INLINE float round_then_flush(float result, float doubled)
{
#if defined(__AVX2__) && !defined(__CUDA_ARCH__)
    (void)doubled;
    return result;
#else
    float tiny = copysignf(fabsf(doubled) == 2 * FLT_MIN ? FLT_MIN : 0.0F, doubled);
    return fabsf(doubled) <= 2 * FLT_MIN ? tiny : result;
#endif
}

KERNEL_INLINE float product(float left, float right)
{
    return round_then_flush(left * right, (left + left) * right);
}

KERNEL_INLINE float quotient(float dividend, float divisor)
{
    return round_then_flush(dividend / divisor, (dividend + dividend) / divisor);
}

/* Returns the larger value, or NaN if either is NaN, like torch.maximum. */
KERNEL_INLINE float larger(float left, float right)
{
    float ordered = left > right ? left : right;
    return flush(left != left ? left : ordered);
}

/* Selects without a branch, for a condition that is the same through a whole loop. Given `?:`, a
 * compiler makes a copy of the loop for each outcome, or else does not vectorise it. */
KERNEL_INLINE float choose(bool condition, float chosen, float otherwise)
{
    uint32_t mask = 0U - condition;
    return float_from_bits((float_bits(chosen) & mask) | (float_bits(otherwise) & ~mask));
}

/* Interpolates linearly. It starts from the nearer end, like torch.lerp, so that a `share` of 1
 * gives `to` exactly. */
KERNEL_INLINE float between(float from, float to, float share)
{
    bool near = share < 0.5F;
    return choose(near, from, to) + product(choose(near, share, share - 1.0F), to - from);
}
