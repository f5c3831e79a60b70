/* Settles a route's transport. It tries a region on the GPU, then one in host memory, and takes the
 * first through which a word makes the round trip. Failing both, payloads go by gRPC. */
#include <string.h>

#include "client/core/route.h"
#include "common/text.h"

enum {
    /* A shard that is busy with another job's memory can be slow to take a region. */
    OFFER_PATIENCE_MS = 60000
};

void route_attach(struct route *route, uint64_t seat, const char *gpu)
{
    route->offers_device = *gpu && !route->depot->batch->device->host_memory;
    Wire__Attach attach = WIRE__ATTACH__INIT;
    attach.seat = seat;
    frame_send(route->link, (struct stamp){0}, &attach.base, NULL);
}

/* With no region, gRPC. */
static void choose(struct route *route, struct region *region)
{
    route->region = region;
    route->path = (Wire__Path)WIRE__PATH__INIT;
    route->path.reason = route->reason;
    route->path.transport = region ? region_transport(region) : WIRE__TRANSPORT__TRANSPORT_GRPC;
    frame_send(route->link, (struct stamp){0}, &route->path.base, NULL);
    route->phase = ROUTE_IDLE;
}

static void give_up(struct route *route, const char *reason)
{
    text_escape(route->reason, sizeof route->reason, reason);
    choose(route, NULL);
}

static void try_next(struct route *route, const char *reason)
{
    if (!route->offers_device) {
        give_up(route, reason);
        return;
    }
    text_escape(route->reason, sizeof route->reason, reason);
    route->offers_device = false;
    route->phase = ROUTE_OFFERING;
}

static void hear_invitation(struct route *route, const Wire__Invitation *invitation,
                            uint64_t now_ms)
{
    if (!route->depot->hand_over) {
        give_up(route, "the trainer asked for gRPC");
    } else if (!*invitation->socket || invitation->ticket.len != sizeof route->ticket) {
        give_up(route, "the shard takes no regions");
    } else {
        text_format(route->socket, sizeof route->socket, "%s", invitation->socket);
        memcpy(&route->ticket, invitation->ticket.data, sizeof route->ticket);
        route->offer_deadline_ms = now_ms + OFFER_PATIENCE_MS;
        route->phase = ROUTE_OFFERING;
    }
}

static bool pass_region(struct route *route, struct status *status)
{
    struct depot *depot = route->depot;
    struct region **region = &depot->regions[route->offers_device];
    struct handover handover = {route->ticket, route->offers_device, -1};
    /* Knock first, so as to take no memory for a shard that is elsewhere. */
    if (!*region && depot->hand_over(route->socket, &handover, status))
        *region = region_create(&(struct region_setup){depot->model, depot->dtypes,
                                                       depot->batch->device, route->offers_device},
                                status);
    if (!*region || !region_write_probe(*region, route->shard, route->ticket.words[0], status))
        return false;
    handover.descriptor = region_backing(*region)->descriptor;
    return depot->hand_over(route->socket, &handover, status);
}

static void offer(struct route *route, uint64_t now_ms)
{
    struct status refusal = {0};
    if (pass_region(route, &refusal))
        route->phase = ROUTE_OFFERED;
    else if (refusal.code != CODE_UNAVAILABLE || now_ms >= route->offer_deadline_ms)
        try_next(route, refusal.message);
}

static void hear_mapped(struct route *route, const Wire__Mapped *mapped)
{
    struct region *region = route->depot->regions[route->offers_device];
    struct status status;
    uint64_t word;
    if (*mapped->refusal)
        try_next(route, mapped->refusal);
    else if (!region_read_probe(region, route->shard, &word, &status))
        try_next(route, status.message);
    else if (word != ~route->ticket.words[0])
        try_next(route, "the shard's writes to the region do not show here");
    else
        choose(route, region);
}

bool route_negotiate(struct route *route, uint64_t now_ms, bool *active, struct status *status)
{
    const Wire__Frame *frame = link_peek(route->link);
    enum route_phase before = route->phase;
    if (frame && before == ROUTE_CALLING && frame->body_case == WIRE__FRAME__BODY_INVITATION)
        hear_invitation(route, frame->invitation, now_ms);
    else if (frame && before == ROUTE_OFFERED && frame->body_case == WIRE__FRAME__BODY_MAPPED)
        hear_mapped(route, frame->mapped);
    else if (frame)
        return fail_unexpected(status, frame, "while attaching");
    else if (before == ROUTE_OFFERING)
        offer(route, now_ms);
    else if (before == ROUTE_OFFERED && now_ms >= route->offer_deadline_ms)
        give_up(route, "the shard did not receive the region");
    if (frame)
        link_skip(route->link);
    *active |= route->phase != before;
    return true;
}
