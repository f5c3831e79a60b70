/* The start-up check must notice a device that is only a little wrong, and say where. */
#include <string.h>

#include "tests/kernels/fixture.h"

static const struct device_ops *real_ops;

static void flip_last_bit(struct operand operand, uint64_t element)
{
    ((unsigned char *)operand.data)[element * dtype_bytes(operand.dtype)] ^= 1;
}

static void combine_wrongly_from_f16(struct device *device, const struct task *tasks, size_t count)
{
    real_ops->combine(device, tasks, count);
    const struct task *last = &tasks[count - 1];
    if (last->source_count == 1 && last->sources[0].dtype == DTYPE_F16)
        flip_last_bit(last->sinks[0], last->count - 1);
}

static void combine_without_flags(struct device *device, const struct task *tasks, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct task task = tasks[i];
        task.nonfinite = NULL;
        real_ops->combine(device, &task, 1);
    }
}

static void combine_without_scales(struct device *device, const struct task *tasks, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct task task = tasks[i];
        task.scale = 0;
        real_ops->combine(device, &task, 1);
    }
}

static void checksum_wrongly_at_odd_addresses(struct device *device,
                                              const struct byte_range *ranges, size_t count,
                                              uint64_t *checksums)
{
    real_ops->checksum(device, ranges, count, checksums);
    for (size_t i = 0; i < count; i++)
        checksums[i] ^= (uintptr_t)ranges[i].data % 2;
}

static void measure_all_but_the_last(struct device *device, const struct task *tasks, size_t count,
                                     enum norm_kind kind, struct norm *norm)
{
    real_ops->measure(device, tasks, kind == NORM_2 ? count - 1 : count, kind, norm);
}

static void update_wrongly_for_one_variant(struct device *device, const struct task *tasks,
                                           size_t count, float scale)
{
    real_ops->update(device, tasks, count, scale);
    const struct rule_step *step = tasks->step;
    if (step->moments == 7 && step->flags == (RULE_MAXIMIZES | RULE_DECAYS_WEIGHT))
        flip_last_bit((struct operand){tasks->moments[2], DTYPE_F32, true}, 0);
}

static const char *faulty_rule;
static uint32_t faulty_moments;
static uint32_t faulty_flags;

static void update_wrongly_as_told(struct device *device, const struct task *tasks, size_t count,
                                   float scale)
{
    real_ops->update(device, tasks, count, scale);
    double options[RULE_MAX_OPTIONS];
    struct rule_step wanted;
    rule_prepare(configure_rule(faulty_rule, "", options), options, (struct rule_history){0},
                 &wanted);
    const struct rule_step *step = tasks->step;
    if (step->kernel == wanted.kernel && step->moments == faulty_moments &&
        step->flags == faulty_flags)
        flip_last_bit((struct operand){tasks->weights, DTYPE_F32, true}, 0);
}

static void assert_caught(struct device_ops faults, const char *trial, const char *difference)
{
    struct device *device = open_device("cpu", NULL, 1);
    real_ops = device->ops;
    struct device_ops ops = *real_ops;
    ops.combine = faults.combine ? faults.combine : ops.combine;
    ops.measure = faults.measure ? faults.measure : ops.measure;
    ops.update = faults.update ? faults.update : ops.update;
    ops.checksum = faults.checksum ? faults.checksum : ops.checksum;
    device->ops = &ops;
    struct status status;
    assert_false(device_check(device, &status));
    assert_int_equal(status.code, CODE_INTERNAL);
    assert_non_null(strstr(status.message, trial));
    assert_non_null(strstr(status.message, difference));
    real_ops->close(device);
}

static void catches_one_wrong_bit_in_a_conversion(void **state)
{
    (void)state;
    assert_caught((struct device_ops){.combine = combine_wrongly_from_f16},
                  "a conversion from float16", "element 7167 of a sink in float32");
}

static void catches_a_flag_that_is_not_set(void **state)
{
    (void)state;
    assert_caught((struct device_ops){.combine = combine_without_flags},
                  "a conversion from float32", "finite");
}

static void catches_a_scale_that_is_ignored(void **state)
{
    (void)state;
    assert_caught((struct device_ops){.combine = combine_without_scales},
                  "a scaled sum of 1 source:", "a sink");
}

static void catches_a_checksum_that_depends_on_alignment(void **state)
{
    (void)state;
    assert_caught((struct device_ops){.checksum = checksum_wrongly_at_odd_addresses}, "a checksum",
                  "at offset 3");
}

static void catches_a_norm_that_misses_a_task(void **state)
{
    (void)state;
    assert_caught((struct device_ops){.measure = measure_all_but_the_last}, "the 2-norm", "bits");
}

static void catches_a_fault_that_needs_four_options_at_once(void **state)
{
    (void)state;
    assert_caught((struct device_ops){.update = update_wrongly_for_one_variant},
                  "adam weight_decay=0.375 amsgrad=1 maximize=1 decoupled_weight_decay=1",
                  "element 0 of a moment");
}

static void assert_variant_is_tried(const char *rule, uint32_t moments, uint32_t flags,
                                    const char *trial)
{
    faulty_rule = rule;
    faulty_moments = moments;
    faulty_flags = flags;
    assert_caught((struct device_ops){.update = update_wrongly_as_told}, trial, "the weights");
}

static void tries_a_set_of_moments_with_a_gap_and_both_phases_of_radam(void **state)
{
    (void)state;
    assert_variant_is_tried("rmsprop", 5, 0, "rmsprop centered=1:");
    assert_variant_is_tried("radam", 3, RULE_OWN_FLAG, "radam:");
    assert_variant_is_tried("radam", 3, 0, "radam beta2=0.375:");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(catches_one_wrong_bit_in_a_conversion),
        cmocka_unit_test(catches_a_flag_that_is_not_set),
        cmocka_unit_test(catches_a_scale_that_is_ignored),
        cmocka_unit_test(catches_a_checksum_that_depends_on_alignment),
        cmocka_unit_test(catches_a_norm_that_misses_a_task),
        cmocka_unit_test(catches_a_fault_that_needs_four_options_at_once),
        cmocka_unit_test(tries_a_set_of_moments_with_a_gap_and_both_phases_of_radam),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
