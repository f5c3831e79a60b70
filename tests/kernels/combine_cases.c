/* The device suite's cases for combine: sums, copies, conversions, scales and non-finite flags. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/limits.h"
#include "tests/kernels/cases.h"

enum {
    MAX_OPERANDS = MAX_TRAINERS + 1,
    HALF_VALUES = 1 << 16,
};

static void combine(const struct test_array *sources, uint32_t source_count,
                    const struct test_array *sinks, uint32_t sink_count, bool *nonfinite)
{
    const struct test_array *any = source_count > 0 ? sources : sinks;
    struct operand from[MAX_OPERANDS];
    struct operand to[MAX_OPERANDS];
    for (uint32_t i = 0; i < source_count; i++)
        from[i] = sources[i].operand;
    for (uint32_t i = 0; i < sink_count; i++)
        to[i] = sinks[i].operand;
    struct task task = {any->count, from, source_count, sink_count, to, .nonfinite = nonfinite};
    any->device->ops->combine(any->device, &task, 1);
    finish(any->device);
}

/* `variant` rotates the operands through the types and places. */
static void check_sum(struct device *device, uint64_t count, uint32_t source_count,
                      uint32_t sink_count, uint32_t variant)
{
    uint64_t seed = variant;
    struct test_array *sources = calloc(source_count + sink_count, sizeof *sources);
    struct test_array *sinks = sources + source_count;
    float *sum = calloc(count + 1, sizeof *sum);
    for (uint32_t i = 0; i < source_count; i++) {
        float *values = random_values(&seed, count);
        sources[i] = array_of(device, (variant / 3 + i) % PLACE_COUNT,
                              trainable_dtypes[(variant + i) % 3], count, values);
        free(values);
        values = array_values(&sources[i]);
        for (uint64_t j = 0; j < count; j++)
            sum[j] = i == 0 ? values[j] : sum[j] + values[j];
        free(values);
    }
    for (uint32_t i = 0; i < sink_count; i++)
        sinks[i] = array_new(device, (variant + i) % PLACE_COUNT,
                             trainable_dtypes[(variant / 4 + i / 2) % 3], count, NULL);

    bool nonfinite = false;
    combine(sources, source_count, sinks, sink_count, &nonfinite);
    assert_false(nonfinite);
    for (uint32_t i = 0; i < sink_count; i++)
        assert_array_holds_rounded(&sinks[i], sum);
    for (uint32_t i = 0; i < source_count + sink_count; i++)
        array_free(&sources[i]);
    free(sources);
    free(sum);
}

void sums_in_order_at_any_length_type_and_place(void **state)
{
    for (size_t i = 0; i < COUNT_OF(odd_lengths); i++) {
        for (uint32_t variant = 0; variant < 12; variant++) {
            for (uint32_t source_count = 0; source_count <= 4; source_count++)
                check_sum(device_of(state), odd_lengths[i], source_count, 1 + variant % 5, variant);
        }
    }
}

void sums_long_tasks_into_sinks_at_any_alignment(void **state)
{
    check_sum(device_of(state), LONG_LENGTH, 1, 1, ON_HOST_SHIFTED);
    check_sum(device_of(state), LONG_LENGTH, 2, 3, ON_DEVICE);
    check_sum(device_of(state), LONG_LENGTH, 1, 2, 4 + ON_HOST_MISALIGNED);
    check_sum(device_of(state), LONG_LENGTH, 1, 2, 8 + ON_HOST_SHIFTED);
}

void sums_the_most_sources_into_the_most_sinks(void **state)
{
    check_sum(device_of(state), CHUNK_ELEMENTS + 5, MAX_TRAINERS + 1, MAX_TRAINERS, 0);
}

static void check_fold(struct device *device, uint64_t count, uint32_t variant)
{
    uint64_t seed = variant;
    struct test_array sources[3];
    for (uint32_t i = 0; i < COUNT_OF(sources); i++) {
        float *values = arbitrary_values(&seed, count);
        sources[i] = array_of(device, ON_HOST_MISALIGNED, trainable_dtypes[(variant + i) % 3],
                              count, values);
        free(values);
    }
    struct test_array whole = array_new(device, ON_DEVICE, DTYPE_F32, count, NULL);
    struct test_array folded = array_new(device, ON_DEVICE, DTYPE_F32, count, NULL);
    combine(sources, COUNT_OF(sources), &whole, 1, NULL);
    combine(sources, 1, &folded, 1, NULL);
    for (uint32_t i = 1; i < COUNT_OF(sources); i++)
        combine((struct test_array[]){folded, sources[i]}, 2, &folded, 1, NULL);

    float *expected = array_values(&whole);
    assert_array_holds_rounded(&whole, expected); /* so every NaN is the canonical one */
    assert_array_holds(&folded, expected);
    free(expected);
    for (uint32_t i = 0; i < COUNT_OF(sources); i++)
        array_free(&sources[i]);
    array_free(&whole);
    array_free(&folded);
}

void folding_gives_the_bits_of_one_sum(void **state)
{
    check_fold(device_of(state), LONG_LENGTH, 0);
    check_fold(device_of(state), 4099, 1);
    check_fold(device_of(state), 4099, 2);
}

void sums_flush_denormals(void **state)
{
    const float left[] = {FLT_MIN / 2, FLT_MIN / 2, 1.5F * FLT_MIN, FLT_MIN, FLT_MIN};
    const float right[] = {FLT_MIN / 2, FLT_MIN, -FLT_MIN, -1.5F * FLT_MIN, FLT_MIN};
    const float sum[] = {0, FLT_MIN, 0, -0.0F, 2 * FLT_MIN};
    struct test_array arrays[] = {
        array_of(device_of(state), ON_DEVICE, DTYPE_F32, COUNT_OF(sum), left),
        array_of(device_of(state), ON_HOST, DTYPE_BF16, COUNT_OF(sum), right),
    };
    combine(arrays, 2, arrays, 1, NULL);
    assert_array_holds(&arrays[0], sum);
    array_free(&arrays[0]);
    array_free(&arrays[1]);
}

static void check_copy(struct device *device, enum dtype dtype, uint64_t count)
{
    uint64_t seed = dtype;
    float *bytes = arbitrary_values(&seed, 2 * count);
    struct test_array source = array_new(device, ON_HOST_MISALIGNED, dtype, count, bytes);
    struct test_array sinks[] = {array_new(device, ON_HOST_SHIFTED, dtype, count, NULL),
                                 array_new(device, ON_DEVICE, dtype, count, NULL)};
    combine(&source, 1, sinks, COUNT_OF(sinks), NULL);
    for (size_t i = 0; i < COUNT_OF(sinks); i++) {
        assert_array_holds(&sinks[i], bytes);
        array_free(&sinks[i]);
    }
    array_free(&source);
    free(bytes);
}

void copies_every_type_bit_for_bit(void **state)
{
    for (enum dtype dtype = DTYPE_F32; dtype < DTYPE_COUNT; dtype++) {
        for (size_t i = 0; i < COUNT_OF(odd_lengths); i++)
            check_copy(device_of(state), dtype, odd_lengths[i]);
    }
    check_copy(device_of(state), DTYPE_F64, LONG_LENGTH);
}

void copies_a_long_gradient_to_one_sink(void **state)
{
    uint64_t seed = 1;
    float *values = arbitrary_values(&seed, LONG_LENGTH);
    struct device *device = device_of(state);
    struct test_array source =
        array_new(device, ON_HOST_MISALIGNED, DTYPE_F32, LONG_LENGTH, values);
    for (enum array_place place = 0; place < PLACE_COUNT; place++) {
        struct test_array sink = array_new(device, place, DTYPE_F32, LONG_LENGTH, NULL);
        combine(&source, 1, &sink, 1, NULL);
        assert_array_holds(&sink, values);
        array_free(&sink);
    }
    array_free(&source);
    free(values);
}

/* Converts the source to every trainable type and checks the results. Frees the source. */
static void check_conversions(struct test_array source)
{
    struct test_array sinks[COUNT_OF(trainable_dtypes)];
    for (size_t i = 0; i < COUNT_OF(sinks); i++)
        sinks[i] = array_new(source.device, ON_DEVICE, trainable_dtypes[i], source.count, NULL);
    combine(&source, 1, sinks, COUNT_OF(sinks), NULL);
    float *values = array_values(&source);
    void *bytes = array_bytes(&source);
    for (size_t i = 0; i < COUNT_OF(sinks); i++) {
        if (trainable_dtypes[i] == source.operand.dtype)
            assert_array_holds(&sinks[i], bytes);
        else
            assert_array_holds_rounded(&sinks[i], values);
        array_free(&sinks[i]);
    }
    free(values);
    free(bytes);
    array_free(&source);
}

void converts_every_16_bit_value(void **state)
{
    static uint16_t bits[HALF_VALUES];
    for (uint32_t i = 0; i < HALF_VALUES; i++)
        bits[i] = (uint16_t)i;
    check_conversions(array_new(device_of(state), ON_HOST, DTYPE_BF16, HALF_VALUES, bits));
    check_conversions(array_new(device_of(state), ON_HOST, DTYPE_F16, HALF_VALUES, bits));
}

void rounds_either_side_of_every_tie(void **state)
{
    static float values[HALF_VALUES][3];
    for (enum dtype dtype = DTYPE_BF16; dtype <= DTYPE_F16; dtype++) {
        for (uint32_t bits = 0; bits < HALF_VALUES; bits++) {
            float value = reference_widen(dtype, bits);
            float next = reference_widen(dtype, (bits + 1) % HALF_VALUES);
            float gap = isinf(next) ? value - reference_widen(dtype, bits - 1) : next - value;
            float tie = value + gap / 2;
            values[bits][0] = nextafterf(tie, -INFINITY);
            values[bits][1] = tie;
            values[bits][2] = nextafterf(tie, INFINITY);
        }
        check_conversions(array_new(device_of(state), ON_HOST, DTYPE_F32, 3 * HALF_VALUES, values));
    }
    uint64_t seed = 1;
    float *arbitrary = arbitrary_values(&seed, HALF_VALUES);
    check_conversions(array_of(device_of(state), ON_HOST, DTYPE_F32, HALF_VALUES, arbitrary));
    free(arbitrary);
}

/* Copies `value`, at `position` among zeros, and returns whether it was flagged as not finite.
 * There is no sink if `to` is DTYPE_NONE. */
static bool is_flagged(struct device *device, float value, enum dtype from, enum dtype to,
                       uint64_t count, uint64_t position, float weight)
{
    float *values = calloc(count, sizeof *values);
    values[position] = value;
    struct test_array source = array_of(device, ON_HOST_MISALIGNED, from, count, values);
    struct test_array sink = array_new(device, ON_DEVICE, to ? to : DTYPE_F32, count, NULL);
    bool nonfinite = false;
    struct task task = {count,
                        &source.operand,
                        1,
                        to ? 1 : 0,
                        &sink.operand,
                        .nonfinite = &nonfinite,
                        .headroom_bits = weight_headroom_bits(weight)};
    device->ops->combine(device, &task, 1);
    finish(device);
    array_free(&source);
    array_free(&sink);
    free(values);
    return nonfinite;
}

static float rounded_to(enum dtype dtype, float value)
{
    return dtype ? reference_widen(dtype, reference_narrow(dtype, value)) : value;
}

void flags_what_is_not_finite_in_the_first_sink(void **state)
{
    static const float edges[] = {
        1,           65280,
        65504,       0x1.ffdffep15F,
        65520,       65536,
        0x1.fep117F, 0x1.fefffep117F,
        0x1.ffp117F, 0x1.fffffep117F,
        0x1p118F,    FLT_MAX,
        INFINITY,    NAN,
    };
    uint64_t seed = 1;
    for (enum dtype from = DTYPE_F32; from <= DTYPE_F16; from++) {
        for (enum dtype to = DTYPE_NONE; to <= DTYPE_F16; to++) {
            for (size_t i = 0; i < 2 * COUNT_OF(edges); i++) {
                float value = i % 2 ? -edges[i / 2] : edges[i / 2];
                uint64_t position = random_bits(&seed) % 199;
                assert_int_equal(is_flagged(device_of(state), value, from, to, 199, position, 1),
                                 !(fabsf(rounded_to(to, rounded_to(from, value))) < 0x1p118F));
            }
        }
    }
    for (uint64_t position = 0; position < LONG_LENGTH; position += LONG_LENGTH / 10)
        assert_true(is_flagged(device_of(state), position % 2 ? NAN : -0x1p118F, DTYPE_F32,
                               DTYPE_F32, LONG_LENGTH, position, 1));
    assert_false(
        is_flagged(device_of(state), -0x1.fffffep117F, DTYPE_F32, DTYPE_F32, LONG_LENGTH, 9, 1));
}

void flags_only_the_last_source_and_never_clears(void **state)
{
    struct device *device = device_of(state);
    struct test_array bad = array_of(device, ON_HOST, DTYPE_F32, 1, &(float){INFINITY});
    struct test_array good = array_of(device, ON_HOST, DTYPE_F32, 1, &(float){1});
    struct test_array sink = array_new(device, ON_DEVICE, DTYPE_F32, 1, NULL);
    bool nonfinite = false;
    combine((struct test_array[]){bad, good}, 2, &sink, 1, &nonfinite);
    assert_false(nonfinite);
    combine((struct test_array[]){good, bad}, 2, &sink, 1, &nonfinite);
    assert_true(nonfinite);
    combine(&good, 1, &sink, 1, &nonfinite);
    assert_true(nonfinite);
    array_free(&bad);
    array_free(&good);
    array_free(&sink);
}

/* ---- Scales */

static float flushed(float value)
{
    return fabsf(value) < FLT_MIN ? copysignf(0, value) : value;
}

/* A double holds the product exactly. It is rounded to 24 bits well clear of the denormals, and
 * only then flushed. */
static float reference_product(float scale, float sum)
{
    double exact = (double)flushed(scale) * (double)flushed(sum);
    if (fabs(exact) < FLT_MIN && fabsf((float)(exact * 0x1p64)) < FLT_MIN * 0x1p64F)
        return signbit(exact) ? -0.0F : 0.0F;
    return (float)exact;
}

/* The sinks are one of each type, and then the first source. `variant` rotates the operands through
 * the types and places. */
static void check_scaled(struct device *device, uint64_t count, uint32_t source_count, float scale,
                         const float *weights, uint32_t variant)
{
    enum {
        TYPES = COUNT_OF(trainable_dtypes),
        MAX_SOURCES = 3,
    };
    uint64_t seed = variant;
    struct test_array arrays[TYPES + MAX_SOURCES];
    struct operand operands[TYPES + MAX_SOURCES];
    float *expected = calloc(count + 1, sizeof *expected);
    for (uint32_t i = 0; i < TYPES + source_count; i++) {
        float *values = variant % 2 ? arbitrary_values(&seed, count) : random_values(&seed, count);
        arrays[i] = array_of(device, (variant / 3 + i * (variant / 6)) % PLACE_COUNT,
                             trainable_dtypes[(variant + i) % TYPES], count, values);
        operands[i] = arrays[i].operand;
        free(values);
    }
    for (uint32_t i = 0; i < source_count; i++) {
        float *values = array_values(&arrays[TYPES + i]);
        for (uint64_t j = 0; j < count; j++) {
            float addend = weights ? reference_product(weights[i], values[j]) : values[j];
            expected[j] = i == 0 ? addend : flushed(flushed(expected[j]) + flushed(addend));
        }
        free(values);
    }
    for (uint64_t j = 0; j < count && scale != 0; j++)
        expected[j] = reference_product(scale, expected[j]);

    struct task task = {
        .count = count,
        .sources = &operands[TYPES],
        .source_count = source_count,
        .sinks = operands,
        .sink_count = TYPES + (source_count > 0),
        .source_weights = weights,
        .scale = scale,
    };
    device->ops->combine(device, &task, 1);
    finish(device);
    for (uint32_t i = 0; i < task.sink_count; i++)
        assert_array_holds_rounded(&arrays[i], expected);
    for (uint32_t i = 0; i < TYPES + source_count; i++)
        array_free(&arrays[i]);
    free(expected);
}

void scales_sums_at_any_length_type_and_place(void **state)
{
    /* A denormal is a scale, though it multiplies as a zero. */
    static const float scales[] = {1.0F / 3, 1, -0.2F, 0x1p-100F, 3e30F, FLT_MIN / 2, 0.125F};
    uint32_t draw = 0;
    for (size_t i = 0; i < COUNT_OF(odd_lengths); i++) {
        for (uint32_t variant = 0; variant < 12; variant++) {
            for (uint32_t source_count = 0; source_count <= 3; source_count++)
                check_scaled(device_of(state), odd_lengths[i], source_count,
                             scales[draw++ % COUNT_OF(scales)], NULL, variant);
        }
    }
    check_scaled(device_of(state), LONG_LENGTH, 1, 1.0F / 3, NULL, 0);
    check_scaled(device_of(state), LONG_LENGTH, 2, 1.0F / 7, NULL, 9);
}

void weighs_each_source_before_it_is_added(void **state)
{
    static const float weights[] = {1.0F / 3, 1, 0x1p-40F, 1237, 0, 0x1p40F, 0.7F, 3, 11};
    uint32_t draw = 0;
    for (size_t i = 0; i < COUNT_OF(odd_lengths); i++) {
        for (uint32_t variant = 0; variant < 12; variant++, draw++)
            check_scaled(device_of(state), odd_lengths[i], draw % 5 % 4, i % 2 ? 0 : 0.3F,
                         &weights[draw % (COUNT_OF(weights) - 2)], variant);
    }
}

void flags_leave_room_for_a_weight(void **state)
{
    static const struct {
        float weight;
        float limit;
    } rows[] = {{0, 0x1p118F}, {0x1p-40F, 0x1p118F}, {1, 0x1p118F},     {1.5F, 0x1p117F},
                {2, 0x1p117F}, {1025, 0x1p107F},     {0x1p40F, 0x1p78F}};
    struct device *device = device_of(state);
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        for (enum dtype from = DTYPE_F32; from <= DTYPE_BF16; from++) {
            for (enum dtype to = DTYPE_F32; to <= DTYPE_BF16; to++) {
                /* The second is under the limit only as a float32, and the third in either type. */
                static const float shares[] = {-1, 0x1.ffp-1F, 0x1.fep-1F};
                for (size_t share = 0; share < COUNT_OF(shares); share++) {
                    float value = shares[share] * rows[i].limit;
                    assert_int_equal(is_flagged(device, value, from, to, 199, 77, rows[i].weight),
                                     fabsf(rounded_to(to, rounded_to(from, value))) >=
                                         rows[i].limit);
                }
            }
        }
    }
    assert_true(is_flagged(device, 0x1p108F, DTYPE_F32, DTYPE_F32, LONG_LENGTH, 9000, 1024));
    assert_false(is_flagged(device, 65504, DTYPE_F32, DTYPE_F16, 199, 77, 0x1p40F));
}

void each_task_has_its_own_scale(void **state)
{
    /* Times the first scale, these round up to FLT_MIN, flush, and flush beforehand. */
    static const float values[] = {0x1.fffffcp-126F, 0x1.fffff8p-126F, -FLT_MIN / 2, 2};
    static const float scaled[] = {FLT_MIN, 0, -0.0F, 0x1.000002p0F};
    static const struct {
        float scale;
        enum dtype dtype;
        const float *expected;
    } rows[] = {
        {0x1.000002p-1F, DTYPE_F32, scaled},
        {0, DTYPE_F32, values},
        {-0.0F, DTYPE_F32, values},
        {0.5F, DTYPE_I32, values},
    };
    struct device *device = device_of(state);
    struct test_array sources[COUNT_OF(rows)];
    struct test_array sinks[COUNT_OF(rows)];
    struct task tasks[COUNT_OF(rows)];
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        sources[i] = array_new(device, ON_DEVICE, rows[i].dtype, COUNT_OF(values), values);
        sinks[i] = array_new(device, ON_DEVICE, rows[i].dtype, COUNT_OF(values), NULL);
        tasks[i] = (struct task){COUNT_OF(values),  &sources[i].operand,   1, 1,
                                 &sinks[i].operand, .scale = rows[i].scale};
    }
    device->ops->combine(device, tasks, COUNT_OF(tasks));
    finish(device);
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        assert_array_holds(&sinks[i], rows[i].expected);
        array_free(&sources[i]);
        array_free(&sinks[i]);
    }
}

void flags_look_at_the_source_before_it_is_scaled(void **state)
{
    static const struct {
        float value;
        float scale;
        bool nonfinite;
    } rows[] = {{65536, 0.25F, true}, {60000, 4, false}, {NAN, 1, true}};
    struct device *device = device_of(state);
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        struct test_array source = array_of(device, ON_HOST, DTYPE_F32, 1, &rows[i].value);
        struct test_array sink = array_new(device, ON_DEVICE, DTYPE_F16, 1, NULL);
        bool nonfinite = false;
        struct task task = {1,
                            &source.operand,
                            1,
                            1,
                            &sink.operand,
                            .nonfinite = &nonfinite,
                            .scale = rows[i].scale};
        device->ops->combine(device, &task, 1);
        finish(device);
        assert_int_equal(nonfinite, rows[i].nonfinite);
        array_free(&source);
        array_free(&sink);
    }
}
