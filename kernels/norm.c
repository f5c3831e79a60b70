/* Merges and reads norms, whose words norm_chunk.h lays out. */
#include "kernels/norm.h"

#include <assert.h>

#include "common/base/limits.h"
#include "kernels/norm_chunk.h"

enum {
    /* The last place of the greatest result there can be: 2^10 squares, each under 2^256. */
    GREATEST_EXPONENT = 266 - 52,
    GREATEST_DIGIT = (GREATEST_EXPONENT - NORM_LEAST_EXPONENT) / NORM_DIGIT_BITS,
};

static_assert(NORM_ROWS * NORM_LANES * NORM_COLUMNS == CHUNK_ELEMENTS, "the order covers a chunk");
static_assert(NORM_FIRST_DIGIT_WORD + GREATEST_DIGIT + NORM_ENTRY_DIGITS <= NORM_WORDS,
              "every entry fits");
static_assert(MAX_MODEL_ELEMENTS / CHUNK_ELEMENTS + MAX_TENSORS <= UINT32_MAX,
              "a model's carries fit");

bool norm_kind_of(double norm_type, enum norm_kind *kind)
{
    if (norm_type == 1)
        *kind = NORM_1;
    else if (norm_type == 2)
        *kind = NORM_2;
    else if (norm_type == (double)INFINITY)
        *kind = NORM_INFINITY;
    else
        return false;
    return true;
}

void norm_merge(struct norm *into, const struct norm *part, enum norm_kind kind)
{
    if (part->words[NORM_LARGEST_WORD] > into->words[NORM_LARGEST_WORD])
        into->words[NORM_LARGEST_WORD] = part->words[NORM_LARGEST_WORD];
    if (kind == NORM_INFINITY)
        return;
    for (int word = NORM_FIRST_DIGIT_WORD; word < NORM_WORDS; word++)
        into->words[word] += part->words[word];
}

static double sum_digits(const struct norm *norm)
{
    double sum = 0;
    for (int word = NORM_FIRST_DIGIT_WORD; word < NORM_WORDS; word++) {
        int exponent = NORM_LEAST_EXPONENT + (word - NORM_FIRST_DIGIT_WORD) * NORM_DIGIT_BITS;
        sum += ldexp((double)norm->words[word], exponent);
    }
    return sum;
}

double norm_value(const struct norm *norm, enum norm_kind kind)
{
    uint64_t bits = norm->words[NORM_LARGEST_WORD];
    if (bits > F64_INFINITY)
        return (double)NAN;
    if (kind == NORM_INFINITY || bits == F64_INFINITY) {
        double largest;
        memcpy(&largest, &bits, sizeof largest);
        return largest;
    }
    return kind == NORM_2 ? sqrt(sum_digits(norm)) : sum_digits(norm);
}
