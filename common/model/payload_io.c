#include "common/model/payload_io.h"

void batch_source_payload(struct batch *batch, struct payload_reader *reader, enum dtype dtype)
{
    struct task *task = &batch->tasks[batch->task_count - 1];
    struct operand source = {.dtype = dtype};
    uint64_t count = payload_borrow(reader, dtype_bytes(dtype), task->count, &source.data);
    if (count == 0) {
        /* The next element is split between two parts, so it gets a task of its own. */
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

/* Sends the ranges from where they lie. Returns false, having sent nothing, if any of them needs
 * conversion or is in memory that the host cannot address. */
static bool send_in_place(const struct device *device, const struct payload_sender *sending,
                          const ProtobufCMessage *body, size_t first, size_t end)
{
    const struct payload_layout *layout = sending->layout;
    const struct payload_origin *origin = &sending->origin;
    struct iovec parts[MAX_MESSAGE_RANGES];
    struct payload payload = {parts, 0, payload_layout_bytes(layout, first, end), origin->refcount};
    struct tensor_ranges ranges = payload_layout_ranges(layout, first, end);
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!payload_layout_has(layout, range))
            continue;
        struct operand source = origin->locate(origin->context, range);
        if (source.dtype != payload_layout_dtype(layout, range) ||
            (source.on_device && !device->host_memory))
            return false;
        parts[payload.count++] =
            (struct iovec){source.data, range->count * dtype_bytes(source.dtype)};
    }
    frame_send(sending->link, sending->round_id, body, &payload);
    return true;
}

struct pending_payload batch_pack(struct batch *batch, const struct payload_sender *sending,
                                  size_t first, size_t end)
{
    const struct payload_layout *layout = sending->layout;
    uint64_t bytes = payload_layout_bytes(layout, first, end);
    struct counted_buffer *buffer = counted_buffer_new(bytes);
    if (!buffer)
        return (struct pending_payload){0};
    void *to = buffer->bytes;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    struct tensor_ranges ranges = payload_layout_ranges(layout, first, end);
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!payload_layout_has(layout, range))
            continue;
        struct operand sink = {to, payload_layout_dtype(layout, range), false};
        struct operand source = sending->origin.locate(sending->origin.context, range);
        batch_add(batch, range->count);
        if (source.data)
            batch_source(batch, source);
        batch_sink(batch, sink);
        to = operand_at(sink, range->count).data;
    }
    return (struct pending_payload){buffer, bytes, batch_end(batch)};
}

void pending_payload_cancel(struct pending_payload *pending, struct device *device)
{
    struct status ignored;
    if (!pending->buffer)
        return;
    device_wait(device, pending->mark, &ignored);
    refcount_release(&pending->buffer->refcount);
    *pending = (struct pending_payload){0};
}

bool pending_payload_send(struct pending_payload pending, struct device *device,
                          const struct payload_sender *sending, const ProtobufCMessage *body,
                          struct status *status)
{
    if (!pending.buffer)
        return fail_memory(status);
    if (!device_wait(device, pending.mark, status)) {
        refcount_release(&pending.buffer->refcount);
        return false;
    }
    frame_send_buffer(sending->link, sending->round_id, body, pending.buffer, pending.bytes);
    return true;
}

bool batch_send(struct batch *batch, const struct payload_sender *sending,
                const ProtobufCMessage *body, size_t first, size_t end, struct status *status)
{
    /* If more buckets have become ready since, this message is longer than the one packed ahead. */
    if (sending->ahead->buffer &&
        sending->ahead->bytes != payload_layout_bytes(sending->layout, first, end))
        pending_payload_cancel(sending->ahead, batch->device);
    struct pending_payload pending = *sending->ahead;
    if (!pending.buffer) {
        if (send_in_place(batch->device, sending, body, first, end))
            return true;
        pending = batch_pack(batch, sending, first, end);
    }
    *sending->ahead = (struct pending_payload){0};
    if (pending.buffer && !batch->device->host_memory && end < sending->limit) {
        size_t next_first = end;
        size_t next_end = payload_layout_message_end(sending->layout, next_first, sending->limit);
        *sending->ahead = batch_pack(batch, sending, next_first, next_end);
    }
    return pending_payload_send(pending, batch->device, sending, body, status);
}
