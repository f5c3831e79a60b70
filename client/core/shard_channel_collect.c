/* Collects a shard's share of the weights: those that came early, once the shard has confirmed
 * them, and then the rest from the first bucket on. A reduce's mean comes in the same way. */
#include "client/core/shard_channel.h"

#include <inttypes.h>

#include "common/base/bits.h"

void shard_channel_collect(struct shard_channel *channel, bool pull)
{
    channel->next = 0;
    channel->announced = 0;
    channel->end = channel->layout->bucket_count;
    channel->phase = channel->end > 0 ? SHARD_CHANNEL_COLLECTING : SHARD_CHANNEL_IDLE;
    if (pull && channel->phase == SHARD_CHANNEL_COLLECTING)
        frame_send(channel->link, channel->exchange->round_id, &((Wire__Pull)WIRE__PULL__INIT).base,
                   NULL);
}

bool shard_channel_has_collected(const struct shard_channel *channel, size_t count)
{
    const struct shard_layout *layout = channel->layout;
    return channel->phase == SHARD_CHANNEL_IDLE ||
           (channel->next < channel->end &&
            layout->ranges[layout->buckets[channel->next]].tensor >= count);
}

/* From the payload if there is one, or else from the region. */
static void collect_range(struct shard_channel *channel,
                          const struct payload_layout *payload_layout,
                          const struct tensor_range *range, struct payload_reader *reader)
{
    struct batch *batch = channel->exchange->batch;
    void **means = channel->exchange->means;
    void *tensor = (means ? means : channel->exchange->weights)[range->tensor];
    struct operand weights = shard_channel_locate(
        channel, range, bits_has(channel->exchange->written, range->tensor) ? tensor : NULL);
    if (!reader) {
        struct operand source = region_range(channel->region, means ? REGION_PUSH : REGION_WEIGHTS,
                                             range, payload_layout_dtype(payload_layout, range));
        if (weights.data && weights.data != source.data) {
            batch_add(batch, range->count);
            batch_source(batch, source);
            batch_sink(batch, weights);
        }
        return;
    }
    if (weights.data)
        batch_unpack(batch, reader, payload_layout_dtype(payload_layout, range), weights,
                     range->count);
    else
        payload_copy(reader, NULL,
                     range->count * dtype_bytes(payload_layout_dtype(payload_layout, range)));
}

static void collect_payload(struct shard_channel *channel,
                            const struct payload_layout *payload_layout,
                            const struct message *message)
{
    const Wire__Weights *weights = message_frame(message)->weights;
    struct tensor_ranges ranges = payload_layout_ranges(payload_layout, weights->first_bucket,
                                                        weights->first_bucket + weights->buckets);
    struct payload_reader reader = {.payload = &message->payload};
    batch_begin(channel->exchange->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++)
        if (payload_layout_has(payload_layout, range))
            collect_range(channel, payload_layout, range, &reader);
    channel->mark = batch_end(channel->exchange->batch);
}

static void collect_announced(struct shard_channel *channel,
                              const struct payload_layout *payload_layout)
{
    const struct shard_layout *layout = channel->layout;
    struct batch *batch = channel->exchange->batch;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    for (; channel->next < channel->announced && !batch_is_ample(batch); channel->next++)
        for (size_t i = layout->buckets[channel->next]; i < layout->buckets[channel->next + 1]; i++)
            if (payload_layout_has(payload_layout, &layout->ranges[i]))
                collect_range(channel, payload_layout, &layout->ranges[i], NULL);
    channel->mark = batch_end(batch);
}

/* ---- Early weights */

static bool is_early(const Wire__Frame *frame)
{
    return frame && frame->body_case == WIRE__FRAME__BODY_WEIGHTS &&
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

bool shard_channel_hold(struct shard_channel *channel, bool *active, struct status *status)
{
    const Wire__Frame *frame = link_peek(channel->link);
    if (!is_early(frame))
        return !frame || check_kind(frame, status);
    *active = true;
    const Wire__Weights *weights = frame->weights;
    bool current = round_id_equal(frame_round_id(frame), channel->exchange->round_id);
    bool called_off = weights->kind == WIRE__WEIGHTS__KIND__KIND_CALLED_OFF;
    channel->paced &= !(current && called_off);
    if (!current || called_off || weights->first_bucket != channel->held_buckets) {
        link_skip(channel->link); /* the rest of a bet that has been given up */
        return true;
    }
    /* Which tensors they should hold is not known until the decision, but their most is. */
    struct payload_layout whole = {channel->layout, .dtype = channel->exchange->dtypes.weight,
                                   .backward = true};
    size_t first = channel->held_buckets;
    if (weights->buckets == 0 || weights->buckets > channel->layout->bucket_count - first ||
        channel->link->waiting->payload.bytes >
            payload_layout_bytes(&whole, first, first + weights->buckets))
        return fail_unexpected(status, frame, "with more than the shard owns");
    channel->held_buckets += weights->buckets;
    struct message *message = link_take(channel->link);
    message->next = NULL;
    *(channel->held ? &channel->last_held->next : &channel->held) = message;
    channel->last_held = message;
    return true;
}

static void drop_oldest(struct shard_channel *channel)
{
    struct message *message = channel->held;
    channel->held = message->next;
    message_free(message);
}

void shard_channel_drop_held(struct shard_channel *channel)
{
    while (channel->held)
        drop_oldest(channel);
    channel->held_buckets = 0;
    channel->confirmed = false;
}

static bool collect_held(struct shard_channel *channel, struct status *status)
{
    const Wire__Weights *weights = message_frame(channel->held)->weights;
    struct payload_layout payload_layout =
        shard_channel_payload_layout(channel, channel->exchange->dtypes.weight, true);
    if (!payload_layout_check(&payload_layout, weights->first_bucket, weights->first_bucket,
                              weights->buckets, false, channel->held->payload.bytes, status))
        return false;
    collect_payload(channel, &payload_layout, channel->held);
    drop_oldest(channel);
    return true;
}

static bool on_confirmation(struct shard_channel *channel, uint64_t buckets, struct status *status)
{
    if (channel->announced > 0 || channel->confirmed || buckets != channel->held_buckets)
        return fail(status, CODE_INVALID,
                    "it confirms %" PRIu64 " early buckets, but sent %zu; use the same release "
                    "everywhere",
                    buckets, channel->held_buckets);
    channel->confirmed = true;
    channel->end -= buckets;
    return true;
}

/* ---- Final weights */

static bool on_weights(struct shard_channel *channel, const struct payload_layout *payload_layout,
                       struct status *status)
{
    const struct message *message = channel->link->waiting;
    const Wire__Frame *frame = message_frame(message);
    if (frame->body_case == WIRE__FRAME__BODY_MAPPED)
        return true; /* too late: gRPC was chosen */
    if (frame->body_case != WIRE__FRAME__BODY_WEIGHTS ||
        !round_id_equal(frame_round_id(frame), channel->exchange->round_id))
        return fail_unexpected(status, frame, "in place of this step's weights");
    if (frame->weights->kind == WIRE__WEIGHTS__KIND__KIND_CONFIRMATION)
        return on_confirmation(channel, frame->weights->buckets, status);
    if (!payload_layout_check(payload_layout, channel->announced, frame->weights->first_bucket,
                              frame->weights->buckets, channel->region != NULL,
                              message->payload.bytes, status))
        return false;
    shard_channel_drop_held(channel);
    channel->announced += frame->weights->buckets;
    if (!channel->region) {
        collect_payload(channel, payload_layout, message);
        channel->next = channel->announced;
    }
    return true;
}

bool shard_channel_advance_collection(struct shard_channel *channel, bool *active,
                                      struct status *status)
{
    if (channel->confirmed && channel->held) {
        *active = true;
        return collect_held(channel, status);
    }
    struct wire_dtypes dtypes = channel->exchange->dtypes;
    struct payload_layout payload_layout = shard_channel_payload_layout(
        channel, channel->exchange->means ? dtypes.gradient : dtypes.weight, false);
    if (channel->announced < channel->end && channel->link->waiting &&
        !is_early(link_peek(channel->link))) {
        if (!on_weights(channel, &payload_layout, status))
            return false;
        link_skip(channel->link);
        *active = true;
    }
    if (channel->next < channel->announced) {
        collect_announced(channel, &payload_layout);
        *active = true;
    }
    if (channel->next < channel->end || channel->held)
        return true;
    *active = true;
    return shard_channel_settle(channel, status);
}
