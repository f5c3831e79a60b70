/* Guarded arrays, seeded values, and the 16-bit types worked out from their definition. */
#include "tests/kernels/fixture.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    GUARD_BYTES = 256,
    GUARD_PATTERN = 0xa5,
};

struct device *open_device(const char *name, const char *isa, uint32_t threads)
{
    assert_int_equal(isa ? setenv("STEPWELL_CPU_ISA", isa, 1) : unsetenv("STEPWELL_CPU_ISA"), 0);
    struct status status = {0};
    struct device *device = device_open(name, threads, &status);
    assert_string_equal(status.message, "");
    return device;
}

void finish(struct device *device)
{
    struct status status;
    uint64_t mark = device->ops->mark(device);
    assert_int_equal(device->ops->progress(device, mark, true, &status), DEVICE_REACHED);
}

void queue_addition(struct device *device, struct operand total, struct operand addend,
                    uint64_t count)
{
    struct operand sources[] = {total, addend};
    struct task task = {count, sources, .source_count = 2, .sinks = &total, .sink_count = 1};
    device->ops->combine(device, &task, 1);
}

static void *allocate(size_t bytes)
{
    void *memory = aligned_alloc(64, (bytes / 64 + 1) * 64);
    assert_non_null(memory);
    return memory;
}

static void copy(struct device *device, struct operand to, struct operand from, uint64_t count)
{
    struct task task = {count, .sources = &from, .source_count = 1, .sinks = &to, .sink_count = 1};
    device->ops->combine(device, &task, 1);
    finish(device);
}

static struct operand whole_allocation(const struct test_array *array)
{
    return (struct operand){array->allocation, DTYPE_U8, array->operand.on_device};
}

struct test_array array_new(struct device *device, enum array_place place, enum dtype dtype,
                            uint64_t count, const void *contents)
{
    size_t shifts[PLACE_COUNT] = {[ON_HOST_MISALIGNED] = 1, [ON_HOST_SHIFTED] = dtype_bytes(dtype)};
    size_t start = GUARD_BYTES + shifts[place];
    size_t bytes = start + count * dtype_bytes(dtype) + GUARD_BYTES;
    char *initial = memset(allocate(bytes), GUARD_PATTERN, bytes);
    if (contents)
        memcpy(initial + start, contents, count * dtype_bytes(dtype));
    struct test_array array = {device, {NULL, dtype, place == ON_DEVICE}, count, initial, bytes};
    if (place == ON_DEVICE) {
        struct status status;
        array.allocation = device->ops->allocate(device, bytes, &status);
        assert_non_null(array.allocation);
        copy(device, whole_allocation(&array), (struct operand){initial, DTYPE_U8, false}, bytes);
        free(initial);
    }
    array.operand.data = array.allocation + start;
    return array;
}

static void *round_all(enum dtype dtype, uint64_t count, const float *values)
{
    void *rounded = allocate(count * dtype_bytes(dtype));
    for (uint64_t i = 0; i < count; i++) {
        if (dtype == DTYPE_F32)
            ((uint32_t *)rounded)[i] = reference_narrow(dtype, values[i]);
        else
            ((uint16_t *)rounded)[i] = (uint16_t)reference_narrow(dtype, values[i]);
    }
    return rounded;
}

struct test_array array_of(struct device *device, enum array_place place, enum dtype dtype,
                           uint64_t count, const float *values)
{
    if (dtype == DTYPE_F32)
        return array_new(device, place, dtype, count, values);
    void *rounded = round_all(dtype, count, values);
    struct test_array array = array_new(device, place, dtype, count, rounded);
    free(rounded);
    return array;
}

static void assert_guard_is_whole(const struct test_array *array, char *guard)
{
    unsigned char seen[GUARD_BYTES];
    unsigned char expected[GUARD_BYTES];
    copy(array->device, (struct operand){seen, DTYPE_U8, false},
         (struct operand){guard, DTYPE_U8, array->operand.on_device}, GUARD_BYTES);
    assert_memory_equal(seen, memset(expected, GUARD_PATTERN, GUARD_BYTES), GUARD_BYTES);
}

void array_free(struct test_array *array)
{
    assert_guard_is_whole(array, (char *)array->operand.data - GUARD_BYTES);
    assert_guard_is_whole(array, array_from(array, array->count).data);
    if (array->operand.on_device)
        array->device->ops->release(array->device, array->allocation, array->allocated_bytes);
    else
        free(array->allocation);
}

struct operand array_from(const struct test_array *array, uint64_t first)
{
    struct operand operand = array->operand;
    operand.data = (char *)operand.data + first * dtype_bytes(operand.dtype);
    return operand;
}

void *array_bytes(const struct test_array *array)
{
    enum dtype dtype = array->operand.dtype;
    struct operand bytes = {allocate(array->count * dtype_bytes(dtype)), dtype, false};
    copy(array->device, bytes, array->operand, array->count);
    return bytes.data;
}

float *array_values(const struct test_array *array)
{
    if (array->operand.dtype == DTYPE_F32)
        return array_bytes(array);
    uint16_t *bits = array_bytes(array);
    float *values = allocate(array->count * sizeof *values);
    for (uint64_t i = 0; i < array->count; i++)
        values[i] = reference_widen(array->operand.dtype, bits[i]);
    free(bits);
    return values;
}

void assert_array_holds(const struct test_array *array, const void *bytes)
{
    size_t size = dtype_bytes(array->operand.dtype);
    char *seen = array_bytes(array);
    /* cmocka would print every byte that differs, so it gets only the first such element. */
    if (memcmp(seen, bytes, array->count * size) != 0) {
        size_t at = 0;
        while (memcmp(seen + at, (const char *)bytes + at, size) == 0)
            at += size;
        print_error("element %zu of %s differs\n", at / size, dtype_name(array->operand.dtype));
        assert_memory_equal(seen + at, (const char *)bytes + at, size);
    }
    free(seen);
}

void assert_array_holds_rounded(const struct test_array *array, const float *values)
{
    void *rounded = round_all(array->operand.dtype, array->count, values);
    assert_array_holds(array, rounded);
    free(rounded);
}

struct float_format {
    int fraction_bits;
    int bias;
    uint32_t infinity;
    uint32_t sign;
};

static struct float_format format_of(enum dtype dtype)
{
    switch (dtype) {
    case DTYPE_F16:
        return (struct float_format){10, 15, 0x7c00, 0x8000};
    case DTYPE_BF16:
        return (struct float_format){7, 127, 0x7f80, 0x8000};
    default:
        return (struct float_format){23, 127, 0x7f800000, 0x80000000};
    }
}

float reference_widen(enum dtype dtype, uint32_t bits)
{
    struct float_format format = format_of(dtype);
    uint32_t magnitude = bits & ~format.sign;
    if (magnitude > format.infinity)
        return NAN;
    uint32_t one = 1U << format.fraction_bits;
    int exponent = magnitude < one ? 1 : (int)(magnitude / one);
    uint32_t significand = magnitude < one ? magnitude : one + magnitude % one;
    float value = magnitude == format.infinity
                      ? INFINITY
                      : ldexpf((float)significand, exponent - format.bias - format.fraction_bits);
    return bits & format.sign ? -value : value;
}

uint32_t reference_narrow(enum dtype dtype, float value)
{
    struct float_format format = format_of(dtype);
    uint32_t sign = signbit(value) ? format.sign : 0;
    if (isnan(value))
        return format.infinity | 1U << (format.fraction_bits - 1);
    if (isinf(value))
        return sign | format.infinity;
    int least = 1 - format.bias;
    int exponent = value == 0 || ilogbf(value) < least ? least : ilogbf(value);
    double last_places = rint(ldexp(fabs((double)value), format.fraction_bits - exponent));
    uint32_t magnitude =
        ((uint32_t)(exponent - least) << format.fraction_bits) + (uint32_t)last_places;
    return sign | (magnitude < format.infinity ? magnitude : format.infinity);
}

uint32_t random_bits(uint64_t *seed)
{
    *seed = *seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)(*seed >> 32);
}

float *random_values(uint64_t *seed, uint64_t count)
{
    float *values = allocate(count * sizeof *values);
    for (uint64_t i = 0; i < count; i++)
        values[i] = (float)(((double)random_bits(seed) - 0x1p31) * 0x1.fffp-32);
    return values;
}

float *arbitrary_values(uint64_t *seed, uint64_t count)
{
    static const uint32_t special[] = {0,          1,          0x007fffff, 0x00800000, 0x00800001,
                                       0x00ffffff, 0x7f7fffff, 0x7f800000, 0x7f800001, 0x7fc12345};
    float *values = allocate(count * sizeof *values);
    for (uint64_t i = 0; i < count; i++) {
        uint32_t bits = random_bits(seed);
        uint32_t draw = random_bits(seed) % 64;
        if (draw < COUNT_OF(special))
            bits = (bits & 0x80000000) | special[draw];
        else if (draw < 24)
            bits &= 0x83ffffff; /* near the denormals */
        memcpy(&values[i], &bits, sizeof bits);
    }
    return values;
}

const struct rule *configure_rule(const char *name, const char *settings, double *options)
{
    struct status status;
    const struct rule *rule = rule_find(name, &status);
    assert_non_null(rule);
    for (uint32_t i = 0; i < rule->option_count; i++)
        options[i] = rule->options[i].initial;
    char option[32];
    for (int used; sscanf(settings, " %31[^=]=%n", option, &used) == 1;) {
        uint32_t index;
        char *end;
        assert_true(rule_find_option(rule, option, &index, &status));
        options[index] = strtod(settings + used, &end);
        settings = end;
    }
    return rule;
}
