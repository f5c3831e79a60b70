/* Float32 arithmetic that gives the same bits on x86, Arm and CUDA, and never meets the slow path
 * that processors keep for denormals. This file is both C and CUDA.
 *
 * Kernels round to nearest and run with the hardware's flush-to-zero on (nvcc's --ftz=true), so
 * arithmetic reads and writes a denormal as a zero of its sign. Copies and conversions are not
 * arithmetic, and keep denormals. Under that mode +, - and sqrtf() agree everywhere. Three things
 * do not, and each has a function here:
 *
 * - A product or quotient just under FLT_MIN. Arm flushes it; x86 first rounds it, perhaps up to
 *   FLT_MIN. product() and quotient() flush FLT_MIN too, so both roads end at zero. Their test also
 *   stands between a product and a sum, where no compiler can fuse the two.
 * - Which of two values is larger, when one is NaN or denormal: larger().
 * - A NaN's sign and payload. Whatever is stored goes through canonical(). */
#pragma once

#include <float.h>
#include <math.h>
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
    return fabsf(value) <= FLT_MIN ? 0.0F : value;
}

KERNEL_INLINE float canonical(float value)
{
    return value != value ? float_from_bits(F32_NAN) : value;
}

KERNEL_INLINE float product(float left, float right)
{
    return flush(left * right);
}

KERNEL_INLINE float quotient(float dividend, float divisor)
{
    return flush(dividend / divisor);
}

/* NaN if either is, like torch.maximum. */
KERNEL_INLINE float larger(float left, float right)
{
    return flush(left != left ? left : left > right ? left : right);
}

/* Starts from the nearer end, like torch.lerp, so that a share of 1 gives `to` exactly. */
KERNEL_INLINE float between(float from, float to, float share)
{
    float start = share < 0.5F ? from : to;
    return start + product(share < 0.5F ? share : share - 1.0F, to - from);
}
