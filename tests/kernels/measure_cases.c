/* The device suite's cases for norms. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/limits.h"
#include "tests/kernels/cases.h"

static const enum norm_kind kinds[] = {NORM_1, NORM_2, NORM_INFINITY};

static double norm_of(void **state, const float *values, uint64_t count, enum norm_kind kind)
{
    struct device *device = ((struct fixture *)*state)->device;
    struct test_array source = array_of(device, ON_HOST_MISALIGNED, DTYPE_F32, count, values);
    struct task task = {count, .sources = &source.operand, .source_count = 1};
    struct norm norm = {0};
    device->ops->measure(device, &task, 1, kind, &norm);
    finish(device);
    array_free(&source);
    return norm_value(&norm, kind);
}

static double reference_norm(const float *values, uint64_t count, enum norm_kind kind)
{
    double total = 0;
    for (uint64_t i = 0; i < count; i++) {
        double magnitude = isnormal(values[i]) ? fabs((double)values[i]) : 0;
        if (kind == NORM_INFINITY)
            total = fmax(total, magnitude);
        else
            total += kind == NORM_2 ? magnitude * magnitude : magnitude;
    }
    return kind == NORM_2 ? sqrt(total) : total;
}

void norms_are_accurate_at_any_scale(void **state)
{
    static const float scales[] = {2 * FLT_MIN, 1e-25F, 1, 1e25F, FLT_MAX};
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT_OF(odd_lengths) * COUNT_OF(scales); i++) {
        uint64_t count = odd_lengths[i / COUNT_OF(scales)];
        float *values = random_values(&seed, count);
        for (uint64_t j = 0; j < count; j++)
            values[j] *= scales[i % COUNT_OF(scales)];
        for (size_t k = 0; k < COUNT_OF(kinds); k++) {
            double expected = reference_norm(values, count, kinds[k]);
            assert_true(fabs(norm_of(state, values, count, kinds[k]) - expected) <=
                        1e-12 * expected);
        }
        free(values);
    }
}

/* Returns a chunk's 1-norm as a warp would add it up, following the comment in norm_chunk.h. */
static double sum_as_a_warp(const float *chunk)
{
    double lanes[32];
    for (size_t lane = 0; lane < 32; lane++) {
        double c[8] = {0};
        for (size_t i = 0; i < 32; i++)
            c[i % 8] += fabs((double)chunk[256 * (i / 8) + 8 * lane + i % 8]);
        lanes[lane] = ((c[0] + c[4]) + (c[2] + c[6])) + ((c[1] + c[5]) + (c[3] + c[7]));
    }
    for (size_t distance = 16; distance > 0; distance /= 2) {
        for (size_t lane = 0; lane < distance; lane++)
            lanes[lane] += lanes[lane + distance];
    }
    return lanes[0];
}

/* Returns values that range over so many powers of two that doubles round, and the order shows. */
static float *wide_ranging_values(uint64_t *seed, uint64_t count)
{
    float *values = random_values(seed, count);
    for (uint64_t i = 0; i < count; i++)
        values[i] = ldexpf(values[i], -(int)(random_bits(seed) % 60));
    return values;
}

void norms_follow_the_documented_order(void **state)
{
    for (uint64_t trial = 0, seed = 1; trial < 200; trial++) {
        float *chunk = wide_ranging_values(&seed, CHUNK_ELEMENTS);
        assert_true(norm_of(state, chunk, CHUNK_ELEMENTS, NORM_1) == sum_as_a_warp(chunk));
        free(chunk);
    }
}

/* Takes a norm in tasks of `cut` elements, last first. The tasks are divided between two norms, as
 * between shards, which are then merged. */
static struct norm norm_of_two_shards(struct device *device, float *const values[2], uint64_t cut,
                                      enum norm_kind kind)
{
    struct test_array first = array_of(device, ON_DEVICE, DTYPE_F32, LONG_LENGTH, values[0]);
    struct test_array second = array_of(device, ON_HOST, DTYPE_BF16, LONG_LENGTH, values[1]);
    size_t count = (LONG_LENGTH + cut - 1) / cut;
    struct task *tasks = calloc(count, sizeof *tasks);
    struct operand(*sources)[2] = calloc(count, sizeof *sources);
    for (size_t i = 0; i < count; i++) {
        uint64_t at = (count - 1 - i) * cut;
        sources[i][0] = array_from(&first, at);
        sources[i][1] = array_from(&second, at);
        tasks[i] = (struct task){i == 0 ? LONG_LENGTH - at : cut, sources[i], .source_count = 2};
    }
    struct norm norms[2] = {0};
    device->ops->measure(device, tasks, count / 3, kind, &norms[0]);
    device->ops->measure(device, tasks + count / 3, count - count / 3, kind, &norms[1]);
    finish(device);
    norm_merge(&norms[0], &norms[1], kind);
    free(tasks);
    free(sources);
    array_free(&first);
    array_free(&second);
    return norms[0];
}

void norms_do_not_depend_on_cuts_or_order(void **state)
{
    const struct fixture *fixture = *state;
    uint64_t seed = 1;
    float *values[2];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = wide_ranging_values(&seed, LONG_LENGTH);
    const uint64_t cuts[] = {CHUNK_ELEMENTS, LONG_LENGTH, BUCKET_ELEMENTS};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        struct norm expected =
            norm_of_two_shards(fixture->baseline, values, 7 * CHUNK_ELEMENTS, kinds[i]);
        struct norm norm = norm_of_two_shards(fixture->device, values, cuts[i], kinds[i]);
        assert_true(norm_value(&norm, kinds[i]) > 0);
        assert_memory_equal(&norm, &expected, sizeof norm);
    }
    free(values[0]);
    free(values[1]);
}

void norms_keep_what_a_double_would_lose(void **state)
{
    static float chunks[9][CHUNK_ELEMENTS] = {{0x1p55F}};
    for (size_t i = 1; i < COUNT_OF(chunks); i++)
        chunks[i][i] = 1;
    assert_true(norm_of(state, (float *)chunks, 9 * CHUNK_ELEMENTS, NORM_1) == 0x1p55 + 8);
}

void norms_report_nan_before_infinity(void **state)
{
    enum {
        COUNT = 3 * CHUNK_ELEMENTS
    };
    uint64_t seed = 1;
    for (size_t trial = 0; trial < 60; trial++) {
        enum norm_kind kind = kinds[trial % COUNT_OF(kinds)];
        float *values = random_values(&seed, COUNT);
        values[random_bits(&seed) % COUNT] = -INFINITY;
        assert_true(norm_of(state, values, COUNT, kind) == (double)INFINITY);
        values[random_bits(&seed) % COUNT] = trial % 2 ? NAN : -NAN;
        assert_true(isnan(norm_of(state, values, COUNT, kind)));
        free(values);
    }
}
