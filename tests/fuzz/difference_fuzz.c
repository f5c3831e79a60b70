/* Fuzzes the decoder of differences, and the round trip of any bytes through the codec.
 *
 * An input is two bytes for the size of the values, a byte for where the payload is split, and then
 * the payload. */
#include <stdlib.h>
#include <string.h>

#include "common/base/checksum.h"
#include "common/model/difference.h"
#include "tests/fuzz/fuzz.h"

static struct difference_codec codec;

/* Returns the same base on every run, in an allocation that ends where it does. */
static unsigned char *make_base(size_t bytes)
{
    unsigned char *base = malloc(bytes);
    ensure(base);
    for (size_t i = 0; i < bytes; i++)
        base[i] = (unsigned char)(i * 7);
    return base;
}

static bool apply(struct input payload, size_t split, unsigned char *values, size_t bytes)
{
    split = split < payload.size ? split : payload.size;
    struct iovec parts[] = {{(void *)payload.data, split},
                            {(void *)(payload.data + split), payload.size - split}};
    struct payload_reader reader = {.payload = &(struct payload){parts, 2, payload.size, NULL}};
    uint64_t left = payload.size;
    bool is_taken = difference_apply(&codec, &reader, &left, values, bytes);
    ensure(left <= payload.size);
    return is_taken;
}

/* Returns the difference from the base to `values`, which the caller frees. */
static struct input encode(struct input values, size_t word_bytes)
{
    unsigned char *base = make_base(values.size);
    unsigned char *encoded = malloc(difference_bound(values.size));
    ensure(encoded);
    size_t bytes = difference_encode(&codec, encoded, base, values.data, values.size, word_bytes);
    ensure(bytes > 0);
    free(base);
    return (struct input){encoded, bytes};
}

void target_run(struct input input)
{
    size_t bytes = 1 + input_number(&input, 2);
    size_t split = input_byte(&input);
    unsigned char *values = make_base(bytes);
    if (apply(input, split, values, bytes)) {
        struct input header = input;
        ensure(XXH3_64bits(values, bytes) == input_number(&header, 8));
    }
    free(values);

    if (input.size > 0) {
        struct input encoded = encode(input, split % 2 ? 2 : 4);
        values = make_base(input.size);
        ensure(apply(encoded, split, values, input.size));
        ensure(memcmp(values, input.data, input.size) == 0);
        free(values);
        free((void *)encoded.data);
    }
    /* The next run's scratch is then no larger than it needs, so that an overrun shows. */
    difference_codec_free(&codec);
}

void target_prepare(void)
{
    static const size_t sizes[] = {1, 6, 257, 4096};
    for (size_t i = 0; i < 2 * COUNT(sizes); i++) {
        size_t bytes = sizes[i / 2];
        unsigned char *values = make_base(bytes);
        for (size_t k = 0; k < bytes; k += 4)
            values[k] = (unsigned char)(values[k] + k * k % 13 - 6);
        struct input encoded = encode((struct input){values, bytes}, i % 2 ? 2 : 4);
        uint8_t head[] = {(uint8_t)(bytes - 1), (uint8_t)((bytes - 1) >> 8), (uint8_t)(5 * i)};
        seed_add(head, sizeof head, encoded.data, encoded.size);
        free((void *)encoded.data);
        free(values);
    }
}
