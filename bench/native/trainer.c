/* A trainer that only steps, on gradients that never change. Dozens of them fit where a few PyTorch
 * processes would. It takes its address and its rank from the environment. */
#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <stepwell.h>

#include "bench/native/support.h"
#include "common/base/limits.h"

#define MAX_BENCH_TENSORS 65536

static stepwell_status status;
static void *weights[MAX_BENCH_TENSORS];
static const void *gradients[MAX_BENCH_TENSORS];
static const stepwell_arrays ARRAYS = {
    .size = sizeof ARRAYS, .weights = weights, .gradients = gradients};

static void check(stepwell_code code)
{
    if (code != STEPWELL_OK)
        errx(1, "%s", status.message);
}

static stepwell_trainer *open_trainer(const char *rule, const char *transport)
{
    stepwell_trainer *trainer;
    stepwell_options options = {.size = sizeof options, .rule = rule, .transport = transport};
    check(stepwell_open(&options, &trainer, &status));
    check(stepwell_set_option(trainer, 0, "lr", LEARNING_RATE, &status));
    if (strcmp(rule, "adamw") == 0) {
        check(stepwell_set_option(trainer, 0, "weight_decay", WEIGHT_DECAY, &status));
        check(stepwell_set_option(trainer, 0, "eps", EPSILON, &status));
    }
    return trainer;
}

static void add_tensor(stepwell_trainer *trainer, uint64_t index, uint64_t length)
{
    char name[32];
    snprintf(name, sizeof name, "weight%" PRIu64, index);
    stepwell_tensor tensor = {
        .size = sizeof tensor, .name = name, .shape = &length, .dimensions = 1};
    check(stepwell_add_tensor(trainer, &tensor, &status));
}

int main(int count, char **arguments)
{
    if (count != 7)
        errx(2, "usage: stepwell-bench-trainer RANK ELEMENTS STEPS TENSORS RULE TRANSPORT");
    uint32_t rank = (uint32_t)parse_number(arguments[1], 0, UINT32_MAX);
    uint64_t elements = parse_number(arguments[2], PERIOD, MAX_MODEL_ELEMENTS);
    uint64_t steps = parse_number(arguments[3], 1, MAX_STEPS);
    uint64_t tensors = parse_number(arguments[4], 1, MAX_BENCH_TENSORS);

    stepwell_trainer *trainer = open_trainer(arguments[5], arguments[6]);
    float *all_weights = make_weights(0, elements);
    float *all_gradients = make_gradients(rank, elements);
    for (uint64_t i = 0; i < tensors; i++) {
        uint64_t first = elements * i / tensors;
        add_tensor(trainer, i, elements * (i + 1) / tensors - first);
        weights[i] = all_weights + first;
        gradients[i] = all_gradients + first;
    }
    check(stepwell_join(trainer, &ARRAYS, &status));

    static double ends[MAX_STEPS];
    for (uint64_t step = 0; step < steps; step++) {
        check(stepwell_step(trainer, &ARRAYS, &status));
        ends[step] = now_seconds();
    }
    report_and_wait(ends, steps, all_weights, elements);
    stepwell_close(trainer);
    free(all_weights);
    free(all_gradients);
    return 0;
}
