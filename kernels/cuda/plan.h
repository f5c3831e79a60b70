/* Turns a call's tasks into launches. A call takes one launch, unless its host operands overflow
 * the queue's staging area. The GPU must be current. */
#pragma once

#include "kernels/cuda/pins.h"
#include "kernels/cuda/queue.h"
#include "kernels/device.h"

enum {
    MAX_SEGMENTS = 2048,
    MAX_LAUNCH_RANGES = 1 << 16,
};

/* One of a device's three operations on tasks, and what it was called with. */
struct gpu_call {
    enum kernel kernel;
    const struct task *tasks;
    size_t task_count;
    float scale;
    enum norm_kind norm_kind;
    struct norm *norm;
};

struct planner {
    struct launch_queue *queue;
    struct pins *pins;
    struct segment segments[MAX_SEGMENTS]; /* of the launch being built */
};

void plan_call(struct planner *planner, const struct gpu_call *call);

/* Makes one launch for each MAX_LAUNCH_RANGES ranges, whatever their lengths. */
void plan_checksums(struct launch_queue *queue, const struct byte_range *ranges, size_t count,
                    uint64_t *checksums);
