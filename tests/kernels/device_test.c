/* The suite that every device must pass: `device_test [DEVICE [PATTERN]]`. The pattern, such as
 * "norms_*", chooses among the cases. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/blas.h"
#include "tests/kernels/cases.h"

enum {
    EXIT_SKIPPED = 77
};

struct device_config {
    const char *device;
    const char *isa;
    uint32_t threads;
};

static const struct device_config cpu_configs[] = {
#ifdef __SANITIZE_THREAD__
    /* Every instruction set divides its work among threads by the same code. */
    {"cpu", "portable", 5},
#else
    {"cpu", "portable", 2},
    {"cpu", "avx2", 1},
    {"cpu", "avx2", 5},
    {"cpu", "avx512", 3},
#endif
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
        struct test_array array = {device, {memory, DTYPE_U8, true}, .count = sizes[i]};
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

static void passes_the_start_up_check(void **state)
{
    struct status status = {0};
    bool passed = device_check(device_of(state), &status);
    assert_string_equal(status.message, "");
    assert_true(passed);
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
        CASE(copies_a_long_gradient_to_one_sink),
        CASE(converts_every_16_bit_value),
        CASE(rounds_either_side_of_every_tie),
        CASE(flags_what_is_not_finite_in_the_first_sink),
        CASE(flags_only_the_last_source_and_never_clears),
        CASE(scales_sums_at_any_length_type_and_place),
        CASE(weighs_each_source_before_it_is_added),
        CASE(flags_leave_room_for_a_weight),
        CASE(each_task_has_its_own_scale),
        CASE(flags_look_at_the_source_before_it_is_scaled),
        CASE(checksums_match_the_reference_at_any_length_and_alignment),
        CASE(checksums_read_nothing_past_a_range),
        CASE(checksums_do_not_depend_on_how_threads_share_them),
        CASE(checksums_take_any_number_of_ranges),
        CASE(checksums_reach_past_4_gib),
        CASE(checksums_notice_any_flipped_bit),
        CASE(checksums_notice_swapped_elements_and_rows),
        CASE(checksums_notice_negation_and_zeroing),
        CASE(checksums_tell_lengths_and_constants_apart),
        CASE(norms_are_accurate_at_any_scale),
        CASE(norms_follow_the_documented_order),
        CASE(norms_do_not_depend_on_cuts_or_order),
        CASE(norms_keep_what_a_double_would_lose),
        CASE(norms_report_nan_before_infinity),
        CASE(rules_match_the_reference),
        CASE(a_tiny_steady_gradient_leaves_centered_rmsprop_finite),
        CASE(momentum_starts_on_the_step_that_first_uses_it),
        CASE(updates_give_the_baseline_bits_however_cut),
        CASE(a_long_step_all_in_float32_gives_the_baseline_bits),
        CASE(products_round_before_they_flush),
        CASE(a_sink_may_be_one_of_the_sources),
        CASE(tensors_with_different_rules_share_a_call),
        CASE(adafactor_matches_the_reference),
        CASE(adafactor_gives_the_baseline_bits_however_sliced),
        CASE(a_large_adafactor_step_gives_the_baseline_bits),
        CASE(adafactor_gives_the_baseline_bits_for_any_values),
        CASE(muon_matches_the_reference),
        CASE(muon_gives_the_same_bits_however_sliced_or_placed),
        CASE(updates_in_a_row_may_share_a_workspace),
        CASE(stages_reach_past_2_to_the_32_elements),
        CASE(norms_and_updates_take_the_weighted_sum_that_combine_gives),
        CASE(tasks_that_lie_end_to_end_keep_their_own_settings),
        CASE(host_operands_may_be_of_any_size),
        CASE(norms_take_the_most_sources_from_the_host),
        CASE(calls_take_any_number_of_tasks),
        CASE(each_call_sees_the_results_of_those_before),
        CASE(results_are_final_once_polling_reaches_their_mark),
        CASE(passes_the_start_up_check),
    };
    const struct CMUnitTest gpu_cases[] = {
        CASE(work_keeps_its_order_across_streams),  CASE(reaches_only_its_own_memory),
        CASE(shared_memory_outlives_its_creator),   CASE(refused_shared_memory_breaks_nothing),
        CASE(pinned_memory_gives_the_same_results),
    };
    const struct device *device = fixture->device;
    int failures = cmocka_run_group_tests_name(device->description, cases, NULL, NULL);
    if (*device->gpu)
        failures += cmocka_run_group_tests_name(device->gpu, gpu_cases, NULL, NULL);
    return failures;
}

static int test_config(struct device_config config)
{
    struct fixture fixture = {
        .device = open_device(config.device, config.isa, config.threads),
        .baseline = open_device("cpu", "portable", 1),
    };
    int failures = 0;
    if (config.isa && !strstr(fixture.device->description, config.isa)) {
        printf("Not tested, for want of the instructions: %s\n", config.isa);
    } else {
        printf("Testing %s\n", fixture.device->description);
        failures = run_cases(&fixture);
    }
    fixture.device->ops->close(fixture.device);
    fixture.baseline->ops->close(fixture.baseline);
    return failures;
}

/* A GPU that is there but cannot be opened is a failure, not a reason to skip. */
static int test_named(const char *name)
{
    struct status status;
    struct device *device = device_open(name, 1, &status);
    if (device) {
        device->ops->close(device);
        return test_config((struct device_config){.device = name}) != 0;
    }
    bool absent = status.code == CODE_NOT_FOUND;
    printf("%s: %s\n", absent ? "Skipped, for want of a GPU" : "Failed", status.message);
    return absent ? EXIT_SKIPPED : EXIT_FAILURE;
}

int main(int count, char **arguments)
{
    blas_prepare_environment();
    if (count > 2)
        cmocka_set_test_filter(arguments[2]);
    if (count > 1)
        return test_named(arguments[1]);
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(cpu_configs); i++)
        failures += test_config(cpu_configs[i]);
    return failures != 0;
}
