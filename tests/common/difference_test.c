/* Tests of the difference codec, against a plain reading of its format. */
#include "common/model/difference.h"

#include <stdlib.h>

#include <xxhash.h>
#include <zstd.h>

#include "tests/check.h"

enum {
    MAX_BYTES = 5000,
    HEADER_BYTES = 16,
};

struct encoded_pair {
    size_t bytes;
    size_t word_bytes;
    /* Each array starts at an odd address. */
    unsigned char *base;
    unsigned char *values;
    unsigned char *encoded;
    size_t encoded_bytes;
    unsigned char memory[4 * MAX_BYTES];
};

static struct difference_codec codec;

/* Draws a base, and values that are close to it or else have nothing to do with it. */
static void draw_pair(struct encoded_pair *pair, uint64_t seed)
{
    pair->bytes = 1 + next_random(&seed) % (seed % 3 ? MAX_BYTES - 1 : 9);
    pair->word_bytes = next_random(&seed) % 2 ? 2 : 4;
    pair->base = pair->memory + 1;
    pair->values = pair->base + MAX_BYTES;
    pair->encoded = pair->values + MAX_BYTES;
    bool is_close = next_random(&seed) % 2;
    for (size_t i = 0; i < pair->bytes; i++) {
        pair->base[i] = pair->values[i] = (unsigned char)next_random(&seed);
        if (!is_close)
            pair->values[i] = (unsigned char)next_random(&seed);
        else if (i % pair->word_bytes == 0)
            pair->values[i] = (unsigned char)(pair->values[i] + next_random(&seed) % 5 - 2);
    }
    pair->encoded_bytes = difference_encode(&codec, pair->encoded, pair->base, pair->values,
                                            pair->bytes, pair->word_bytes);
    assert_in_range(pair->encoded_bytes, 1, difference_bound(pair->bytes));
}

/* Returns whether the first `bytes` of the difference are taken. They must then give the values. */
static bool is_taken(const struct encoded_pair *pair, size_t bytes)
{
    unsigned char result[MAX_BYTES];
    memcpy(result, pair->base, pair->bytes);
    struct iovec parts[] = {{pair->encoded, bytes / 3},
                            {pair->encoded + bytes / 3, bytes - bytes / 3}};
    struct payload payload = {parts, 2, bytes, NULL};
    struct payload_reader reader = {.payload = &payload};
    uint64_t left = bytes;
    if (!difference_apply(&codec, &reader, &left, result, pair->bytes))
        return false;
    assert_memory_equal(result, pair->values, pair->bytes);
    return left == 0;
}

static uint64_t word_at(const unsigned char *first, size_t word_bytes, size_t stride)
{
    uint64_t word = 0;
    for (size_t i = 0; i < word_bytes; i++)
        word |= (uint64_t)first[i * stride] << 8 * i;
    return word;
}

static void any_bytes_make_the_round_trip_in_the_stated_format(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct encoded_pair pair;
        draw_pair(&pair, seed);
        assert_true(is_taken(&pair, pair.encoded_bytes));

        assert_int_equal(word_at(pair.encoded, 8, 1), XXH3_64bits(pair.values, pair.bytes));
        assert_int_equal(word_at(pair.encoded + 8, 4, 1), pair.word_bytes);
        assert_int_equal(word_at(pair.encoded + 12, 4, 1), pair.encoded_bytes - HEADER_BYTES);
        unsigned char planes[MAX_BYTES];
        assert_int_equal(ZSTD_decompress(planes, sizeof planes, pair.encoded + HEADER_BYTES,
                                         pair.encoded_bytes - HEADER_BYTES),
                         pair.bytes);
        size_t width = pair.word_bytes;
        size_t count = pair.bytes / width;
        for (size_t i = 0; i < count; i++) {
            uint64_t zigzag = word_at(planes + i, width, count);
            uint64_t word = word_at(pair.base + i * width, width, 1);
            word = zigzag % 2 ? word - (zigzag + 1) / 2 : word + zigzag / 2;
            assert_int_equal(word % (UINT64_C(1) << 8 * width),
                             word_at(pair.values + i * width, width, 1));
        }
    }
}

static void a_difference_may_take_the_place_of_its_base(void **state)
{
    (void)state;
    struct encoded_pair pair;
    draw_pair(&pair, 1);
    unsigned char slot[2 * MAX_BYTES];
    memcpy(slot, pair.base, pair.bytes);
    assert_int_equal(
        difference_encode(&codec, slot, slot, pair.values, pair.bytes, pair.word_bytes),
        pair.encoded_bytes);
    assert_memory_equal(slot, pair.encoded, pair.encoded_bytes);
}

static void damage_or_another_base_never_gives_wrong_values(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 12; seed++) {
        struct encoded_pair pair;
        draw_pair(&pair, seed);
        for (size_t i = 0; i < pair.encoded_bytes; i++) {
            assert_false(is_taken(&pair, i));
            /* zstd ignores a few of a frame's bits, so the right values may still come out. */
            pair.encoded[i] ^= (unsigned char)(1U << i % 8);
            is_taken(&pair, pair.encoded_bytes);
            pair.encoded[i] ^= (unsigned char)(1U << i % 8);
        }
        pair.base[0]++;
        assert_int_equal(is_taken(&pair, pair.encoded_bytes), pair.bytes < pair.word_bytes);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_bytes_make_the_round_trip_in_the_stated_format),
        cmocka_unit_test(a_difference_may_take_the_place_of_its_base),
        cmocka_unit_test(damage_or_another_base_never_gives_wrong_values),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    difference_codec_free(&codec);
    return failures;
}
