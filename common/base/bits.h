/* Bit sets in the layout that the wire uses: the number i is bit i % 8 of byte i / 8. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline size_t bits_bytes(size_t count)
{
    return (count + 7) / 8;
}

static inline bool bits_has(const uint8_t *bits, size_t index)
{
    return bits[index / 8] >> index % 8 & 1;
}

static inline void bits_add(uint8_t *bits, size_t index)
{
    bits[index / 8] |= (uint8_t)(1U << index % 8);
}

static inline void bits_remove(uint8_t *bits, size_t index)
{
    bits[index / 8] &= (uint8_t) ~(1U << index % 8);
}

static inline void bits_add_all(uint8_t *bits, const uint8_t *more, size_t count)
{
    for (size_t i = 0; i < bits_bytes(count); i++)
        bits[i] |= more[i];
}
