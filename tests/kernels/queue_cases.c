/* The device suite's cases for the order of work, and for more of it than a device can hold. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/limits.h"
#include "tests/kernels/cases.h"

enum {
    /* As float32, this is more than the CUDA device's staging rings hold. */
    HUGE_LENGTH = (6 << 20) + 77,
    /* These are more calls than the CUDA device keeps in flight, and more tasks than it puts in one
     * launch. */
    MANY_CALLS = 150,
    MANY_TASKS = 5000,
};

static struct norm norm_of(struct device *device, const struct operand *sources,
                           uint32_t source_count, uint64_t count)
{
    struct norm norm = {0};
    struct task task = {count, sources, .source_count = source_count};
    device->ops->measure(device, &task, 1, NORM_2, &norm);
    finish(device);
    assert_true(norm_value(&norm, NORM_2) > 0);
    return norm;
}

static void assert_norms_agree(const struct fixture *fixture, const struct operand *sources,
                               uint32_t source_count, uint64_t count)
{
    struct norm expected = norm_of(fixture->baseline, sources, source_count, count);
    struct norm norm = norm_of(fixture->device, sources, source_count, count);
    assert_memory_equal(&norm, &expected, sizeof norm);
}

void host_operands_may_be_of_any_size(void **state)
{
    struct device *device = device_of(state);
    uint64_t seed = 1;
    float *values = random_values(&seed, HUGE_LENGTH);
    values[HUGE_LENGTH - 1] = INFINITY;
    struct test_array source = array_of(device, ON_HOST_MISALIGNED, DTYPE_F32, HUGE_LENGTH, values);
    struct test_array sink = array_new(device, ON_HOST, DTYPE_F32, HUGE_LENGTH, NULL);
    bool nonfinite = false;
    struct task task = {HUGE_LENGTH, &source.operand, 1, 1, &sink.operand, .nonfinite = &nonfinite};
    device->ops->combine(device, &task, 1);
    finish(device);
    assert_int_equal(memcmp(sink.operand.data, (void *)values, HUGE_LENGTH * sizeof(float)), 0);
    assert_true(nonfinite);
    array_free(&source);
    array_free(&sink);
    free(values);
}

void norms_take_the_most_sources_from_the_host(void **state)
{
    enum {
        COUNT = 2 * CHUNK_ELEMENTS + 5
    };
    uint64_t seed = 1;
    float *values = random_values(&seed, COUNT + MAX_TRAINERS);
    struct operand sources[MAX_TRAINERS + 1];
    for (size_t i = 0; i < COUNT_OF(sources); i++)
        sources[i] = (struct operand){values + i, DTYPE_F32, false};
    assert_norms_agree(*state, sources, COUNT_OF(sources), COUNT);
    free(values);
}

void calls_take_any_number_of_tasks(void **state)
{
    static float values[MANY_TASKS];
    static bool flags[MANY_TASKS];
    static struct operand operands[MANY_TASKS][2];
    static struct task tasks[MANY_TASKS];
    struct device *device = device_of(state);
    struct test_array sink = array_new(device, ON_HOST, DTYPE_F32, MANY_TASKS, NULL);
    for (size_t i = 0; i < MANY_TASKS; i++) {
        values[i] = i % 7 ? (float)i : INFINITY;
        flags[i] = false;
        operands[i][0] = (struct operand){&values[i], DTYPE_F32, false};
        operands[i][1] = array_from(&sink, i);
        tasks[i] = (struct task){1, &operands[i][0], 1, 1, &operands[i][1], .nonfinite = &flags[i]};
    }
    device->ops->combine(device, tasks, MANY_TASKS);
    finish(device);
    assert_array_holds(&sink, values);
    for (size_t i = 0; i < MANY_TASKS; i++)
        assert_int_equal(flags[i], i % 7 == 0);
    array_free(&sink);
}

/* Nothing waits between the additions, and each addend is overwritten as soon as its call ends. */
static void check_running_total(struct device *device, enum array_place place)
{
    struct test_array total = array_of(device, place, DTYPE_F32, 1, &(float){0});
    float addend;
    for (int call = 1; call <= MANY_CALLS; call++) {
        addend = (float)call;
        queue_addition(device, total.operand, (struct operand){&addend, DTYPE_F32, false}, 1);
    }
    assert_array_holds(&total, &(float){MANY_CALLS * (MANY_CALLS + 1) / 2.0F});
    array_free(&total);
}

void each_call_sees_the_results_of_those_before(void **state)
{
    check_running_total(device_of(state), ON_DEVICE);
    check_running_total(device_of(state), ON_HOST);
}

void results_are_final_once_polling_reaches_their_mark(void **state)
{
    struct device *device = device_of(state);
    float results[MANY_CALLS] = {0};
    uint64_t marks[MANY_CALLS];
    for (size_t i = 0; i < MANY_CALLS; i++) {
        queue_addition(device, (struct operand){&results[i], DTYPE_F32, false},
                       (struct operand){&(float){(float)i + 1}, DTYPE_F32, false}, 1);
        marks[i] = device->ops->mark(device);
    }
    for (size_t i = 0; i < MANY_CALLS; i++) {
        struct status status;
        enum device_progress progress = DEVICE_WORKING;
        while (progress == DEVICE_WORKING)
            progress = device->ops->progress(device, marks[i], false, &status);
        assert_int_equal(progress, DEVICE_REACHED);
        assert_true(results[i] == (float)i + 1);
    }
}
