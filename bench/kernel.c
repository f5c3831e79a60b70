/* Times the CPU's AdamW pass, from one float32 gradient and with no sink, as a shard would call it.
 * Prints one line of JSON. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "common/limits.h"
#include "kernels/device.h"

enum array {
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

static bool parse_count(const char *text, uint64_t most, uint64_t *count)
{
    char *end;
    errno = 0;
    *count = strtoull(text, &end, 10);
    return errno == 0 && *end == '\0' && *count >= 1 && *count <= most;
}

static double now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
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
    for (uint64_t i = 0; i < bench->elements; i++) {
        bench->arrays[GRADIENT][i] = (float)(i % 2001) / 1e5F - 0.01F;
        bench->arrays[WEIGHTS][i] = (float)(i % 1009) / 1e3F - 0.5F;
    }
    return true;
}

static void tear_down(struct bench *bench)
{
    struct device *device = bench->device;
    for (int i = 0; i < ARRAY_COUNT && bench->arrays[i]; i++)
        device->ops->release(device, bench->arrays[i], bench->elements * sizeof(float));
    device->ops->close(device);
}

static double time_step(const struct bench *bench, uint64_t step_number)
{
    struct device *device = bench->device;
    double start = now_seconds();
    struct rule_step step;
    rule_prepare(bench->rule, bench->options, step_number, step_number > 1 ? 2 : 0, &step);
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
    return now_seconds() - start;
}

static void report(const struct bench *bench, uint64_t repeats)
{
    printf("{\"device\": \"%s\", \"seconds\": [", bench->device->description);
    for (uint64_t step = 1; step <= repeats; step++)
        printf("%s%.9f", step > 1 ? ", " : "", time_step(bench, step));
    printf("]}\n");
}

int main(int count, char **arguments)
{
    struct bench bench = {0};
    uint64_t threads;
    uint64_t repeats;
    if (count != 4 || !parse_count(arguments[1], MAX_MODEL_ELEMENTS, &bench.elements) ||
        !parse_count(arguments[2], UINT32_MAX, &threads) ||
        !parse_count(arguments[3], UINT32_MAX, &repeats)) {
        fprintf(stderr, "usage: stepwell-bench-kernel ELEMENTS THREADS REPEATS (each 1 or more)\n");
        return 2;
    }
    struct status status;
    bench.device = device_open("cpu", (uint32_t)threads, &status);
    bool ready = bench.device && set_up(&bench, &status);
    if (ready)
        report(&bench, repeats);
    else
        fprintf(stderr, "stepwell-bench-kernel: %s\n", status.message);
    if (bench.device)
        tear_down(&bench);
    return ready ? 0 : 1;
}
