/* Settles a route's transport. It tries a region on the GPU, then one in host memory, and takes the
 * first through which a word makes the round trip. Failing both, payloads go by gRPC. */
#include <string.h>

#include "client/core/shard_channel.h"
#include "common/base/text.h"

enum {
    /* A shard that is busy with another job's memory can be slow to take a region. */
    OFFER_TIMEOUT_MS = 60000
};

void shard_channel_attach(struct shard_channel *channel, uint64_t session, const char *gpu)
{
    channel->offers_device = *gpu && !channel->exchange->batch->device->host_memory;
    Wire__Attach attach = WIRE__ATTACH__INIT;
    attach.session = session;
    frame_send(channel->link, (struct round_id){0}, &attach.base, NULL);
}

/* With no region, gRPC. */
static void choose(struct shard_channel *channel, struct region *region)
{
    channel->region = region;
    channel->path = (Wire__Path)WIRE__PATH__INIT;
    channel->path.reason = channel->reason;
    channel->path.transport = region ? region_transport(region) : WIRE__TRANSPORT__TRANSPORT_GRPC;
    frame_send(channel->link, (struct round_id){0}, &channel->path.base, NULL);
    channel->phase = SHARD_CHANNEL_IDLE;
}

static void give_up(struct shard_channel *channel, const char *reason)
{
    text_escape(channel->reason, sizeof channel->reason, reason);
    choose(channel, NULL);
}

static void try_next(struct shard_channel *channel, const char *reason)
{
    if (!channel->offers_device) {
        give_up(channel, reason);
        return;
    }
    text_escape(channel->reason, sizeof channel->reason, reason);
    channel->offers_device = false;
    channel->phase = SHARD_CHANNEL_OFFERING;
}

static void on_shm_offer(struct shard_channel *channel, const Wire__ShmOffer *shm_offer,
                         uint64_t now_ms)
{
    if (!channel->exchange->pass_fd) {
        give_up(channel, "the trainer asked for gRPC");
    } else if (!*shm_offer->socket || shm_offer->ticket.len != sizeof channel->ticket) {
        give_up(channel, "the shard takes no regions");
    } else {
        text_format(channel->socket, sizeof channel->socket, "%s", shm_offer->socket);
        memcpy(&channel->ticket, shm_offer->ticket.data, sizeof channel->ticket);
        channel->offer_deadline_ms = now_ms + OFFER_TIMEOUT_MS;
        channel->phase = SHARD_CHANNEL_OFFERING;
    }
}

static bool pass_region(struct shard_channel *channel, struct status *status)
{
    struct exchange *exchange = channel->exchange;
    struct region **region = &exchange->regions[channel->offers_device];
    struct fd_passing fd_passing = {channel->ticket, channel->offers_device, -1};
    /* Knock first, so as to take no memory for a shard that is elsewhere. */
    if (!*region && exchange->pass_fd(channel->socket, &fd_passing, status))
        *region =
            region_create(&(struct region_setup){exchange->model, exchange->dtypes,
                                                 exchange->batch->device, channel->offers_device},
                          status);
    if (!*region || !region_write_probe(*region, channel->shard, channel->ticket.words[0], status))
        return false;
    fd_passing.descriptor = region_shm(*region)->descriptor;
    return exchange->pass_fd(channel->socket, &fd_passing, status);
}

static void offer(struct shard_channel *channel, uint64_t now_ms)
{
    struct status refusal = {0};
    if (pass_region(channel, &refusal))
        channel->phase = SHARD_CHANNEL_OFFERED;
    else if (refusal.code != CODE_UNAVAILABLE || now_ms >= channel->offer_deadline_ms)
        try_next(channel, refusal.message);
}

static void on_mapped(struct shard_channel *channel, const Wire__Mapped *mapped)
{
    struct region *region = channel->exchange->regions[channel->offers_device];
    struct status status;
    uint64_t word;
    if (*mapped->refusal)
        try_next(channel, mapped->refusal);
    else if (!region_read_probe(region, channel->shard, &word, &status))
        try_next(channel, status.message);
    else if (word != ~channel->ticket.words[0])
        try_next(channel, "the shard's writes to the region do not show here");
    else
        choose(channel, region);
}

bool shard_channel_negotiate(struct shard_channel *channel, uint64_t now_ms, bool *active,
                             struct status *status)
{
    const Wire__Frame *frame = link_peek(channel->link);
    enum shard_channel_phase before = channel->phase;
    if (frame && before == SHARD_CHANNEL_CALLING && frame->body_case == WIRE__FRAME__BODY_SHM_OFFER)
        on_shm_offer(channel, frame->shm_offer, now_ms);
    else if (frame && before == SHARD_CHANNEL_OFFERED &&
             frame->body_case == WIRE__FRAME__BODY_MAPPED)
        on_mapped(channel, frame->mapped);
    else if (frame)
        return fail_unexpected(status, frame, "while attaching");
    else if (before == SHARD_CHANNEL_OFFERING)
        offer(channel, now_ms);
    else if (before == SHARD_CHANNEL_OFFERED && now_ms >= channel->offer_deadline_ms)
        give_up(channel, "the shard did not receive the region");
    if (frame)
        link_skip(channel->link);
    *active |= channel->phase != before;
    return true;
}
