/* The device suite's case for tasks that lie end to end, which a device may merge. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/limits.h"
#include "kernels/batch.h"
#include "tests/kernels/cases.h"

/* The one respect in which a second task does not simply continue the first. Each of the first four
 * names an array, in which the second task starts after a gap. */
enum discontinuity {
    GAP_IN_SOURCE,
    GAP_IN_SINK,
    GAP_IN_WEIGHTS,
    GAP_IN_MOMENT,
    OTHER_SOURCE_COUNT,
    OTHER_SINK_COUNT,
    OTHER_SINK_TYPE,
    OTHER_SCALE,
    OTHER_SOURCE_WEIGHT,
    ONLY_ONE_WEIGHTED,
    OTHER_HEADROOM,
    OTHER_FLAG,
    OTHER_STEP,
    SHORT_CHUNK_BEFORE,
    NO_DISCONTINUITY,
};

enum {
    ADJACENT_ARRAYS = GAP_IN_MOMENT + 1,
    ARRAY_ELEMENTS = 3 * CHUNK_ELEMENTS,
    ALL_ELEMENTS = ADJACENT_ARRAYS * ARRAY_ELEMENTS,
};

struct adjacent_results {
    float elements[ALL_ELEMENTS];
    struct norm norm;
    bool flags[2];
};

static void run_adjacent_tasks(struct device *device, struct operation operation,
                               enum discontinuity discontinuity, struct adjacent_results *results)
{
    uint64_t seed = 1;
    float *values = random_values(&seed, ALL_ELEMENTS);
    if (discontinuity == OTHER_FLAG)
        values[CHUNK_ELEMENTS] = INFINITY;
    if (discontinuity == OTHER_HEADROOM)
        values[CHUNK_ELEMENTS] = 0x1p117F;
    struct test_array memory = array_of(device, ON_DEVICE, DTYPE_F32, ALL_ELEMENTS, values);
    free(values);
    memset(results, 0, sizeof *results);

    double options[RULE_MAX_OPTIONS];
    struct rule_step steps[2];
    const struct rule_history past = {.steps = 1, .moments = 1};
    rule_prepare(configure_rule("sgd", "lr=0.5 momentum=0.5", options), options, past, &steps[0]);
    rule_prepare(configure_rule("sgd", "lr=0.1 momentum=0.5", options), options, past, &steps[1]);

    uint64_t count = discontinuity == SHORT_CHUNK_BEFORE ? CHUNK_ELEMENTS - 24 : CHUNK_ELEMENTS;
    struct operand operands[2][ADJACENT_ARRAYS];
    struct task tasks[2];
    for (uint64_t i = 0; i < 2; i++) {
        for (uint64_t array = 0; array < ADJACENT_ARRAYS; array++) {
            uint64_t stride = array == discontinuity ? 2 * count : count;
            operands[i][array] = array_from(&memory, array * ARRAY_ELEMENTS + i * stride);
        }
        tasks[i] = (struct task){
            .count = count,
            .sources = &operands[i][GAP_IN_SOURCE],
            .source_count = i == 1 && discontinuity == OTHER_SOURCE_COUNT ? 0 : 1,
            .sinks = &operands[i][GAP_IN_SINK],
            .sink_count = i == 1 && discontinuity == OTHER_SINK_COUNT ? 0 : 1,
            .nonfinite = &results->flags[discontinuity == OTHER_FLAG ? i : 0],
            .headroom_bits = i == 1 && discontinuity == OTHER_HEADROOM ? 1 : 0,
            .scale = i == 1 && discontinuity == OTHER_SCALE ? 3.0F : 0.0F,
            .step = &steps[discontinuity == OTHER_STEP ? i : 0],
            .weights = operands[i][GAP_IN_WEIGHTS].data,
            .moments = {operands[i][GAP_IN_MOMENT].data},
        };
    }
    if (discontinuity == OTHER_SINK_TYPE)
        operands[1][GAP_IN_SINK].dtype = DTYPE_BF16;
    static const float source_weights[] = {3, 5};
    if (discontinuity == OTHER_SOURCE_WEIGHT)
        tasks[0].source_weights = &source_weights[0];
    if (discontinuity == OTHER_SOURCE_WEIGHT || discontinuity == ONLY_ONE_WEIGHTED)
        tasks[1].source_weights = &source_weights[1];

    if (operation.kind == OPERATION_COMBINE)
        device->ops->combine(device, tasks, 2);
    else if (operation.kind == OPERATION_MEASURE)
        device->ops->measure(device, tasks, 2, NORM_2, &results->norm);
    else
        device->ops->update(device, tasks, 2, 1);
    void *bytes = array_bytes(&memory);
    memcpy(results->elements, bytes, sizeof results->elements);
    free(bytes);
    array_free(&memory);
}

void tasks_that_lie_end_to_end_keep_their_own_settings(void **state)
{
    static const struct operation operations[] = {
        {.kind = OPERATION_COMBINE}, {.kind = OPERATION_MEASURE}, {.kind = OPERATION_UPDATE}};
    static struct adjacent_results actual;
    static struct adjacent_results expected;
    const struct fixture *fixture = *state;
    for (size_t i = 0; i < COUNT_OF(operations); i++) {
        for (enum discontinuity each = 0; each <= NO_DISCONTINUITY; each++) {
            run_adjacent_tasks(fixture->device, operations[i], each, &actual);
            run_adjacent_tasks(fixture->baseline, operations[i], each, &expected);
            assert_memory_equal(&actual, &expected, sizeof actual);
        }
    }
}
