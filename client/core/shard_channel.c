/* What pushing and collecting along a route have in common. */
#include "client/core/shard_channel.h"

#include "client/core/team.h"

struct payload_layout shard_channel_payload_layout(const struct shard_channel *channel,
                                                   enum dtype dtype, bool backward)
{
    const struct exchange *exchange = channel->exchange;
    const uint8_t *carried = exchange->team ? team_carried(exchange->team, channel->shard) : NULL;
    return (struct payload_layout){channel->layout, exchange->present, dtype,
                                   carried,         backward,          exchange->fusion_bytes};
}

struct operand shard_channel_locate(const struct shard_channel *channel,
                                    const struct tensor_range *range, const void *tensor)
{
    const struct exchange *exchange = channel->exchange;
    if (exchange->team && !exchange_is_buffer(exchange, range))
        return team_range(exchange->team, channel->shard, range);
    return tensor ? exchange_range(exchange, range, tensor) : (struct operand){0};
}

bool shard_channel_settle(struct shard_channel *channel, struct status *status)
{
    struct device *device = channel->exchange->batch->device;
    enum device_progress progress = device->ops->progress(device, channel->mark, false, status);
    if (progress == DEVICE_REACHED)
        channel->phase = SHARD_CHANNEL_IDLE;
    return progress != DEVICE_BROKEN;
}

void shard_channel_stop(struct shard_channel *channel)
{
    pending_payload_cancel(&channel->ahead, channel->exchange->batch->device);
    shard_channel_drop_held(channel);
    channel->phase = SHARD_CHANNEL_IDLE;
}

bool shard_channel_poll(struct shard_channel *channel, uint64_t now_ms, bool *active,
                        struct status *status)
{
    if (channel->phase < SHARD_CHANNEL_IDLE)
        return shard_channel_negotiate(channel, now_ms, active, status);
    if (!shard_channel_hold(channel, active, status))
        return false;
    if (channel->phase == SHARD_CHANNEL_PUSHING)
        return shard_channel_advance_push(channel, active, status);
    return channel->phase == SHARD_CHANNEL_IDLE ||
           shard_channel_advance_collection(channel, active, status);
}
