/* What tests of a device share: guarded arrays, seeded values and reference conversions between
 * types. A device's memory is reached only through combine, so the same tests suit any device. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail /* common/base/status.h has its own */

#include "kernels/device.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

static const enum dtype trainable_dtypes[] = {DTYPE_F32, DTYPE_BF16, DTYPE_F16};

/* These lie around the edges of vectors, blocks and chunks. */
static const uint64_t odd_lengths[] = {0, 1, 7, 33, 127, 128, 129, 1023, 1024, 1025, 4099};

/* This is long enough for a device to use its threads and its streaming stores. */
#define LONG_LENGTH 600011U

struct fixture {
    struct device *device;
    struct device *baseline; /* the portable CPU on one thread, whose bits every device must give */
};

/* Opens a device, or fails the test. `isa` caps the CPU's instruction set, unless it is NULL. */
struct device *open_device(const char *name, const char *isa, uint32_t threads);

/* Waits for all of the device's queued work. */
void finish(struct device *device);

/* Adds `addend` to `total`, and does not wait. */
void queue_addition(struct device *device, struct operand total, struct operand addend,
                    uint64_t count);

enum array_place {
    ON_DEVICE,
    ON_HOST,
    ON_HOST_MISALIGNED, /* by one byte */
    ON_HOST_SHIFTED,    /* by one element */
    PLACE_COUNT,
};

/* Elements between two guards, which array_free() checks. */
struct test_array {
    struct device *device;
    struct operand operand;
    uint64_t count;
    char *allocation;
    uint64_t allocated_bytes;
};

/* Returns an array that holds `contents` or, if that is NULL, a pattern that no test expects. */
struct test_array array_new(struct device *device, enum array_place place, enum dtype dtype,
                            uint64_t count, const void *contents);
/* Returns an array that holds `values`, rounded to `dtype`. */
struct test_array array_of(struct device *device, enum array_place place, enum dtype dtype,
                           uint64_t count, const float *values);
void array_free(struct test_array *array);
struct operand array_from(const struct test_array *array, uint64_t first);

/* These return a copy of the elements, as they are or as floats. The caller frees it. */
void *array_bytes(const struct test_array *array);
float *array_values(const struct test_array *array);

void assert_array_holds(const struct test_array *array, const void *bytes);
void assert_array_holds_rounded(const struct test_array *array, const float *values);

/* These convert by the types' definitions, and share no code with kernels/convert.h. */
float reference_widen(enum dtype dtype, uint32_t bits);
uint32_t reference_narrow(enum dtype dtype, float value);

uint32_t random_bits(uint64_t *seed);
/* The caller frees what these return. Random values are in (-1, 1). Arbitrary values have any bits,
 * and many are special: zeros, denormals, infinities and NaNs. */
float *random_values(uint64_t *seed, uint64_t count);
float *arbitrary_values(uint64_t *seed, uint64_t count);

/* Returns a rule, and fills `options` with its defaults, changed by `settings` such as "lr=0.1
 * nesterov=1". */
const struct rule *configure_rule(const char *name, const char *settings, double *options);
