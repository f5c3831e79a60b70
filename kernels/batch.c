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
    batch->operands[batch->operand_count++] = source;
    task->source_count++;
    task->sinks++;
}

void batch_sink(struct batch *batch, struct operand sink)
{
    batch->operands[batch->operand_count++] = sink;
    batch->tasks[batch->task_count - 1].sink_count++;
}

void batch_source_payload(struct batch *batch, struct payload_reader *reader, enum dtype dtype)
{
    struct task *task = &batch->tasks[batch->task_count - 1];
    struct operand source = {.dtype = dtype};
    uint64_t count = payload_borrow(reader, dtype_bytes(dtype), task->count, &source.data);
    if (count == 0) {
        count = 1;
        source.data = &batch->split_elements[batch->task_count - 1];
        payload_copy(reader, source.data, dtype_bytes(dtype));
    }
    batch->elements -= task->count - count;
    task->count = count;
    batch_source(batch, source);
}

void batch_unpack(struct batch *batch, struct payload_reader *reader, enum dtype dtype,
                  struct operand sink, uint64_t count)
{
    for (uint64_t offset = 0; offset < count;) {
        struct task *task = batch_add(batch, count - offset);
        batch_source_payload(batch, reader, dtype);
        batch_sink(batch, operand_at(sink, offset));
        offset += task->count;
    }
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

/* Sends the pieces from where they lie. False if any cannot go as it is. */
static bool lend(const struct device *device, const struct sending *sending,
                 const ProtobufCMessage *body, size_t first, size_t end)
{
    const struct cargo *cargo = sending->cargo;
    const struct origin *origin = &sending->origin;
    struct iovec parts[MAX_MESSAGE_PIECES];
    struct payload payload = {parts, 0, cargo_bytes(cargo, first, end), origin->loan};
    struct pieces pieces = cargo_pieces(cargo, first, end);
    for (const struct piece *piece = pieces.begin; piece < pieces.end; piece++) {
        if (!cargo_has(cargo, piece))
            continue;
        struct operand source = origin->locate(origin->context, piece);
        if (source.dtype != cargo_dtype(cargo, piece) || (source.on_device && !device->host_memory))
            return false;
        parts[payload.count++] =
            (struct iovec){source.data, piece->count * dtype_bytes(source.dtype)};
    }
    frame_send(sending->link, sending->stamp, body, &payload);
    return true;
}

struct shipment batch_pack(struct batch *batch, const struct sending *sending, size_t first,
                           size_t end)
{
    const struct cargo *cargo = sending->cargo;
    uint64_t bytes = cargo_bytes(cargo, first, end);
    struct parcel *parcel = parcel_new(bytes);
    if (!parcel)
        return (struct shipment){0};
    void *to = parcel->bytes;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    struct pieces pieces = cargo_pieces(cargo, first, end);
    for (const struct piece *piece = pieces.begin; piece < pieces.end; piece++) {
        if (!cargo_has(cargo, piece))
            continue;
        struct operand sink = {to, cargo_dtype(cargo, piece), false};
        batch_add(batch, piece->count);
        batch_source(batch, sending->origin.locate(sending->origin.context, piece));
        batch_sink(batch, sink);
        to = operand_at(sink, piece->count).data;
    }
    return (struct shipment){parcel, bytes, batch_end(batch)};
}

void shipment_cancel(struct shipment *shipment, struct device *device)
{
    struct status ignored;
    if (!shipment->parcel)
        return;
    device_wait(device, shipment->mark, &ignored);
    loan_drop(&shipment->parcel->loan);
    *shipment = (struct shipment){0};
}

bool shipment_send(struct shipment shipment, struct device *device, const struct sending *sending,
                   const ProtobufCMessage *body, struct status *status)
{
    if (!shipment.parcel)
        return fail_memory(status);
    bool ok = device_wait(device, shipment.mark, status);
    struct iovec part = {shipment.parcel->bytes, shipment.bytes};
    if (ok)
        frame_send(sending->link, sending->stamp, body,
                   &(struct payload){&part, 1, part.iov_len, &shipment.parcel->loan});
    loan_drop(&shipment.parcel->loan);
    return ok;
}

bool batch_send(struct batch *batch, const struct sending *sending, const ProtobufCMessage *body,
                size_t first, size_t end, struct status *status)
{
    struct shipment shipment = *sending->ahead;
    if (!shipment.parcel && lend(batch->device, sending, body, first, end))
        return true;
    if (!shipment.parcel)
        shipment = batch_pack(batch, sending, first, end);
    *sending->ahead = (struct shipment){0};
    if (shipment.parcel && !batch->device->host_memory && end < sending->limit)
        *sending->ahead =
            batch_pack(batch, sending, end, cargo_message_end(sending->cargo, end, sending->limit));
    return shipment_send(shipment, batch->device, sending, body, status);
}
