#include "storage/finite.h"

#include <string.h>

/* The bits of each type's positive infinity. */
#define F16_INFINITY 0x7c00
#define BF16_INFINITY 0x7f80
#define F32_INFINITY 0x7f800000
#define F64_INFINITY INT64_C(0x7ff0000000000000)

enum {
    BLOCK_ELEMENTS = 64, /* a fixed count, which compilers turn into vector instructions */
};

/* Defines any_above_BITS(), which returns whether any element's bits, without the sign, are above
 * `limit` as an integer. Read that way, an infinity is above every finite value, and every NaN is
 * above an infinity. */
#define DEFINE_ANY_ABOVE(bits)                                                                 \
    static bool any_above_##bits(const unsigned char *data, size_t count, int##bits##_t limit) \
    {                                                                                          \
        int##bits##_t above = 0;                                                               \
        for (size_t done = 0; done < count; done += BLOCK_ELEMENTS) {                          \
            int##bits##_t block[BLOCK_ELEMENTS];                                               \
            if (count - done >= BLOCK_ELEMENTS) {                                              \
                memcpy(block, data + done * sizeof *block, sizeof block);                      \
            } else {                                                                           \
                memset(block, 0, sizeof block);                                                \
                memcpy(block, data + done * sizeof *block, (count - done) * sizeof *block);    \
            }                                                                                  \
            for (size_t i = 0; i < BLOCK_ELEMENTS; i++)                                        \
                above |= (int##bits##_t)((block[i] & INT##bits##_MAX) > limit);                \
        }                                                                                      \
        return above != 0;                                                                     \
    }

DEFINE_ANY_ABOVE(16)
DEFINE_ANY_ABOVE(32)
DEFINE_ANY_ABOVE(64)

bool holds_nonfinite(const Wire__Record *record, const struct span_iter *iter, const void *elements,
                     size_t bytes)
{
    uint32_t tensor = iter->next.tensor;
    bool trained = !record->tensors[tensor]->buffer && record->steps[tensor] > 0;
    switch (span_iter_dtype(iter, DTYPE_F32)) {
    case DTYPE_F32:
        /* Parameters are always stored as float32, so only this type can have been trained. */
        return any_above_32(elements, bytes / 4, trained ? F32_INFINITY - 1 : F32_INFINITY);
    case DTYPE_BF16:
        return any_above_16(elements, bytes / 2, BF16_INFINITY);
    case DTYPE_F16:
        return any_above_16(elements, bytes / 2, F16_INFINITY);
    case DTYPE_F64:
        return any_above_64(elements, bytes / 8, F64_INFINITY);
    default:
        return false;
    }
}
