/* Moves the elements of a message's payload between a link and a device. */
#pragma once

#include "common/model/payload_layout.h"
#include "common/wire/frame.h"
#include "kernels/batch.h"

/* Gives the batch's current task a source that lies in a received payload, and shortens the task to
 * the elements that are contiguous there. The payload must outlive batch_end(). */
void batch_source_payload(struct batch *batch, struct payload_reader *reader, enum dtype dtype);

/* Adds the tasks that move a payload's next `count` elements, of type `dtype`, to `sink`. */
void batch_unpack(struct batch *batch, struct payload_reader *reader, enum dtype dtype,
                  struct operand sink, uint64_t count);

/* Says where in memory a sender keeps each range of its tensors. */
struct payload_origin {
    struct operand (*locate)(const void *context, const struct tensor_range *range);
    const void *context;
    struct refcount *refcount; /* held for as long as the network refers to that memory */
};

/* A payload that the device has been asked to pack, and may still be writing. It starts zeroed. */
struct pending_payload {
    struct counted_buffer *buffer; /* NULL if there is none, or was no memory for it */
    uint64_t bytes;
    uint64_t mark; /* the buffer is complete once the device has reached this */
};

/* Waits until the device has finished with the buffer, if there is one, and releases it. A sender
 * must call this if it gives up before its last message: both before it sends anything else, and
 * before its `pending_payload` is freed. */
void pending_payload_cancel(struct pending_payload *pending, struct device *device);

/* What is needed to send the buckets of a payload layout down a link, a message at a time. */
struct payload_sender {
    struct link *link;
    struct round_id round_id;
    const struct payload_layout *layout;
    struct payload_origin origin;
    /* The next message's payload, which a GPU packs while the present message travels. */
    struct pending_payload *ahead;
    size_t limit; /* the buckets from here on are not ready to be read */
};

/* Queues work on the device that copies the buckets [first, end) into a new buffer, in their types
 * for the wire. A range that the origin locates at NULL becomes zeros. */
struct pending_payload batch_pack(struct batch *batch, const struct payload_sender *sending,
                                  size_t first, size_t end);

/* Waits until the device has packed the payload, sends `body` with it, and releases its buffer. */
bool pending_payload_send(struct pending_payload pending, struct device *device,
                          const struct payload_sender *sending, const ProtobufCMessage *body,
                          struct status *status);

/* Sends `body` with the buckets [first, end) as its payload, where `end` comes from
 * payload_layout_message_end(). Elements in host memory that need no conversion are sent from where
 * they lie, with no copy. */
bool batch_send(struct batch *batch, const struct payload_sender *sending,
                const ProtobufCMessage *body, size_t first, size_t end, struct status *status);
