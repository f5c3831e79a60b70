/* The device suite's cases for the whole-tensor rules. */
#include <math.h>
#include <stdlib.h>

#include "kernels/rules/adafactor.h"
#include "kernels/tensor_update.h"
#include "tests/kernels/cases.h"
#include "tests/kernels/whole_reference.h"

/* Errors are in the 2-norm, as a share of the distance that the weights moved, or of a moment's
 * size. Muon's iteration multiplies the error in a small singular value by up to 3.4 at each of its
 * five steps, so it is given more room than the rounding of one product would need. */
#define FLOAT32_ERROR 2e-6
#define FLOAT32_ITERATION_ERROR 1e-5
#define BFLOAT16_ITERATION_ERROR 5e-2

struct whole_case {
    const char *rule;
    const char *settings;
    size_t dimensions;
    uint64_t sizes[4];
    uint32_t steps;
    float gradient_scale;
};

/* One tensor on a device, with a workspace of its own. Every array has guards. */
struct whole_tensor {
    const struct whole_case *test;
    struct device *device;
    const struct rule *rule;
    double options[RULE_MAX_OPTIONS];
    struct tensor_shape shape;
    struct rule_history history;
    struct test_array weights;
    struct test_array moments[RULE_MAX_MOMENTS];
    struct test_array workspace;
    uint64_t workspace_offset;
    uint64_t slices; /* that the last step took */
};

/* Step 0 gives the starting weights. The caller frees the values. */
static float *values_for(const struct whole_case *test, uint64_t step)
{
    uint64_t seed = step + 1;
    uint64_t count = tensor_shape_elements((struct tensor_shape){test->sizes, test->dimensions});
    float *values = random_values(&seed, count);
    /* The weights are small, so that their own rounding hides little of a step's error. */
    for (uint64_t i = 0; i < count; i++)
        values[i] *= step == 0 ? 0x1p-6F : test->gradient_scale * (float)(1 + i % 3);
    return values;
}

static void skip_without_products(struct device *device)
{
    const char *library = getenv("STEPWELL_CUBLAS_LIBRARY");
    if (*device->gpu && library && strcmp(library, "none") == 0)
        skip();
}

static struct whole_tensor tensor_new(struct device *device, const struct whole_case *test,
                                      uint64_t workspace_offset)
{
    struct whole_tensor tensor = {test, device, .shape = {test->sizes, test->dimensions},
                                  .workspace_offset = workspace_offset};
    struct status status = {0};
    tensor.rule = configure_rule(test->rule, test->settings, tensor.options);
    assert_true(rule_check(tensor.rule, tensor.options, &status));
    assert_true(rule_check_shape(tensor.rule, tensor.shape, &status));
    bool ready = tensor_update_ready(device, tensor.rule, &status);
    assert_string_equal(status.message, "");
    assert_true(ready);

    float *weights = values_for(test, 0);
    tensor.weights =
        array_of(device, ON_DEVICE, DTYPE_F32, tensor_shape_elements(tensor.shape), weights);
    free(weights);
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++) {
        uint64_t count = rule_moment_elements(tensor.rule, i, tensor.shape);
        float *zeros = calloc(count + 1, sizeof *zeros);
        tensor.moments[i] = array_of(device, ON_DEVICE, DTYPE_F32, count, zeros);
        free(zeros);
    }
    /* The workspace starts full of NaNs, which would spread if any were read. */
    uint64_t bytes =
        workspace_offset + tensor_update_workspace_bytes(device, tensor.rule, tensor.shape);
    void *garbage = malloc(bytes + 1);
    assert_non_null(garbage);
    tensor.workspace = array_new(device, ON_DEVICE, DTYPE_U8, bytes, memset(garbage, 0xff, bytes));
    free(garbage);
    return tensor;
}

static void tensor_free(struct whole_tensor *tensor)
{
    array_free(&tensor->weights);
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++)
        array_free(&tensor->moments[i]);
    array_free(&tensor->workspace);
}

/* Queues one step, and does not wait for it. */
static void queue_step(struct whole_tensor *tensor, const float *gradient, void *workspace)
{
    struct device *device = tensor->device;
    struct operand source = {(void *)gradient, DTYPE_F32, false};
    struct operand sink = {workspace, DTYPE_F32, true};
    struct task task = {tensor->weights.count, &source, .source_count = 1, .sink_count = 1,
                        .sinks = &sink};
    device->ops->combine(device, &task, 1);

    float *moments[RULE_MAX_MOMENTS];
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++)
        moments[i] = tensor->moments[i].count ? tensor->moments[i].operand.data : NULL;
    struct tensor_update update;
    tensor_update_begin(&update, device, tensor->rule, tensor->options, tensor->history,
                        tensor->shape, tensor->weights.operand.data, moments, workspace);
    tensor->slices = 1;
    while (!tensor_update_advance(&update, &(uint64_t){0}))
        tensor->slices++;
    tensor->history = rule_advance(tensor->rule, tensor->options, tensor->history);
}

static void take_steps(struct whole_tensor *tensor)
{
    for (uint32_t step = 1; step <= tensor->test->steps; step++) {
        float *gradient = values_for(tensor->test, step);
        queue_step(tensor, gradient, array_from(&tensor->workspace, tensor->workspace_offset).data);
        free(gradient);
    }
}

static void assert_same_bits(const struct whole_tensor *actual, const struct whole_tensor *expected)
{
    void *bytes = array_bytes(&expected->weights);
    assert_array_holds(&actual->weights, bytes);
    free(bytes);
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++) {
        bytes = array_bytes(&expected->moments[i]);
        assert_array_holds(&actual->moments[i], bytes);
        free(bytes);
    }
}

/* `start` is NULL for an array that started at zero. */
static void assert_near(const struct whole_case *test, const struct test_array *array,
                        const double *expected, const float *start, double share)
{
    float *actual = array_values(array);
    double error = 0;
    double distance = 0;
    for (uint64_t i = 0; i < array->count; i++) {
        error += pow((double)actual[i] - expected[i], 2);
        distance += pow(expected[i] - (start ? (double)start[i] : 0), 2);
    }
    free(actual);
    if (sqrt(error) <= share * sqrt(distance))
        return;
    print_error("%s \"%s\" on sizes %zu, %zu: the %s are off by %g, and %g is allowed\n",
                test->rule, test->settings, (size_t)test->sizes[0], (size_t)test->sizes[1],
                start ? "weights" : "moments", sqrt(error / distance), share);
    assert_true(false);
}

static void compare_with_reference(struct device *device, const struct whole_case *test,
                                   double weight_error)
{
    struct whole_tensor tensor = tensor_new(device, test, 0);
    take_steps(&tensor);

    float *start = values_for(test, 0);
    struct reference_tensor reference = {.shape = tensor.shape};
    reference.weights = calloc(tensor.weights.count + 1, sizeof(double));
    assert_non_null(reference.weights);
    for (uint64_t i = 0; i < tensor.weights.count; i++)
        reference.weights[i] = (double)start[i];
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++)
        reference.moments[i] = calloc(tensor.moments[i].count + 1, sizeof(double));
    for (uint32_t step = 1; step <= test->steps; step++) {
        float *gradient = values_for(test, step);
        reference_whole_step(tensor.rule, tensor.options, &reference, gradient);
        free(gradient);
    }

    assert_near(test, &tensor.weights, reference.weights, start, weight_error);
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++) {
        assert_near(test, &tensor.moments[i], reference.moments[i], NULL, FLOAT32_ERROR);
        free(reference.moments[i]);
    }
    free(reference.weights);
    free(start);
    tensor_free(&tensor);
}

/* Steps a tensor on `device`, in small slices and with a misaligned workspace, and on `other` in
 * the usual way. */
static void compare_bits(struct device *device, struct device *other, const struct whole_case *test)
{
    struct whole_tensor expected = tensor_new(other, test, 0);
    struct whole_tensor actual = tensor_new(device, test, 4);
    take_steps(&expected);
    uint64_t usual_slice = device->slice_elements;
    device->slice_elements = actual.weights.count / 3 + 1;
    take_steps(&actual);
    device->slice_elements = usual_slice;
    assert_true(actual.weights.count < 2 || actual.slices > 3);
    assert_same_bits(&actual, &expected);
    tensor_free(&actual);
    tensor_free(&expected);
}

/* ---- Adafactor */

static const struct whole_case adafactor_cases[] = {
    {"adafactor", "lr=0.3", 0, {0}, 3, 1},
    {"adafactor", "lr=0.3", 1, {0}, 1, 1},
    {"adafactor", "lr=0.3", 2, {0, 5}, 1, 1},
    {"adafactor", "lr=0.3", 3, {3, 2, 0}, 1, 1},
    {"adafactor", "lr=0.3", 1, {4099}, 3, 1},
    {"adafactor", "lr=0.3", 2, {1, 129}, 3, 1},
    {"adafactor", "lr=0.3", 2, {129, 1}, 3, 1},
    {"adafactor", "lr=0.3", 2, {64, 65}, 3, 1},
    {"adafactor", "lr=0.3", 2, {3, 4099}, 2, 1},
    {"adafactor", "lr=0.3", 2, {4099, 3}, 2, 1},
    {"adafactor", "lr=0.3", 4, {5, 7, 3, 3}, 3, 1},
    {"adafactor", "lr=0.3 maximize=1 weight_decay=0.2", 3, {3, 67, 70}, 2, 1},
    {"adafactor", "lr=0.9 beta2_decay=-0.3 d=1.05", 2, {17, 9}, 6, 1},
    {"adafactor", "lr=0.3 beta2_decay=0 eps2=0.5 d=inf", 1, {33}, 3, 1},
    {"adafactor", "lr=0.3 beta2_decay=-1e30", 2, {17, 9}, 3, 1},
    {"adafactor", "lr=0.3 eps1=1.5", 2, {17, 9}, 3, 1},
    {"adafactor", "lr=0.3 eps1=2.5", 1, {33}, 3, 1},
    {"adafactor", "lr=0.3", 2, {17, 9}, 2, 1e-5F},
    {"adafactor", "lr=0.3 eps1=1e-30", 2, {17, 9}, 2, 1e-14F},
    {"adafactor", "lr=0.3", 2, {17, 9}, 2, 1e18F},
    {"adafactor", "lr=0.3 weight_decay=0.5 eps1=1e-30", 2, {17, 9}, 2, 0},
};

void adafactor_matches_the_reference(void **state)
{
    for (size_t i = 0; i < COUNT_OF(adafactor_cases); i++)
        compare_with_reference(device_of(state), &adafactor_cases[i], FLOAT32_ERROR);
}

void adafactor_gives_the_baseline_bits_however_sliced(void **state)
{
    const struct fixture *fixture = *state;
    for (size_t i = 0; i < COUNT_OF(adafactor_cases); i++)
        compare_bits(fixture->device, fixture->baseline, &adafactor_cases[i]);
}

/* The tensor is large enough for the CPU to share every pass over it among threads. */
void a_large_adafactor_step_gives_the_baseline_bits(void **state)
{
    const struct fixture *fixture = *state;
    static const struct whole_case test = {"adafactor", "lr=0.3", 3, {2, 727, 739}, 1, 1};
    struct whole_tensor actual = tensor_new(fixture->device, &test, 0);
    struct whole_tensor expected = tensor_new(fixture->baseline, &test, 0);
    take_steps(&actual);
    take_steps(&expected);
    assert_same_bits(&actual, &expected);
    tensor_free(&actual);
    tensor_free(&expected);
}

void adafactor_gives_the_baseline_bits_for_any_values(void **state)
{
    const struct fixture *fixture = *state;
    static const struct whole_case tests[] = {{"adafactor", "eps1=0", 1, {4099}, 2, 1},
                                              {"adafactor", "eps1=0", 3, {999, 2, 2}, 2, 1}};
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT_OF(tests); i++) {
        struct whole_tensor actual = tensor_new(fixture->device, &tests[i], 0);
        struct whole_tensor expected = tensor_new(fixture->baseline, &tests[i], 0);
        for (uint32_t step = 0; step < tests[i].steps; step++) {
            float *gradient = arbitrary_values(&seed, actual.weights.count);
            queue_step(&actual, gradient, actual.workspace.operand.data);
            queue_step(&expected, gradient, expected.workspace.operand.data);
            free(gradient);
            assert_same_bits(&actual, &expected);
        }
        tensor_free(&actual);
        tensor_free(&expected);
    }
}

/* ---- Muon */

void muon_matches_the_reference(void **state)
{
    static const struct whole_case tests[] = {
        {"muon", "lr=0.1", 2, {0, 5}, 1, 1},
        {"muon", "lr=0.1", 2, {5, 0}, 1, 1},
        {"muon", "lr=0.1", 2, {1, 1}, 1, 1},
        {"muon", "lr=0.1", 2, {1, 129}, 2, 1},
        {"muon", "lr=0.1", 2, {129, 1}, 2, 1},
        {"muon", "lr=0.1", 2, {64, 64}, 2, 1},
        {"muon", "lr=0.1", 2, {33, 71}, 3, 1},
        {"muon", "lr=0.1", 2, {71, 33}, 3, 1},
        {"muon", "lr=0.1 nesterov=0 momentum=0.3 adjust_lr_fn=1", 2, {16, 40}, 3, 1},
        {"muon", "lr=0.1 momentum=0 weight_decay=2 adjust_lr_fn=2", 2, {16, 40}, 2, 1},
        {"muon", "lr=0.1 momentum=1.25 adjust_lr_fn=2", 2, {40, 16}, 2, 1},
        {"muon", "lr=1 ns_steps=0", 2, {40, 16}, 2, 1},
        {"muon",
         "lr=0.1 ns_steps=99 ns_coefficient1=1.875 ns_coefficient2=-1.25 "
         "ns_coefficient3=0.375",
         2,
         {7, 19},
         1,
         1},
        {"muon", "lr=0.1 ns_coefficient1=2 ns_coefficient2=0 ns_coefficient3=0", 2, {7, 19}, 1, 1},
        {"muon", "lr=0.1 eps=100", 2, {16, 40}, 2, 1},
        {"muon", "lr=0.1 eps=0", 2, {16, 40}, 2, 1e-30F},
        {"muon", "lr=0.1", 2, {16, 40}, 2, 1e37F},
        {"muon", "lr=0.1 weight_decay=2 eps=0", 2, {16, 40}, 2, 0},
        /* On a CPU, these have several tiles each way and several panels. */
        {"muon", "lr=1 ns_steps=1", 2, {259, 270}, 1, 1},
        {"muon", "lr=1 ns_steps=1", 2, {270, 259}, 1, 1},
        {"muon", "lr=0.1 ns_steps=2", 2, {5, 9001}, 1, 1},
        {"muon", "lr=0.1 ns_steps=2", 2, {9001, 5}, 1, 1},
    };
    struct device *device = device_of(state);
    skip_without_products(device);
    bool narrow = device->product_dtype == DTYPE_BF16;
    for (size_t i = 0; i < COUNT_OF(tests); i++)
        compare_with_reference(device, &tests[i],
                               narrow ? BFLOAT16_ITERATION_ERROR : FLOAT32_ITERATION_ERROR);
}

/* A CPU is compared with the baseline, which has one thread. A GPU is compared with itself. */
void muon_gives_the_same_bits_however_sliced_or_placed(void **state)
{
    static const struct whole_case tests[] = {
        {"muon", "", 2, {64, 128}, 2, 1},
        {"muon", "", 2, {71, 33}, 2, 1},
        {"muon", "ns_steps=1", 2, {259, 270}, 1, 1},
        {"muon", "ns_steps=2", 2, {5, 9001}, 1, 1},
    };
    const struct fixture *fixture = *state;
    struct device *device = fixture->device;
    skip_without_products(device);
    for (size_t i = 0; i < COUNT_OF(tests); i++)
        compare_bits(device, *device->gpu ? device : fixture->baseline, &tests[i]);
}

void updates_in_a_row_may_share_a_workspace(void **state)
{
    static const struct whole_case tests[] = {
        {"muon", "", 2, {71, 33}, 1, 1},
        {"adafactor", "", 2, {17, 9}, 1, 1},
        {"muon", "", 2, {16, 40}, 1, 1},
    };
    struct device *device = device_of(state);
    skip_without_products(device);
    struct whole_tensor sharing[COUNT_OF(tests)];
    for (size_t i = 0; i < COUNT_OF(tests); i++)
        sharing[i] = tensor_new(device, &tests[i], 0);
    for (size_t i = 0; i < COUNT_OF(tests); i++) {
        float *gradient = values_for(&tests[i], 1);
        queue_step(&sharing[i], gradient, sharing[0].workspace.operand.data);
        free(gradient);
    }
    for (size_t i = 0; i < COUNT_OF(tests); i++) {
        struct whole_tensor alone = tensor_new(device, &tests[i], 0);
        take_steps(&alone);
        assert_same_bits(&sharing[i], &alone);
        tensor_free(&alone);
        tensor_free(&sharing[i]);
    }
}

/* ---- Stages */

/* Returns the address that an array would have if it had `count` more elements at its start. */
static void *extended_back(const struct test_array *array, uint64_t count)
{
    uintptr_t address = (uintptr_t)array->operand.data - count * dtype_bytes(array->operand.dtype);
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* No memory here holds such a tensor, so only the last row of one exists, and is worked on. */
void stages_reach_past_2_to_the_32_elements(void **state)
{
    struct device *device = device_of(state);
    const uint64_t row = (UINT64_C(1) << 32) + 5;
    struct test_array values = array_of(device, ON_DEVICE, DTYPE_F32, 3, (float[]){6, 12, 40});
    struct test_array share = array_of(device, ON_DEVICE, DTYPE_F32, 1, &(float){4});
    struct test_array means = array_of(device, ON_DEVICE, DTYPE_F32, 3, (float[]){1, 4, 25});
    struct test_array sum = array_new(device, ON_DEVICE, DTYPE_F64, 1, NULL);

    struct adafactor_step step = {
        .direction = extended_back(&values, 3 * row),
        .row_shares = extended_back(&share, row),
        .column_means = extended_back(&means, 3 * row),
        .rows = 1,
        .columns = 3,
    };
    struct elementwise division = {.kind = ADAFACTOR_FACTORED, .columns = 3};
    memcpy(division.arguments, &step, sizeof step);
    device->ops->elementwise(device, &division, 3 * row, 3 * row + 3);
    struct reduction squares = {REDUCE_SQUARES, step.direction, .length = 3, .lanes = 1,
                                .sums = extended_back(&sum, row)};
    device->ops->reduce(device, &squares, row, row + 1);

    assert_array_holds(&values, (float[]){3, 3, 4});
    assert_array_holds(&sum, &(double){34});
    array_free(&values);
    array_free(&share);
    array_free(&means);
    array_free(&sum);
}
