/* Puts a thread in the floating-point mode that arithmetic.h asks for, and back: round to nearest,
 * flush denormals, no traps. The thread may be PyTorch's, so even its exception flags are
 * restored. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)

#include <xmmintrin.h>

struct float_mode {
    uint32_t mxcsr;
};

static inline struct float_mode float_mode_enter(void)
{
    const uint32_t denormals_are_zero = 1U << 6;
    struct float_mode previous = {_mm_getcsr()};
    _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON | denormals_are_zero);
    return previous;
}

static inline void float_mode_restore(struct float_mode mode)
{
    _mm_setcsr(mode.mxcsr);
}

#elif defined(__aarch64__)

struct float_mode {
    uint64_t control;
    uint64_t flags;
};

static inline struct float_mode float_mode_enter(void)
{
    const uint64_t flush_to_zero = UINT64_C(1) << 24;
    struct float_mode previous;
    __asm__ volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(previous.control), "=r"(previous.flags));
    __asm__ volatile("msr fpcr, %0" : : "r"(flush_to_zero) : "memory");
    return previous;
}

static inline void float_mode_restore(struct float_mode mode)
{
    __asm__ volatile("msr fpcr, %0; msr fpsr, %1"
                     :
                     : "r"(mode.control), "r"(mode.flags)
                     : "memory");
}

#else
#error "Stepwell can set flush-to-zero only on x86-64 and AArch64; add this processor's way here"
#endif
