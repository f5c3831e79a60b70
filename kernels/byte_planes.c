/* The loops are plain C, with a word type for each, so that the compiler vectorises them. */
#include "kernels/byte_planes.h"

#include <stdint.h>

typedef uint16_t word16 __attribute__((aligned(1), may_alias));
typedef uint32_t word32 __attribute__((aligned(1), may_alias));

static void subtract16(unsigned char *restrict planes, const word16 *restrict values,
                       const word16 *restrict base, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint16_t change = (uint16_t)(values[i] - base[i]);
        uint16_t zigzag = (uint16_t)(change << 1 ^ -(change >> 15));
        planes[i] = (unsigned char)zigzag;
        planes[count + i] = (unsigned char)(zigzag >> 8);
    }
}

static void subtract32(unsigned char *restrict planes, const word32 *restrict values,
                       const word32 *restrict base, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t change = values[i] - base[i];
        uint32_t zigzag = change << 1 ^ -(change >> 31);
        planes[i] = (unsigned char)zigzag;
        planes[count + i] = (unsigned char)(zigzag >> 8);
        planes[2 * count + i] = (unsigned char)(zigzag >> 16);
        planes[3 * count + i] = (unsigned char)(zigzag >> 24);
    }
}

static void add16(word16 *restrict values, const unsigned char *restrict planes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint16_t zigzag = (uint16_t)(planes[i] | planes[count + i] << 8);
        values[i] = (uint16_t)(values[i] + (zigzag >> 1 ^ -(zigzag & 1)));
    }
}

static void add32(word32 *restrict values, const unsigned char *restrict planes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint16_t low = (uint16_t)(planes[i] | planes[count + i] << 8);
        uint16_t high = (uint16_t)(planes[2 * count + i] | planes[3 * count + i] << 8);
        uint32_t zigzag = low | (uint32_t)high << 16;
        values[i] += zigzag >> 1 ^ -(zigzag & 1);
    }
}

void byte_planes_subtract(unsigned char *planes, const void *values, const void *base, size_t count,
                          size_t word_bytes)
{
    if (word_bytes == sizeof(uint32_t))
        subtract32(planes, values, base, count);
    else
        subtract16(planes, values, base, count);
}

void byte_planes_add(void *values, const unsigned char *planes, size_t count, size_t word_bytes)
{
    if (word_bytes == sizeof(uint32_t))
        add32(values, planes, count);
    else
        add16(values, planes, count);
}
