/* Pushes a shard's share of the gradient, from its last bucket to its first. */
#include "client/core/shard_channel.h"

#include "client/core/team.h"
#include "common/base/bits.h"
#include "common/base/checksum.h"

enum {
    /* At a time: few enough that their copy stays in a cache. */
    CHECKED_BUCKETS = 2,
    /* One on its way out, one being summed, and one on its way back. */
    PACED_MESSAGES = 3,
};

static struct payload_layout payload_layout_of(const struct shard_channel *channel)
{
    const struct exchange *exchange = channel->exchange;
    return shard_channel_payload_layout(
        channel, exchange->assign ? DTYPE_NONE : exchange->dtypes.gradient, true);
}

static bool is_gradient(const struct exchange *exchange, const struct tensor_range *range)
{
    return !exchange->assign && !exchange_is_buffer(exchange, range);
}

static struct operand locate_pushed(const void *context, const struct tensor_range *range)
{
    const struct shard_channel *channel = context;
    const struct exchange *exchange = channel->exchange;
    return shard_channel_locate(channel, range,
                                is_gradient(exchange, range) ? exchange->gradients[range->tensor]
                                                             : exchange->weights[range->tensor]);
}

static struct sending sending_of(struct shard_channel *channel,
                                 const struct payload_layout *payload_layout)
{
    const struct exchange *exchange = channel->exchange;
    return (struct sending){channel->link,   exchange->round_id,
                            payload_layout,  {locate_pushed, channel, exchange->refcount},
                            &channel->ahead, channel->end};
}

void shard_channel_push(struct shard_channel *channel)
{
    shard_channel_drop_held(channel);
    channel->next = channel->unchecked = 0;
    channel->end = channel->layout->bucket_count;
    channel->checksum = 0;
    channel->nonfinite = channel->early_push = false;
    channel->paced = channel->exchange->expected_plan && !channel->region;
    channel->phase = channel->end > 0 ? SHARD_CHANNEL_PUSHING : SHARD_CHANNEL_IDLE;
}

/* ---- Guessing */

void shard_channel_push_early(struct shard_channel *channel)
{
    shard_channel_push(channel);
    channel->early_push = true;
    channel->end = 0;
}

/* A region is left until the step: comparing a guess there would cost as much as making it. */
void shard_channel_release(struct shard_channel *channel, size_t first_tensor)
{
    struct payload_layout payload_layout = payload_layout_of(channel);
    for (; !channel->region && channel->end < channel->layout->bucket_count; channel->end++)
        if (payload_layout_ranges(&payload_layout, channel->end, channel->end + 1).begin->tensor <
            first_tensor)
            return;
}

void shard_channel_stop_early_push(struct shard_channel *channel)
{
    channel->early_push = false;
    channel->end = channel->layout->bucket_count;
}

/* Packs the buckets and folds them into the checksum, from which the same bytes take themselves out
 * again however they are cut into messages. It is of the copy, so it is of just what is sent. */
static struct pending_payload pack_early_push(struct shard_channel *channel,
                                              const struct sending *sending, size_t first,
                                              size_t end)
{
    const struct payload_layout *payload_layout = sending->payload_layout;
    struct pending_payload pending = batch_pack(channel->exchange->batch, sending, first, end);
    const unsigned char *bytes = pending.buffer ? pending.buffer->bytes : NULL;
    for (size_t bucket = end; bytes && bucket-- > first;) {
        uint64_t size = payload_layout_bytes(payload_layout, bucket, bucket + 1);
        channel->checksum ^= XXH3_64bits_withSeed(bytes, size, bucket);
        bytes += size;
    }
    return pending;
}

bool shard_channel_check_early_push(struct shard_channel *channel, struct status *status)
{
    if (channel->unchecked == 0)
        return true;
    struct payload_layout payload_layout = payload_layout_of(channel);
    struct sending sending = sending_of(channel, &payload_layout);
    size_t end = channel->unchecked;
    channel->unchecked -= end < CHECKED_BUCKETS ? end : CHECKED_BUCKETS;
    struct pending_payload pending = pack_early_push(channel, &sending, channel->unchecked, end);
    if (!pending.buffer)
        return fail_memory(status);
    pending_payload_cancel(&pending, channel->exchange->batch->device);
    return true;
}

/* ---- Sending */

/* `expected_plan` is room for the Push to point to. */
static Wire__Push new_push(const struct shard_channel *channel, size_t first,
                           Wire__Ready *expected_plan)
{
    const struct exchange *exchange = channel->exchange;
    Wire__Push push = WIRE__PUSH__INIT;
    push.first_bucket = first;
    push.buckets = channel->next - first;
    push.nonfinite = exchange->team ? team_met_nonfinite(exchange->team) : channel->nonfinite;
    push.overflow = exchange->team && channel->nonfinite;
    if (first > 0)
        return push;
    push.present =
        (ProtobufCBinaryData){bits_bytes(exchange->model->count), (uint8_t *)exchange->present};
    push.assign = exchange->assign;
    push.fusion_bytes = exchange->fusion_bytes;
    if (exchange->team)
        push.carried =
            (ProtobufCBinaryData){bits_bytes(channel->layout->bucket_count),
                                  (uint8_t *)team_carried(exchange->team, channel->shard)};
    if (exchange->expected_plan) {
        *expected_plan = (Wire__Ready)WIRE__READY__INIT;
        expected_plan->goal = WIRE__GOAL__GOAL_STEP;
        optimizer_spec_fill(exchange->expected_plan, expected_plan);
        push.expected_plan = expected_plan;
    }
    return push;
}

static bool push_by_stream(struct shard_channel *channel,
                           const struct payload_layout *payload_layout, struct status *status)
{
    struct batch *batch = channel->exchange->batch;
    size_t first = channel->next;
    channel->next = payload_layout_message_end(payload_layout, first, channel->end);
    if (channel->next == channel->layout->bucket_count)
        channel->phase = SHARD_CHANNEL_IDLE;
    Wire__Ready expected_plan;
    Wire__Push push = new_push(channel, first, &expected_plan);
    struct sending sending = sending_of(channel, payload_layout);
    if (!channel->early_push)
        return batch_send(batch, &sending, &push.base, first, channel->next, status);
    channel->unchecked = channel->next;
    return pending_payload_send(pack_early_push(channel, &sending, first, channel->next),
                                batch->device, &sending, &push.base, status);
}

static void fill_region(struct shard_channel *channel, const struct payload_layout *payload_layout)
{
    struct batch *batch = channel->exchange->batch;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    /* Nobody reads it until it is full, so it is filled in the order that suits a prefetcher. */
    const struct shard_layout *layout = channel->layout;
    for (; channel->next < layout->bucket_count && !batch_is_ample(batch); channel->next++) {
        for (size_t i = layout->buckets[channel->next]; i < layout->buckets[channel->next + 1];
             i++) {
            const struct tensor_range *range = &layout->ranges[i];
            if (!payload_layout_has(payload_layout, range))
                continue;
            struct task *task = batch_add(batch, range->count);
            batch_source(batch, locate_pushed(channel, range));
            batch_sink(batch, region_range(channel->region, REGION_PUSH, range,
                                           payload_layout_dtype(payload_layout, range)));
            /* The shard will not read these before it votes, so the check is made in passing. */
            task->nonfinite = is_gradient(channel->exchange, range) ? &channel->nonfinite : NULL;
        }
    }
    channel->mark = batch_end(batch);
}

static bool push_by_region(struct shard_channel *channel,
                           const struct payload_layout *payload_layout, struct status *status)
{
    if (channel->next < channel->layout->bucket_count)
        fill_region(channel, payload_layout);
    if (channel->next == channel->layout->bucket_count && !shard_channel_settle(channel, status))
        return false;
    if (channel->phase == SHARD_CHANNEL_IDLE) {
        Wire__Ready expected_plan;
        Wire__Push push = new_push(channel, 0, &expected_plan);
        frame_send(channel->link, channel->exchange->round_id, &push.base, NULL);
    }
    return true;
}

/* Early weights move at the pace of the slowest push to their shard. A push that ran ahead would
 * take its share of the links from that one, and leave the weights to follow at the end. */
static bool is_ahead(const struct shard_channel *channel,
                     const struct payload_layout *payload_layout)
{
    return channel->paced && channel->next > channel->held_buckets &&
           payload_layout_bytes(payload_layout, channel->held_buckets, channel->next) >=
               (uint64_t)PACED_MESSAGES * payload_layout->fusion_bytes;
}

bool shard_channel_advance_push(struct shard_channel *channel, bool *active, struct status *status)
{
    struct payload_layout payload_layout = payload_layout_of(channel);
    if (!link_has_room(channel->link) || (channel->early_push && channel->next == channel->end) ||
        is_ahead(channel, &payload_layout))
        return true;
    *active = true;
    return channel->region ? push_by_region(channel, &payload_layout, status)
                           : push_by_stream(channel, &payload_layout, status);
}
