/* A batch gathers tasks, so that a device gets many in one call, with no allocation. A full batch
 * is sent to the device by itself, so there is no limit on the tasks between batch_begin() and
 * batch_end(). */
#pragma once

#include "common/base/limits.h"
#include "kernels/device.h"

enum {
    BATCH_TASKS = 2048,
    BATCH_OPERANDS = 8 * BATCH_TASKS,
};

/* Which of the device's operations to call, and with what. */
struct operation {
    enum {
        OPERATION_COMBINE,
        OPERATION_MEASURE,
        OPERATION_UPDATE,
    } kind;
    enum norm_kind norm_kind;
    struct norm *norm;
    float scale;
};

struct batch {
    struct device *device;
    struct operation operation;
    uint64_t elements; /* added since batch_begin() */
    size_t task_count;
    size_t operand_count;
    struct task tasks[BATCH_TASKS];
    struct operand operands[BATCH_OPERANDS];
    float source_weights[BATCH_OPERANDS]; /* by operand */
    /* By task: room for a copy of an element that is split between two parts of a payload. */
    uint64_t split_elements[BATCH_TASKS];
};

/* Returns a batch for the caller to free with free(), or NULL if out of memory. A batch is large
 * and mostly unused, so it is not zeroed. */
struct batch *batch_new(struct device *device);

void batch_begin(struct batch *batch, struct operation operation);

/* Starts a task. Give it its sources, then its sinks: at most MAX_TRAINERS + 2 of each. */
struct task *batch_add(struct batch *batch, uint64_t count);
void batch_source(struct batch *batch, struct operand source);
void batch_sink(struct batch *batch, struct operand sink);

/* Gives the newest source a weight. The task's other sources have a weight of 1 unless they too are
 * given one. */
void batch_weigh_source(struct batch *batch, float weight);

/* Returns whether the batch holds enough work that the core should attend to its peers before it
 * adds more. */
static inline bool batch_fills_slice(const struct batch *batch)
{
    return batch->elements >= batch->device->slice_elements;
}

/* Queues what is left, and returns a mark for it all. */
uint64_t batch_end(struct batch *batch);

/* Waits until the device has reached the mark. Returns false if the device broke. */
static inline bool device_wait(struct device *device, uint64_t mark, struct status *status)
{
    return device->ops->progress(device, mark, true, status) == DEVICE_REACHED;
}

/* Copies or converts one run of elements, and waits for it. */
bool device_copy(struct device *device, struct operand to, struct operand from, uint64_t count,
                 struct status *status);

/* Writes a checksum of each range of the device's memory, and waits for them. */
bool device_checksums(struct device *device, const struct byte_range *ranges, size_t count,
                      uint64_t *checksums, struct status *status);

static inline struct operand operand_at(struct operand operand, uint64_t element)
{
    operand.data = (char *)operand.data + element * dtype_bytes(operand.dtype);
    return operand;
}
