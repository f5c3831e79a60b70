/* Arithmetic on sizes and counts. The caller sees to it that `count + unit` does not overflow. */
#pragma once

#include <stdint.h>

static inline uint64_t least(uint64_t left, uint64_t right)
{
    return left < right ? left : right;
}

static inline uint64_t divide_up(uint64_t count, uint64_t unit)
{
    return (count + unit - 1) / unit;
}

static inline uint64_t round_up(uint64_t count, uint64_t unit)
{
    return divide_up(count, unit) * unit;
}
