/* Moves the elements of a message's payload between a link and a device. */
#pragma once

#include "common/model/shard_layout.h"
#include "common/wire/frame.h"
#include "kernels/batch.h"

/* Adds a source that lies in a received payload, and shortens the task to the elements that lie
 * together there. The payload must outlive batch_end(). */
void batch_source_payload(struct batch *batch, struct payload_reader *reader, enum dtype dtype);

/* Adds the tasks that move a payload's next `count` elements, of type `dtype`, to `sink`. */
void batch_unpack(struct batch *batch, struct payload_reader *reader, enum dtype dtype,
                  struct operand sink, uint64_t count);

/* Where a sender keeps its tensors. */
struct origin {
    struct operand (*locate)(const void *context, const struct tensor_range *range);
    const void *context;
    struct refcount *refcount; /* held for as long as the network refers to that memory */
};

/* A message's payload that the device is making. Starts zeroed. */
struct pending_payload {
    struct counted_buffer *buffer; /* NULL if there is none, or was no memory for it */
    uint64_t bytes;
    uint64_t mark;
};

/* Must come between an unfinished cargo and the next, and before the shipment is freed. */
void pending_payload_cancel(struct pending_payload *pending, struct device *device);

/* A cargo on its way into a link, a message at a time. */
struct sending {
    struct link *link;
    struct round_id round_id;
    const struct payload_layout *payload_layout;
    struct origin origin;
    struct pending_payload *ahead; /* a GPU makes it while the message before it travels */
    size_t limit;                  /* the buckets from here on are not ready to be read */
};

/* Has the device copy the buckets [first, end), in their types for the wire. */
struct pending_payload batch_pack(struct batch *batch, const struct sending *sending, size_t first,
                                  size_t end);

/* Waits for the shipment, sends `body` with it, and lets go of it. */
bool pending_payload_send(struct pending_payload pending, struct device *device,
                          const struct sending *sending, const ProtobufCMessage *body,
                          struct status *status);

/* Sends `body` with the buckets [first, end) as payload; payload_layout_message_end() gives `end`.
 * Elements that need no conversion are lent, not copied. */
bool batch_send(struct batch *batch, const struct sending *sending, const ProtobufCMessage *body,
                size_t first, size_t end, struct status *status);
