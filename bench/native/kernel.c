/* Times a device's AdamW pass, from one float32 gradient and with no sink, as a shard would call
 * it. Prints one line of JSON. */
#include <err.h>
#include <stdio.h>

#include "bench/native/support.h"
#include "common/base/limits.h"
#include "common/model/payload_io.h"

enum pass_array {
    GRADIENT,
    WEIGHTS,
    FIRST_MOMENT,
    SECOND_MOMENT,
    ARRAY_COUNT,
};

struct bench {
    struct device *device;
    uint64_t elements;
    float *arrays[ARRAY_COUNT];
    const struct rule *rule;
    double options[RULE_MAX_OPTIONS];
};

static bool upload(const struct bench *bench, enum pass_array array, uint64_t at, float *values,
                   uint64_t count, struct status *status)
{
    return device_copy(bench->device, (struct operand){bench->arrays[array] + at, DTYPE_F32, true},
                       (struct operand){values, DTYPE_F32, false}, count, status);
}

static bool fill(const struct bench *bench, struct status *status)
{
    static float gradient[BUCKET_ELEMENTS];
    static float weights[BUCKET_ELEMENTS];
    for (uint64_t at = 0; at < bench->elements; at += BUCKET_ELEMENTS) {
        uint64_t left = bench->elements - at;
        uint64_t count = left < BUCKET_ELEMENTS ? left : BUCKET_ELEMENTS;
        for (uint64_t i = 0; i < count; i++) {
            gradient[i] = (float)((at + i) % 2001) / 1e5F - 0.01F;
            weights[i] = (float)((at + i) % 1009) / 1e3F - 0.5F;
        }
        if (!upload(bench, GRADIENT, at, gradient, count, status))
            return false;
        if (!upload(bench, WEIGHTS, at, weights, count, status))
            return false;
    }
    return true;
}

static bool set_up(struct bench *bench, struct status *status)
{
    bench->rule = rule_find("adamw", status);
    if (!bench->rule)
        return false;
    for (uint32_t i = 0; i < bench->rule->option_count; i++)
        bench->options[i] = bench->rule->options[i].initial;
    for (int i = 0; i < ARRAY_COUNT; i++) {
        uint64_t bytes = bench->elements * sizeof(float);
        bench->arrays[i] = bench->device->ops->allocate(bench->device, bytes, status);
        if (!bench->arrays[i])
            return false;
    }
    return fill(bench, status);
}

static void tear_down(struct bench *bench)
{
    struct device *device = bench->device;
    for (int i = 0; i < ARRAY_COUNT && bench->arrays[i]; i++)
        device->ops->release(device, bench->arrays[i], bench->elements * sizeof(float));
    device->ops->close(device);
}

static bool run_step(const struct bench *bench, uint64_t step_number, struct status *status)
{
    struct device *device = bench->device;
    struct rule_step step;
    rule_prepare(bench->rule, bench->options, (struct rule_history){.steps = step_number - 1},
                 &step);
    for (uint64_t at = 0; at < bench->elements; at += device->slice_elements) {
        uint64_t left = bench->elements - at;
        struct task task = {
            .count = left < device->slice_elements ? left : device->slice_elements,
            .sources = &(struct operand){bench->arrays[GRADIENT] + at, DTYPE_F32, true},
            .source_count = 1,
            .step = &step,
            .weights = bench->arrays[WEIGHTS] + at,
            .moments = {bench->arrays[FIRST_MOMENT] + at, bench->arrays[SECOND_MOMENT] + at},
        };
        device->ops->update(device, &task, 1, 1.0F);
    }
    return device_wait(device, device->ops->mark(device), status);
}

static bool time_passes(const struct bench *bench, uint64_t repeats, struct status *status)
{
    printf("{\"device\": \"%s\", \"seconds\": [", bench->device->description);
    for (uint64_t step = 1; step <= repeats; step++) {
        double start = now_seconds();
        if (!run_step(bench, step, status))
            return false;
        printf("%s%.9f", step > 1 ? ", " : "", now_seconds() - start);
    }
    printf("]}\n");
    return true;
}

int main(int count, char **arguments)
{
    if (count < 4 || count > 5)
        errx(2, "usage: stepwell-bench-kernel ELEMENTS THREADS REPEATS [cpu|auto|cuda:K]");
    struct bench bench = {.elements = parse_number(arguments[1], 1, MAX_MODEL_ELEMENTS)};
    uint64_t threads = parse_number(arguments[2], 1, UINT32_MAX);
    uint64_t repeats = parse_number(arguments[3], 1, MAX_STEPS);
    struct status status;
    bench.device = device_open(count > 4 ? arguments[4] : "cpu", (uint32_t)threads, &status);
    bool timed = false;
    if (bench.device && set_up(&bench, &status))
        timed = time_passes(&bench, repeats, &status);
    if (!timed)
        fprintf(stderr, "stepwell-bench-kernel: %s\n", status.message);
    if (bench.device)
        tear_down(&bench);
    return timed ? 0 : 1;
}
