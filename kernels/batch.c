#include "kernels/batch.h"

#include <stdlib.h>

enum {
    MAX_TASK_OPERANDS = 2 * (MAX_TRAINERS + 2)
};

struct batch *batch_new(struct device *device)
{
    struct batch *batch = malloc(sizeof *batch);
    if (batch)
        batch->device = device;
    return batch;
}

void batch_begin(struct batch *batch, struct operation operation)
{
    batch->operation = operation;
    batch->elements = 0;
    batch->task_count = 0;
    batch->operand_count = 0;
}

static void flush(struct batch *batch)
{
    struct device *device = batch->device;
    const struct operation *operation = &batch->operation;
    if (batch->task_count == 0)
        return;
    switch (operation->kind) {
    case OPERATION_COMBINE:
        device->ops->combine(device, batch->tasks, batch->task_count);
        break;
    case OPERATION_MEASURE:
        device->ops->measure(device, batch->tasks, batch->task_count, operation->norm_kind,
                             operation->norm);
        break;
    case OPERATION_UPDATE:
        device->ops->update(device, batch->tasks, batch->task_count, operation->scale);
        break;
    }
    batch->task_count = 0;
    batch->operand_count = 0;
}

struct task *batch_add(struct batch *batch, uint64_t count)
{
    if (batch->task_count == BATCH_TASKS ||
        batch->operand_count + MAX_TASK_OPERANDS > BATCH_OPERANDS)
        flush(batch);
    struct task *task = &batch->tasks[batch->task_count++];
    const struct operand *next = &batch->operands[batch->operand_count];
    *task = (struct task){.count = count, .sources = next, .sinks = next};
    batch->elements += count;
    return task;
}

void batch_source(struct batch *batch, struct operand source)
{
    struct task *task = &batch->tasks[batch->task_count - 1];
    batch->source_weights[batch->operand_count] = 1;
    batch->operands[batch->operand_count++] = source;
    task->source_count++;
    task->sinks++;
}

void batch_weigh_source(struct batch *batch, float weight)
{
    struct task *task = &batch->tasks[batch->task_count - 1];
    float *weights = &batch->source_weights[task->sources - batch->operands];
    weights[task->source_count - 1] = weight;
    task->source_weights = weights;
}

void batch_sink(struct batch *batch, struct operand sink)
{
    batch->operands[batch->operand_count++] = sink;
    batch->tasks[batch->task_count - 1].sink_count++;
}

uint64_t batch_end(struct batch *batch)
{
    flush(batch);
    return batch->device->ops->mark(batch->device);
}

bool device_copy(struct device *device, struct operand to, struct operand from, uint64_t count,
                 struct status *status)
{
    struct task task = {
        .count = count, .sources = &from, .source_count = 1, .sinks = &to, .sink_count = 1};
    device->ops->combine(device, &task, 1);
    return device_wait(device, device->ops->mark(device), status);
}

bool device_checksums(struct device *device, const struct byte_range *ranges, size_t count,
                      uint64_t *checksums, struct status *status)
{
    device->ops->checksum(device, ranges, count, checksums);
    return device_wait(device, device->ops->mark(device), status);
}
