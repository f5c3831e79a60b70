/* Collects a shard's part of the weights. Any early weights come first, once the shard has
 * confirmed them, and then the rest from the first bucket on. A reduce's mean arrives in the same
 * way.
 *
 * Differences are applied to a copy of the caller's weights, and only a result with the right
 * checksum is written back. Otherwise the shard is asked for those weights whole. */
#include <inttypes.h>

#include "client/core/shard_channel_internal.h"
#include "common/base/bits.h"
#include "common/model/payload_difference.h"

void shard_channel_collect(struct shard_channel *channel, bool pull)
{
    channel->next = 0;
    channel->announced = 0;
    channel->refused = false;
    channel->owes_acknowledgement = false;
    channel->end = channel->layout->bucket_count;
    channel->phase = channel->end > 0 ? SHARD_CHANNEL_COLLECTING : SHARD_CHANNEL_IDLE;
    if (pull && channel->phase == SHARD_CHANNEL_COLLECTING) {
        Wire__Pull request = WIRE__PULL__INIT;
        frame_send(channel->link, channel->exchange->round_id, &request.base, NULL);
    }
}

bool shard_channel_has_collected(const struct shard_channel *channel, size_t count)
{
    const struct shard_layout *layout = channel->layout;
    return channel->phase == SHARD_CHANNEL_IDLE ||
           (channel->next < channel->end &&
            layout->ranges[layout->buckets[channel->next]].tensor >= count);
}

/* ---- Copying into the caller's memory */

/* Returns where a range is collected into. Its `data` is NULL if the range is not to be written. */
static struct operand locate_collected(const struct shard_channel *channel,
                                       const struct tensor_range *range)
{
    const struct exchange *exchange = channel->exchange;
    void **tensors = exchange->means ? exchange->means : exchange->weights;
    void *tensor = bits_has(exchange->written, range->tensor) ? tensors[range->tensor] : NULL;
    return shard_channel_locate(channel, range, tensor);
}

/* Copies the buckets [first, end) from a whole payload, whose size has been checked. */
static void collect_from_payload(struct shard_channel *channel,
                                 const struct payload_layout *payloads, size_t first, size_t end,
                                 const struct payload *payload)
{
    struct tensor_ranges ranges = payload_layout_ranges(payloads, first, end);
    struct payload_reader reader = {.payload = payload};
    struct batch *batch = channel->exchange->batch;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!payload_layout_has(payloads, range))
            continue;
        enum dtype dtype = payload_layout_dtype(payloads, range);
        struct operand sink = locate_collected(channel, range);
        if (sink.data)
            batch_unpack(batch, &reader, dtype, sink, range->count);
        else
            payload_copy(&reader, NULL, range->count * dtype_bytes(dtype));
    }
    channel->mark = batch_end(batch);
}

/* Returns where a range lies in the caller's weights, if any. `context` is the exchange. */
static struct operand locate_held(const void *context, const struct tensor_range *range)
{
    const struct exchange *exchange = context;
    const void *tensor = exchange->weights[range->tensor];
    return tensor ? exchange_range(exchange, range, tensor) : (struct operand){0};
}

/* Collects the buckets [first, end) from their differences. Returns false, having written nothing,
 * if those do not apply. A device that has broken is reported when the collection ends. */
static bool collect_from_differences(struct shard_channel *channel,
                                     const struct payload_layout *payloads, size_t first,
                                     size_t end, const struct payload *payload)
{
    struct exchange *exchange = channel->exchange;
    struct payload_origin held = {locate_held, exchange, NULL};
    struct pending_payload values =
        payload_difference_pack_base(exchange->batch, payloads, held, first, end);
    bool ok = values.buffer && payload_difference_apply(&exchange->codec, payloads, first, end,
                                                        payload, values.buffer->bytes);
    if (ok) {
        struct iovec part = {values.buffer->bytes, values.bytes};
        collect_from_payload(channel, payloads, first, end,
                             &(struct payload){&part, 1, values.bytes, NULL});
    }
    pending_payload_cancel(&values, exchange->batch->device);
    return ok;
}

/* Checks that a message has the buckets from `next` on, and collects any payload that it has. */
static bool collect_from_message(struct shard_channel *channel,
                                 const struct payload_layout *payloads, size_t next,
                                 const struct message *message, struct status *status)
{
    const Wire__Weights *weights = message_frame(message)->weights;
    size_t first = weights->first_bucket;
    size_t end = first + weights->buckets;
    if (!weights->differences) {
        if (!payload_layout_check(payloads, next, first, weights->buckets, channel->region != NULL,
                                  message->payload.bytes, status))
            return false;
        if (!channel->region && !channel->refused)
            collect_from_payload(channel, payloads, first, end, &message->payload);
        return true;
    }
    if (channel->region || channel->exchange->means || !channel->owes_acknowledgement)
        return fail_unexpected(status, message_frame(message), "with differences out of place");
    if (!payload_layout_check_buckets(payloads, next, first, weights->buckets, status))
        return false;
    if (!channel->refused)
        channel->refused =
            !collect_from_differences(channel, payloads, first, end, &message->payload);
    return true;
}

/* Copies one batch of the buckets that the shard has written to the region. */
static void collect_from_region(struct shard_channel *channel,
                                const struct payload_layout *payloads)
{
    const struct shard_layout *layout = channel->layout;
    const struct exchange *exchange = channel->exchange;
    struct batch *batch = exchange->batch;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    for (; channel->next < channel->announced && !batch_fills_slice(batch); channel->next++) {
        size_t end = layout->buckets[channel->next + 1];
        for (size_t i = layout->buckets[channel->next]; i < end; i++) {
            const struct tensor_range *range = &layout->ranges[i];
            if (!payload_layout_has(payloads, range))
                continue;
            /* The shard writes a mean over the gradient that was pushed. */
            struct operand source =
                region_range(channel->region, exchange->means ? REGION_PUSH : REGION_WEIGHTS, range,
                             payload_layout_dtype(payloads, range));
            struct operand sink = locate_collected(channel, range);
            /* A model that lives in the region needs no copy. */
            if (!sink.data || sink.data == source.data)
                continue;
            batch_add(batch, range->count);
            batch_source(batch, source);
            batch_sink(batch, sink);
        }
    }
    channel->mark = batch_end(batch);
}

/* ---- Early weights */

static bool is_about_early_weights(const Wire__Frame *frame)
{
    return frame->body_case == WIRE__FRAME__BODY_WEIGHTS &&
           (frame->weights->kind == WIRE__WEIGHTS__KIND__KIND_EARLY ||
            frame->weights->kind == WIRE__WEIGHTS__KIND__KIND_CALLED_OFF);
}

static bool check_kind(const Wire__Frame *frame, struct status *status)
{
    if (frame->body_case != WIRE__FRAME__BODY_WEIGHTS ||
        protobuf_c_enum_descriptor_get_value(&wire__weights__kind__descriptor,
                                             (int)frame->weights->kind))
        return true;
    return fail_unexpected(status, frame, "of an unknown kind");
}

bool shard_channel_poll_early_weights(struct shard_channel *channel, bool *active,
                                      struct status *status)
{
    const Wire__Frame *frame = link_peek(channel->link);
    if (!frame)
        return true;
    if (!is_about_early_weights(frame))
        return check_kind(frame, status);
    *active = true;
    const Wire__Weights *weights = frame->weights;
    bool current = round_id_equal(frame_round_id(frame), channel->exchange->round_id);
    bool called_off = weights->kind == WIRE__WEIGHTS__KIND__KIND_CALLED_OFF;
    if (current && called_off)
        channel->paced = false;
    if (!current || called_off || weights->first_bucket != channel->early_buckets) {
        /* The shard or the trainer has given these early weights up. */
        link_skip(channel->link);
        return true;
    }

    /* Only the decision says which tensors the payload should hold. Until then it is checked
     * against the most that it could take with all of them, which bounds the memory in use. */
    struct payload_layout whole = {channel->layout, .dtype = channel->exchange->dtypes.weight,
                                   .backward = true};
    size_t first = channel->early_buckets;
    if (weights->buckets == 0 || weights->buckets > channel->layout->bucket_count - first ||
        channel->link->waiting->payload.bytes >
            payload_difference_bound(&whole, first, first + weights->buckets))
        return fail_unexpected(status, frame, "with more than the shard owns");

    channel->early_buckets += weights->buckets;
    struct message *message = link_take(channel->link);
    message->next = NULL;
    if (channel->early_weights)
        channel->last_early_weights->next = message;
    else
        channel->early_weights = message;
    channel->last_early_weights = message;
    return true;
}

static void drop_oldest_early_weights(struct shard_channel *channel)
{
    struct message *message = channel->early_weights;
    channel->early_weights = message->next;
    message_free(message);
}

void shard_channel_drop_early_weights(struct shard_channel *channel)
{
    while (channel->early_weights)
        drop_oldest_early_weights(channel);
    channel->early_buckets = 0;
    channel->early_confirmed = false;
}

static bool collect_oldest_early_weights(struct shard_channel *channel, struct status *status)
{
    const Wire__Weights *weights = message_frame(channel->early_weights)->weights;
    struct payload_layout payloads =
        shard_channel_payload_layout(channel, channel->exchange->dtypes.weight, true);
    if (!collect_from_message(channel, &payloads, weights->first_bucket, channel->early_weights,
                              status))
        return false;
    drop_oldest_early_weights(channel);
    return true;
}

/* Accepts the early weights. They are the shard's last buckets, so the final ones stop short. */
static bool on_confirmation(struct shard_channel *channel, uint64_t buckets, struct status *status)
{
    if (channel->announced > 0 || channel->early_confirmed || buckets != channel->early_buckets)
        return fail(status, CODE_INVALID,
                    "it confirms %" PRIu64 " early buckets, but sent %zu; use the same release "
                    "everywhere",
                    buckets, channel->early_buckets);
    channel->early_confirmed = true;
    channel->end -= buckets;
    return true;
}

/* ---- Final weights */

static bool on_weights(struct shard_channel *channel, const struct payload_layout *payloads,
                       struct status *status)
{
    const struct message *message = channel->link->waiting;
    const Wire__Frame *frame = message_frame(message);
    if (frame->body_case == WIRE__FRAME__BODY_MAPPED)
        return true; /* It came too late, and the channel has chosen gRPC. */
    if (frame->body_case != WIRE__FRAME__BODY_WEIGHTS ||
        !round_id_equal(frame_round_id(frame), channel->exchange->round_id))
        return fail_unexpected(status, frame, "in place of this step's weights");
    channel->owes_acknowledgement |= frame->weights->acknowledge;
    if (frame->weights->kind == WIRE__WEIGHTS__KIND__KIND_CONFIRMATION)
        return on_confirmation(channel, frame->weights->buckets, status);
    /* Confirmed early weights have all been collected by now, so any that are left were wrong. */
    shard_channel_drop_early_weights(channel);
    if (!collect_from_message(channel, payloads, channel->announced, message, status))
        return false;
    channel->announced += frame->weights->buckets;
    if (!channel->region && !channel->refused)
        channel->next = channel->announced;
    return true;
}

/* Tells the shard that all its messages have been read. If a difference was refused, the collection
 * starts again from the first bucket that it lacks. */
static void acknowledge(struct shard_channel *channel)
{
    Wire__Acknowledgement acknowledgement = WIRE__ACKNOWLEDGEMENT__INIT;
    if (channel->refused) {
        acknowledgement.refused = true;
        acknowledgement.first_bucket = channel->next;
        channel->announced = channel->next;
        channel->end = channel->layout->bucket_count;
    }
    frame_send(channel->link, channel->exchange->round_id, &acknowledgement.base, NULL);
    channel->refused = false;
    channel->owes_acknowledgement = false;
}

bool shard_channel_poll_collect(struct shard_channel *channel, bool *active, struct status *status)
{
    if (channel->early_confirmed && channel->early_weights) {
        *active = true;
        return collect_oldest_early_weights(channel, status);
    }
    struct wire_dtypes dtypes = channel->exchange->dtypes;
    struct payload_layout payloads = shard_channel_payload_layout(
        channel, channel->exchange->means ? dtypes.gradient : dtypes.weight, false);
    if (channel->announced < channel->end && channel->link->waiting &&
        !is_about_early_weights(link_peek(channel->link))) {
        if (!on_weights(channel, &payloads, status))
            return false;
        link_skip(channel->link);
        *active = true;
    }
    if (channel->region && channel->next < channel->announced) {
        collect_from_region(channel, &payloads);
        *active = true;
    }
    if (channel->owes_acknowledgement && channel->announced >= channel->end &&
        !channel->early_weights) {
        acknowledge(channel);
        *active = true;
    }
    if (channel->next < channel->end || channel->early_weights)
        return true;
    *active = true;
    return shard_channel_poll_device(channel, status);
}
