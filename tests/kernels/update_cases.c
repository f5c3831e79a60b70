/* The device suite's cases for update. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/cases.h"
#include "tests/kernels/reference.h"

static const struct rule_setting {
    const char *rule;
    const char *options;
} settings[] = {
    {"sgd", "lr=0.1"},
    {"sgd", "lr=0.1 weight_decay=0.2 maximize=1"},
    {"sgd", "lr=0.1 momentum=0.9"},
    {"sgd", "lr=0.1 momentum=0.8 dampening=0.3 weight_decay=0.2"},
    {"sgd", "lr=0.1 momentum=0.9 nesterov=1"},
    {"sgd", "lr=0.1 momentum=0.9 nesterov=1 weight_decay=0.2 maximize=1"},
    {"adam", ""},
    {"adam", "lr=0.1 beta1=0.3 beta2=0.5 eps=0.01 weight_decay=0.2"},
    {"adam", "lr=0.1 beta1=0 beta2=0 eps=0.01 maximize=1"},
    {"adam", "lr=0.1 beta2=0.5 amsgrad=1"},
    {"adam", "lr=0.1 beta2=0.5 eps=0.01 amsgrad=1 weight_decay=0.2 maximize=1"},
    {"adam", "lr=0.1 weight_decay=0.2 decoupled_weight_decay=1"},
    {"adamw", "lr=0.1"},
    {"adamw", "lr=0.1 beta2=0.5 weight_decay=0.2 amsgrad=1 maximize=1"},
    {"adamw", "lr=0.1 eps=0.01 decoupled_weight_decay=0"},
    {"adamax", ""},
    {"adamax", "lr=0.1 beta1=0.3 beta2=0.5 eps=0.01 weight_decay=0.2 maximize=1"},
    {"nadam", ""},
    {"nadam", "lr=0.1 beta1=0.3 beta2=0.5 eps=0.01 weight_decay=0.2 momentum_decay=1.7"},
    {"nadam", "lr=0.1 weight_decay=0.2 decoupled_weight_decay=1 maximize=1"},
    {"radam", "lr=0.1"},
    {"radam", "lr=0.1 beta1=0.3 beta2=0.9 eps=0.01 weight_decay=0.2 maximize=1"},
    {"radam", "lr=0.1 beta2=0.5 weight_decay=0.2 decoupled_weight_decay=1"},
    {"rmsprop", ""},
    {"rmsprop", "alpha=0.3 eps=0.1 momentum=0.5 weight_decay=0.2"},
    {"rmsprop", "alpha=0.9 eps=0.01 centered=1 maximize=1"},
    {"rmsprop", "alpha=0.8 eps=1 centered=1 momentum=0.5"},
    {"adagrad", ""},
    {"adagrad", "lr=0.1 lr_decay=0.3 initial_accumulator_value=0.5 weight_decay=0.2 maximize=1"},
    {"adadelta", ""},
    {"adadelta", "lr=0.5 rho=0.3 eps=0.01 weight_decay=0.2 maximize=1"},
    {"asgd", ""},
    {"asgd", "lr=0.1 lambd=0.7 alpha=0.4 t0=0.5 weight_decay=0.2 maximize=1"},
    {"rprop", ""},
    {"rprop", "lr=0.1 eta1=0.3 eta2=1.7 step_size1=0.04 step_size2=0.2 maximize=1"},
};

enum {
    STATE_ARRAYS = 1 + RULE_MAX_MOMENTS, /* the weights, then the moments */
    SOURCES = 2,
};

/* One tensor on one device, with its optimizer. */
struct tensor {
    struct device *device;
    uint64_t count;
    const struct rule *rule;
    double options[RULE_MAX_OPTIONS];
    struct rule_history history;
    struct test_array state[STATE_ARRAYS];
    struct test_array sinks[COUNT_OF(trainable_dtypes)];
};

static struct tensor tensor_new(struct device *device, struct rule_setting setting, uint64_t count,
                                float *const state[STATE_ARRAYS])
{
    struct tensor tensor = {.device = device, .count = count};
    tensor.rule = configure_rule(setting.rule, setting.options, tensor.options);
    float *zeros = calloc(count + 1, sizeof *zeros);
    for (size_t i = 0; i < STATE_ARRAYS; i++)
        tensor.state[i] =
            array_of(device, ON_DEVICE, DTYPE_F32, count, state[i] ? state[i] : zeros);
    for (size_t i = 0; i < COUNT_OF(tensor.sinks); i++)
        tensor.sinks[i] =
            array_new(device, (count + i) % PLACE_COUNT, trainable_dtypes[i], count, NULL);
    free(zeros);
    return tensor;
}

static void tensor_free(struct tensor *tensor)
{
    for (size_t i = 0; i < STATE_ARRAYS; i++)
        array_free(&tensor->state[i]);
    for (size_t i = 0; i < COUNT_OF(tensor->sinks); i++)
        array_free(&tensor->sinks[i]);
}

struct operands {
    struct operand sources[SOURCES];
    struct operand sinks[COUNT_OF(trainable_dtypes)];
};

/* Moments that the step does not use are left NULL. */
static struct task task_from(const struct tensor *tensor, const struct rule_step *step,
                             const struct test_array *sources, uint64_t first,
                             struct operands *operands)
{
    struct task task = {
        .sources = operands->sources,
        .source_count = SOURCES,
        .sinks = operands->sinks,
        .sink_count = COUNT_OF(operands->sinks),
        .step = step,
        .weights = array_from(&tensor->state[0], first).data,
    };
    for (size_t i = 0; i < SOURCES; i++)
        operands->sources[i] = array_from(&sources[i], first);
    for (size_t i = 0; i < COUNT_OF(operands->sinks); i++)
        operands->sinks[i] = array_from(&tensor->sinks[i], first);
    for (size_t i = 0; i < RULE_MAX_MOMENTS; i++) {
        if (step->moments >> i & 1)
            task.moments[i] = array_from(&tensor->state[1 + i], first).data;
    }
    return task;
}

/* Steps the tensor in one call, in tasks of `cut` elements. */
static void tensor_step(struct tensor *tensor, float *const gradients[SOURCES], float scale,
                        uint64_t cut)
{
    struct device *device = tensor->device;
    struct test_array sources[SOURCES] = {
        array_of(device, ON_DEVICE, DTYPE_F32, tensor->count, gradients[0]),
        array_of(device, ON_HOST_MISALIGNED, DTYPE_F32, tensor->count, gradients[1]),
    };
    struct rule_step step;
    rule_prepare(tensor->rule, tensor->options, tensor->history, &step);
    tensor->history = rule_advance(tensor->rule, tensor->options, tensor->history);

    size_t count = tensor->count / cut + 1;
    struct task *tasks = calloc(count, sizeof *tasks);
    struct operands *operands = calloc(count, sizeof *operands);
    for (size_t i = 0; i < count; i++) {
        tasks[i] = task_from(tensor, &step, sources, i * cut, &operands[i]);
        tasks[i].count = i + 1 < count ? cut : tensor->count % cut;
    }
    device->ops->update(device, tasks, count, scale);
    free(tasks);
    free(operands);
    finish(device);
    for (size_t i = 0; i < SOURCES; i++)
        array_free(&sources[i]);
}

static void assert_sinks_hold_the_weights(const struct tensor *tensor)
{
    float *weights = array_values(&tensor->state[0]);
    for (size_t i = 0; i < COUNT_OF(tensor->sinks); i++)
        assert_array_holds_rounded(&tensor->sinks[i], weights);
    free(weights);
}

static void assert_state_is_near(const struct tensor *tensor, double (*expected)[STATE_ARRAYS])
{
    for (size_t array = 0; array < STATE_ARRAYS; array++) {
        float *values = array_values(&tensor->state[array]);
        for (uint64_t i = 0; i < tensor->count; i++) {
            double error = fabs((double)values[i] - expected[i][array]);
            assert_true(error <= 2e-7 + 2e-6 * fabs(expected[i][array]));
        }
        free(values);
    }
}

static void check_against_reference(struct device *device, struct rule_setting setting,
                                    uint64_t count)
{
    const float scale = 0.3F;
    uint64_t seed = count;
    float *weights = random_values(&seed, count);
    struct tensor tensor = tensor_new(device, setting, count, (float *[STATE_ARRAYS]){weights});
    double(*expected)[STATE_ARRAYS] = calloc(count + 1, sizeof *expected);
    for (uint64_t i = 0; i < count; i++)
        expected[i][0] = (double)weights[i];
    /* RAdam first adapts on its sixth step. */
    while (tensor.history.steps < (strcmp(setting.rule, "radam") == 0 ? 7 : 4)) {
        float *gradients[SOURCES];
        for (size_t i = 0; i < SOURCES; i++)
            gradients[i] = random_values(&seed, count);
        tensor_step(&tensor, gradients, scale, count + 1);
        for (uint64_t i = 0; i < count; i++) {
            double sum = (double)gradients[0][i] + (double)gradients[1][i];
            reference_step(&(struct reference){tensor.rule, tensor.options, tensor.history.steps},
                           (double)scale * sum, expected[i]);
        }
        assert_state_is_near(&tensor, expected);
        for (size_t i = 0; i < SOURCES; i++)
            free(gradients[i]);
    }
    assert_sinks_hold_the_weights(&tensor);
    tensor_free(&tensor);
    free(expected);
    free(weights);
}

void rules_match_the_reference(void **state)
{
    const struct fixture *fixture = *state;
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        for (size_t j = 0; odd_lengths[j] <= 1024; j++) {
            /* Each rule has two settings or more, and so meets every length. */
            if ((i + j) % 2 == 0)
                check_against_reference(fixture->device, settings[i], odd_lengths[j]);
        }
    }
}

void momentum_starts_on_the_step_that_first_uses_it(void **state)
{
    const struct fixture *fixture = *state;
    float *gradients[SOURCES] = {&(float){3}, &(float){1}};
    struct tensor tensor = tensor_new(fixture->device, (struct rule_setting){"sgd", "lr=1"}, 1,
                                      (float *[STATE_ARRAYS]){0});
    tensor_step(&tensor, gradients, 1, 1);
    configure_rule("sgd", "lr=1 momentum=0.5 dampening=0.75", tensor.options);
    tensor_step(&tensor, gradients, 1, 1);
    assert_array_holds(&tensor.state[1], &(float){4});
    tensor_step(&tensor, gradients, 1, 1);
    assert_array_holds(&tensor.state[1], &(float){3});
    assert_array_holds(&tensor.state[0], &(float){-11});
    tensor_free(&tensor);
}

/* The gradient's square is flushed as it is averaged in, but the square of its mean is not. */
void a_tiny_steady_gradient_leaves_centered_rmsprop_finite(void **state)
{
    const struct fixture *fixture = *state;
    float *gradients[SOURCES] = {&(float){2e-19F}, &(float){0}};
    struct tensor tensor =
        tensor_new(fixture->device, (struct rule_setting){"rmsprop", "alpha=0.8 centered=1"}, 1,
                   (float *[STATE_ARRAYS]){&(float){1}});
    while (tensor.history.steps < 6)
        tensor_step(&tensor, gradients, 1, 1);
    assert_array_holds(&tensor.state[0], &(float){1});
    tensor_free(&tensor);
}

static void assert_same_state(const struct tensor *tensor, const struct tensor *baseline)
{
    for (size_t i = 0; i < STATE_ARRAYS; i++) {
        void *expected = array_bytes(&baseline->state[i]);
        assert_array_holds(&tensor->state[i], expected);
        free(expected);
    }
    assert_sinks_hold_the_weights(tensor);
}

static void check_against_baseline(const struct fixture *fixture, struct rule_setting setting,
                                   uint64_t count, uint64_t cut,
                                   float *(*draw)(uint64_t *seed, uint64_t count))
{
    uint64_t seed = cut;
    float *values[STATE_ARRAYS + SOURCES];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = draw(&seed, count);
    struct tensor tensor = tensor_new(fixture->device, setting, count, values);
    struct tensor baseline = tensor_new(fixture->baseline, setting, count, values);
    while (tensor.history.steps < 2) {
        tensor_step(&tensor, values + STATE_ARRAYS, 0.5F, cut);
        tensor_step(&baseline, values + STATE_ARRAYS, 0.5F, count);
    }
    assert_same_state(&tensor, &baseline);
    tensor_free(&tensor);
    tensor_free(&baseline);
    for (size_t i = 0; i < COUNT_OF(values); i++)
        free(values[i]);
}

void updates_give_the_baseline_bits_however_cut(void **state)
{
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        check_against_baseline(*state, settings[i], i % 4 ? 259 : 4099, 1 + i % 3,
                               arbitrary_values);
        check_against_baseline(*state, settings[i], 4099, 1000 + i, arbitrary_values);
        check_against_baseline(*state, settings[i], 4099, 4099, random_values);
    }
    struct rule_setting adamw = {"adamw", "amsgrad=1"};
    check_against_baseline(*state, adamw, LONG_LENGTH, 131072, random_values);
    check_against_baseline(*state, adamw, LONG_LENGTH, 77, arbitrary_values);
}

void products_round_before_they_flush(void **state)
{
    const struct fixture *fixture = *state;
    /* Times the scale, the first is FLT_MIN less a 2^-46th, and the second less about a 2^-23rd. */
    const float scale = 0x1.000002p-1F;
    float *gradients[SOURCES] = {(float[]){0x1.fffffcp-126F, 0x1.fffff8p-126F}, (float[]){0, 0}};
    struct tensor tensor = tensor_new(fixture->device, (struct rule_setting){"sgd", "lr=1"}, 2,
                                      (float *[STATE_ARRAYS]){0});
    tensor_step(&tensor, gradients, scale, 2);
    assert_array_holds(&tensor.state[0], (float[]){-FLT_MIN, 0});
    tensor_free(&tensor);
}

/* Checks an update whose sinks are its sources, as on a shard, where each trainer's new weights
 * overwrite its gradient. */
static void check_in_place(const struct fixture *fixture, uint64_t count, uint32_t variant)
{
    struct device *device = fixture->device;
    struct rule_setting setting = {"adamw", "lr=0.1"};
    uint64_t seed = variant;
    float *weights = random_values(&seed, count);
    float *gradients[SOURCES];
    struct test_array sources[SOURCES];
    for (size_t i = 0; i < SOURCES; i++) {
        float *values = random_values(&seed, count);
        sources[i] = array_of(device, (variant + i * variant) % PLACE_COUNT,
                              trainable_dtypes[(variant + i * variant) % 3], count, values);
        gradients[i] = array_values(&sources[i]);
        free(values);
    }
    struct tensor baseline =
        tensor_new(fixture->baseline, setting, count, (float *[STATE_ARRAYS]){weights});
    tensor_step(&baseline, gradients, 0.5F, count);
    float *expected = array_values(&baseline.state[0]);

    struct tensor tensor = tensor_new(device, setting, count, (float *[STATE_ARRAYS]){weights});
    struct rule_step step;
    rule_prepare(tensor.rule, tensor.options, tensor.history, &step);
    struct operands operands;
    struct task task = task_from(&tensor, &step, sources, 0, &operands);
    task.count = count;
    task.sinks = task.sources;
    task.sink_count = SOURCES;
    device->ops->update(device, &task, 1, 0.5F);
    assert_array_holds(&tensor.state[0], expected);
    for (size_t i = 0; i < SOURCES; i++) {
        assert_array_holds_rounded(&sources[i], expected);
        array_free(&sources[i]);
        free(gradients[i]);
    }
    tensor_free(&tensor);
    tensor_free(&baseline);
    free(expected);
    free(weights);
}

/* The baseline's sinks have several types, which keeps it from any loop made for this case. */
void a_long_step_all_in_float32_gives_the_baseline_bits(void **state)
{
    const struct fixture *fixture = *state;
    struct rule_setting setting = {"adamw", "lr=0.1"};
    uint64_t seed = 1;
    float *values[STATE_ARRAYS + SOURCES];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = (i % 2 ? random_values : arbitrary_values)(&seed, LONG_LENGTH);
    struct tensor baseline = tensor_new(fixture->baseline, setting, LONG_LENGTH, values);
    tensor_step(&baseline, values + STATE_ARRAYS, 0.5F, LONG_LENGTH);

    struct device *device = fixture->device;
    struct tensor tensor = tensor_new(device, setting, LONG_LENGTH, values);
    for (size_t i = 0; i < COUNT_OF(tensor.sinks); i++) {
        array_free(&tensor.sinks[i]);
        tensor.sinks[i] = array_new(device, ON_DEVICE, DTYPE_F32, LONG_LENGTH, NULL);
    }
    tensor_step(&tensor, values + STATE_ARRAYS, 0.5F, 32 * 1024 + 8);
    assert_same_state(&tensor, &baseline);
    tensor_free(&tensor);
    tensor_free(&baseline);
    for (size_t i = 0; i < COUNT_OF(values); i++)
        free(values[i]);
}

void a_sink_may_be_one_of_the_sources(void **state)
{
    for (uint32_t variant = 0; variant < 12; variant++)
        check_in_place(*state, 4099, variant);
    check_in_place(*state, LONG_LENGTH, 0);
    check_in_place(*state, LONG_LENGTH, 1);
}

void tensors_with_different_rules_share_a_call(void **state)
{
    enum {
        TENSORS = COUNT_OF(settings),
        COUNT = 129
    };
    const struct fixture *fixture = *state;
    uint64_t seed = 1;
    float *values = random_values(&seed, COUNT);
    float *start[STATE_ARRAYS] = {values};
    struct test_array gradient = array_of(fixture->device, ON_DEVICE, DTYPE_F32, COUNT, values);
    struct tensor tensors[TENSORS];
    struct rule_step steps[TENSORS];
    struct operands operands[TENSORS];
    struct task tasks[TENSORS];
    for (size_t i = 0; i < TENSORS; i++) {
        tensors[i] = tensor_new(fixture->device, settings[i], COUNT, start);
        rule_prepare(tensors[i].rule, tensors[i].options, tensors[i].history, &steps[i]);
        tasks[i] = task_from(&tensors[i], &steps[i], (struct test_array[]){gradient, gradient}, 0,
                             &operands[i]);
        tasks[i].count = COUNT;
    }
    fixture->device->ops->update(fixture->device, tasks, TENSORS, 1);
    for (size_t i = 0; i < TENSORS; i++) {
        struct tensor baseline = tensor_new(fixture->baseline, settings[i], COUNT, start);
        tensor_step(&baseline, (float *[]){values, values}, 1, COUNT);
        void *expected = array_bytes(&baseline.state[0]);
        assert_array_holds(&tensors[i].state[0], expected);
        free(expected);
        tensor_free(&baseline);
        tensor_free(&tensors[i]);
    }
    array_free(&gradient);
    free(values);
}
