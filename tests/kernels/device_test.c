/* The suite that every device must pass: `device_test [DEVICE]`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/cases.h"

struct subject {
    const char *device;
    const char *isa;
    uint32_t threads;
};

static const struct subject cpu_subjects[] = {
    {"cpu", "portable", 2},
    {"cpu", "avx2", 1},
    {"cpu", "avx2", 5},
    {"cpu", "avx512", 3},
};

static void allocations_are_zero_and_aligned(void **state)
{
    static const uint64_t sizes[] = {1, 100, 4096, (2 << 20) - 1, 2 << 20, (4 << 20) + 1};
    struct device *device = ((struct fixture *)*state)->device;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct status status;
        void *memory = device->ops->allocate(device, sizes[i], &status);
        assert_non_null(memory);
        assert_int_equal((uintptr_t)memory % 64, 0);
        void *zeros = calloc(sizes[i], 1);
        struct array array = {device, {memory, DTYPE_U8, true}, .count = sizes[i]};
        assert_array_holds(&array, zeros);
        free(zeros);
        device->ops->release(device, memory, sizes[i]);
    }
}

static void refuses_memory_that_is_not_there(void **state)
{
    struct device *device = ((struct fixture *)*state)->device;
    struct status status;
    assert_null(device->ops->allocate(device, UINT64_C(1) << 50, &status));
    assert_int_equal(status.code, CODE_EXHAUSTED);
    assert_non_null(strstr(status.message, "1.0 PiB"));
    assert_non_null(strstr(status.message, "is free"));
    assert_null(device->ops->allocate(device, UINT64_MAX, &status));
}

static void calls_with_no_tasks_do_nothing(void **state)
{
    struct device *device = ((struct fixture *)*state)->device;
    struct norm norm = {0};
    struct status status;
    device->ops->combine(device, NULL, 0);
    device->ops->update(device, NULL, 0, 1);
    device->ops->measure(device, NULL, 0, NORM_2, &norm);
    assert_int_equal(device->ops->progress(device, 0, false, &status), DEVICE_REACHED);
    finish(device);
    assert_memory_equal(&norm, &(struct norm){0}, sizeof norm);
}

static int run_cases(struct fixture *fixture)
{
#define CASE(name) cmocka_unit_test_prestate(name, fixture)
    const struct CMUnitTest cases[] = {
        CASE(allocations_are_zero_and_aligned),
        CASE(refuses_memory_that_is_not_there),
        CASE(calls_with_no_tasks_do_nothing),
        CASE(sums_in_order_at_any_length_type_and_place),
        CASE(sums_long_tasks_into_sinks_at_any_alignment),
        CASE(sums_the_most_sources_into_the_most_sinks),
        CASE(folding_gives_the_bits_of_one_sum),
        CASE(sums_flush_denormals),
        CASE(copies_every_type_bit_for_bit),
        CASE(converts_every_16_bit_value),
        CASE(rounds_either_side_of_every_tie),
        CASE(flags_what_is_not_finite_in_the_first_sink),
        CASE(flags_only_the_last_source_and_never_clears),
        CASE(norms_are_accurate_at_any_scale),
        CASE(norms_follow_the_documented_order),
        CASE(norms_do_not_depend_on_cuts_or_order),
        CASE(norms_keep_what_a_double_would_lose),
        CASE(norms_report_nan_before_infinity),
        CASE(rules_match_the_reference),
        CASE(momentum_starts_on_the_step_that_first_uses_it),
        CASE(updates_give_the_baseline_bits_however_cut),
        CASE(products_round_before_they_flush),
    };
    return cmocka_run_group_tests_name(fixture->device->description, cases, NULL, NULL);
}

static int test_subject(struct subject subject)
{
    struct fixture fixture = {
        .device = open_device(subject.device, subject.isa, subject.threads),
        .baseline = open_device("cpu", "portable", 1),
    };
    int failures = 0;
    if (subject.isa && !strstr(fixture.device->description, subject.isa)) {
        printf("Not tested, for want of the instructions: %s\n", subject.isa);
    } else {
        printf("Testing %s\n", fixture.device->description);
        failures = run_cases(&fixture);
    }
    fixture.device->ops->close(fixture.device);
    fixture.baseline->ops->close(fixture.baseline);
    return failures;
}

int main(int count, char **arguments)
{
    if (count > 1)
        return test_subject((struct subject){.device = arguments[1]}) != 0;
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(cpu_subjects); i++)
        failures += test_subject(cpu_subjects[i]);
    return failures != 0;
}
