/* The device suite's case for weighted sums in measure and update. The cases for combine compare
 * such sums with a reference, so this one has only to show that the other passes take the same. */
#include <stdlib.h>

#include "tests/kernels/cases.h"

enum {
    SOURCES = 3,
    STATE_ARRAYS = 3, /* AdamW's weights and moments */
};

/* Measures the task's sum, and steps fresh state by it. The caller frees the new weights. */
static void *measure_and_step(struct device *device, struct task task, struct norm *norm)
{
    double options[RULE_MAX_OPTIONS];
    struct rule_step step;
    /* With an eps this large, the step depends on the gradient's size and not only on its sign. */
    rule_prepare(configure_rule("adamw", "lr=0.5 eps=100", options), options,
                 (struct rule_history){0}, &step);
    float *zeros = calloc(task.count, sizeof *zeros);
    struct test_array state[STATE_ARRAYS];
    for (size_t i = 0; i < STATE_ARRAYS; i++)
        state[i] = array_of(device, ON_DEVICE, DTYPE_F32, task.count, zeros);
    free(zeros);

    task.step = &step;
    task.weights = state[0].operand.data;
    task.moments[0] = state[1].operand.data;
    task.moments[1] = state[2].operand.data;
    *norm = (struct norm){0};
    device->ops->measure(device, &task, 1, NORM_2, norm);
    device->ops->update(device, &task, 1, 0.25F);
    void *weights = array_bytes(&state[0]);
    for (size_t i = 0; i < STATE_ARRAYS; i++)
        array_free(&state[i]);
    return weights;
}

static void check_weighted(struct device *device, uint64_t count, uint32_t source_count,
                           enum array_place place, enum dtype dtype)
{
    static const float source_weights[SOURCES] = {37, 0.3F, 211};
    uint64_t seed = count;
    struct test_array arrays[SOURCES];
    struct operand sources[SOURCES];
    for (uint32_t i = 0; i < source_count; i++) {
        float *values = random_values(&seed, count);
        arrays[i] = array_of(device, place, dtype, count, values);
        sources[i] = arrays[i].operand;
        free(values);
    }
    struct test_array sum = array_new(device, ON_DEVICE, DTYPE_F32, count, NULL);
    struct task weighted = {count, sources,      source_count,
                            1,     &sum.operand, .source_weights = source_weights};
    device->ops->combine(device, &weighted, 1);
    weighted.sink_count = 0;

    struct norm norm;
    struct norm expected_norm;
    void *weights = measure_and_step(device, weighted, &norm);
    void *expected = measure_and_step(device, (struct task){count, &sum.operand, .source_count = 1},
                                      &expected_norm);
    assert_memory_equal(&norm, &expected_norm, sizeof norm);
    assert_true(memcmp(weights, expected, count * sizeof(float)) == 0);
    free(weights);
    free(expected);
    for (uint32_t i = 0; i < source_count; i++)
        array_free(&arrays[i]);
    array_free(&sum);
}

void norms_and_updates_take_the_weighted_sum_that_combine_gives(void **state)
{
    for (uint32_t variant = 0; variant < 12; variant++)
        check_weighted(device_of(state), 4099, 1 + variant / 4, variant % PLACE_COUNT,
                       trainable_dtypes[variant % 3]);
    /* This is just long enough for the CPU to go a cache line at a time. */
    check_weighted(device_of(state), LONG_LENGTH / 3, 2, ON_DEVICE, DTYPE_F32);
}
