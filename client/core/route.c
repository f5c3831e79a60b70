#include "client/core/route.h"

#include <string.h>

#include "common/bits.h"
#include "common/text.h"

enum {
    /* A shard that is busy with another job's memory can be slow to take a region. */
    OFFER_PATIENCE_MS = 60000
};

bool route_open(struct route *route, const Wire__Welcome *welcome, struct status *status)
{
    if (!route->link)
        return fail_memory(status);
    Wire__Attach attach = WIRE__ATTACH__INIT;
    attach.member = welcome->member;
    frame_send(route->link, (struct stamp){0}, &attach.base, NULL);
    return share_make(&route->share, route->depot->model, welcome->map, route->shard, status);
}

void route_free(struct route *route)
{
    link_close(route->link, NULL);
    share_free(&route->share);
}

/* ---- Choosing a transport */

static bool is_shared(const struct route *route)
{
    return route->path.transport == WIRE__TRANSPORT__TRANSPORT_SHARED_MEMORY;
}

/* With no reason against it, shared memory. */
static void choose(struct route *route, const char *reason)
{
    text_escape(route->reason, sizeof route->reason, reason);
    route->path = (Wire__Path)WIRE__PATH__INIT;
    route->path.reason = route->reason;
    route->path.transport =
        *reason ? WIRE__TRANSPORT__TRANSPORT_GRPC : WIRE__TRANSPORT__TRANSPORT_SHARED_MEMORY;
    frame_send(route->link, (struct stamp){0}, &route->path.base, NULL);
    route->phase = ROUTE_IDLE;
}

static bool offer_region(struct route *route, const Wire__Invitation *invitation,
                         struct status *status)
{
    struct depot *depot = route->depot;
    struct ticket ticket;
    if (!depot->hand_over)
        return fail(status, CODE_UNSUPPORTED, "the trainer asked for gRPC");
    if (!*invitation->socket || invitation->ticket.len != sizeof ticket)
        return fail(status, CODE_UNSUPPORTED, "the shard takes no regions");
    if (!depot->region)
        depot->region = region_create(depot->model, depot->dtypes, status);
    if (!depot->region)
        return false;
    memcpy(&ticket, invitation->ticket.data, sizeof ticket);
    route->probe = ticket.words[0];
    *region_probe(depot->region, route->shard) = route->probe;
    return depot->hand_over(invitation->socket, &ticket, region_descriptor(depot->region), status);
}

static void answer_invitation(struct route *route, uint64_t now_ms, bool *active)
{
    const Wire__Frame *frame = link_peek(route->link);
    if (!route->offer_deadline_ms)
        route->offer_deadline_ms = now_ms + OFFER_PATIENCE_MS;
    struct status refusal;
    if (offer_region(route, frame->invitation, &refusal))
        route->phase = ROUTE_OFFERED;
    else if (refusal.code != CODE_UNAVAILABLE || now_ms >= route->offer_deadline_ms)
        choose(route, refusal.message);
    else
        return;
    link_skip(route->link);
    *active = true;
}

static void confirm_region(struct route *route, const Wire__Mapped *mapped)
{
    if (!*mapped->refusal && *region_probe(route->depot->region, route->shard) != ~route->probe)
        choose(route, "the shard's writes to the region do not show here");
    else
        choose(route, mapped->refusal);
}

static bool negotiate(struct route *route, uint64_t now_ms, bool *active, struct status *status)
{
    const Wire__Frame *frame = link_peek(route->link);
    bool offered = route->phase == ROUTE_OFFERED;
    if (!frame) {
        if (offered && now_ms >= route->offer_deadline_ms)
            choose(route, "the shard did not receive the region");
        return true;
    }
    if (frame->body_case != (offered ? WIRE__FRAME__BODY_MAPPED : WIRE__FRAME__BODY_INVITATION))
        return fail_unexpected(status, frame, "while attaching");
    if (offered) {
        confirm_region(route, frame->mapped);
        link_skip(route->link);
        *active = true;
    } else {
        answer_invitation(route, now_ms, active);
    }
    return true;
}

/* ---- The caller's memory */

static struct operand caller_operand(const struct depot *depot, const struct piece *piece,
                                     const void *tensor)
{
    enum dtype dtype = (enum dtype)depot->model->tensors[piece->tensor]->dtype;
    return operand_at((struct operand){(void *)tensor, dtype, true}, piece->first);
}

static bool is_gradient(const struct depot *depot, const struct piece *piece)
{
    return !depot->assign && !depot->model->tensors[piece->tensor]->buffer;
}

static struct operand locate_pushed(const void *context, const struct piece *piece)
{
    const struct depot *depot = context;
    return caller_operand(depot, piece,
                          is_gradient(depot, piece) ? depot->gradients[piece->tensor]
                                                    : depot->weights[piece->tensor]);
}

static struct operand region_operand(const struct route *route, enum region_area area,
                                     const struct cargo *cargo, const struct piece *piece)
{
    enum dtype dtype = cargo_dtype(cargo, piece);
    return (struct operand){region_piece(route->depot->region, area, piece, dtype), dtype, false};
}

/* Idles the route if every bucket has been queued and the device has caught up. */
static bool settle(struct route *route, struct status *status)
{
    struct device *device = route->depot->batch->device;
    enum device_progress progress = device->ops->progress(device, route->mark, false, status);
    if (progress == DEVICE_REACHED)
        route->phase = ROUTE_IDLE;
    return progress != DEVICE_BROKEN;
}

/* ---- Pushing */

void route_push(struct route *route)
{
    route->next = 0;
    route->nonfinite = false;
    route->phase = route->share.bucket_count > 0 ? ROUTE_PUSHING : ROUTE_IDLE;
}

static Wire__Push new_push(const struct route *route, size_t first, size_t end)
{
    const struct depot *depot = route->depot;
    Wire__Push push = WIRE__PUSH__INIT;
    push.first_bucket = first;
    push.buckets = end - first;
    push.nonfinite = route->nonfinite;
    if (first == 0) {
        push.present =
            (ProtobufCBinaryData){bits_bytes(depot->model->count), (uint8_t *)depot->present};
        push.assign = depot->assign;
    }
    return push;
}

static bool push_by_stream(struct route *route, const struct cargo *cargo, struct status *status)
{
    struct depot *depot = route->depot;
    size_t first = route->next;
    route->next = cargo_message_end(cargo, first, route->share.bucket_count);
    if (route->next == route->share.bucket_count)
        route->phase = ROUTE_IDLE;
    Wire__Push push = new_push(route, first, route->next);
    return batch_send(depot->batch, route->link, depot->stamp, &push.base, cargo, first,
                      route->next, &(struct origin){locate_pushed, depot, depot->loan}, status);
}

static void fill_region(struct route *route, const struct cargo *cargo)
{
    const struct share *share = &route->share;
    struct batch *batch = route->depot->batch;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    for (; route->next < share->bucket_count && !batch_is_ample(batch); route->next++) {
        for (size_t i = share->buckets[route->next]; i < share->buckets[route->next + 1]; i++) {
            const struct piece *piece = &share->pieces[i];
            if (!cargo_has(cargo, piece))
                continue;
            struct task *task = batch_add(batch, piece->count);
            batch_source(batch, locate_pushed(route->depot, piece));
            batch_sink(batch, region_operand(route, REGION_PUSH, cargo, piece));
            /* The shard will not read these before it votes, so the check is made in passing. */
            task->nonfinite = is_gradient(route->depot, piece) ? &route->nonfinite : NULL;
        }
    }
    route->mark = batch_end(batch);
}

static bool push_by_region(struct route *route, const struct cargo *cargo, struct status *status)
{
    if (route->next < route->share.bucket_count)
        fill_region(route, cargo);
    if (route->next == route->share.bucket_count && !settle(route, status))
        return false;
    if (route->phase == ROUTE_IDLE) {
        Wire__Push push = new_push(route, 0, route->next);
        frame_send(route->link, route->depot->stamp, &push.base, NULL);
    }
    return true;
}

static bool push(struct route *route, bool *active, struct status *status)
{
    const struct depot *depot = route->depot;
    struct cargo cargo = {&route->share, depot->present,
                          depot->assign ? DTYPE_NONE : depot->dtypes.gradient};
    if (!link_has_room(route->link))
        return true;
    *active = true;
    return is_shared(route) ? push_by_region(route, &cargo, status)
                            : push_by_stream(route, &cargo, status);
}

/* ---- Collecting */

void route_collect(struct route *route, bool pull)
{
    route->next = 0;
    route->announced = 0;
    route->phase = route->share.bucket_count > 0 ? ROUTE_COLLECTING : ROUTE_IDLE;
    if (pull && route->phase == ROUTE_COLLECTING)
        frame_send(route->link, route->depot->stamp, &((Wire__Pull)WIRE__PULL__INIT).base, NULL);
}

/* From the payload if there is one, or else from the region. */
static void collect_piece(struct route *route, const struct cargo *cargo, const struct piece *piece,
                          struct payload_reader *reader)
{
    struct batch *batch = route->depot->batch;
    void *weights = route->depot->weights[piece->tensor];
    if (!weights) {
        if (reader)
            payload_copy(reader, NULL, piece->count * dtype_bytes(cargo_dtype(cargo, piece)));
        return;
    }
    for (uint64_t offset = 0; offset < piece->count;) {
        struct task *task = batch_add(batch, piece->count - offset);
        if (reader)
            batch_source_payload(batch, reader, cargo_dtype(cargo, piece));
        else
            batch_source(batch, region_operand(route, REGION_WEIGHTS, cargo, piece));
        batch_sink(batch, operand_at(caller_operand(route->depot, piece, weights), offset));
        offset += task->count;
    }
}

static void collect_announced(struct route *route, const struct cargo *cargo,
                              struct payload_reader *reader)
{
    const struct share *share = &route->share;
    struct batch *batch = route->depot->batch;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    for (; route->next < route->announced && (reader || !batch_is_ample(batch)); route->next++)
        for (size_t i = share->buckets[route->next]; i < share->buckets[route->next + 1]; i++)
            if (cargo_has(cargo, &share->pieces[i]))
                collect_piece(route, cargo, &share->pieces[i], reader);
    route->mark = batch_end(batch);
}

static bool hear_weights(struct route *route, const struct cargo *cargo, struct status *status)
{
    const struct message *message = route->link->waiting;
    const Wire__Frame *frame = message_frame(message);
    if (frame->body_case == WIRE__FRAME__BODY_MAPPED)
        return true; /* too late: gRPC was chosen */
    if (frame->body_case != WIRE__FRAME__BODY_WEIGHTS ||
        stamp_compare(frame_stamp(frame), route->depot->stamp) != 0)
        return fail_unexpected(status, frame, "in place of this step's weights");
    if (!cargo_check(cargo, route->announced, frame->weights->first_bucket, frame->weights->buckets,
                     is_shared(route), message->payload.bytes, status))
        return false;
    route->announced += frame->weights->buckets;
    if (!is_shared(route))
        collect_announced(route, cargo, &(struct payload_reader){.payload = &message->payload});
    return true;
}

static bool collect(struct route *route, bool *active, struct status *status)
{
    const struct depot *depot = route->depot;
    struct cargo cargo = {&route->share, depot->present, depot->dtypes.weight};
    if (route->link->waiting) {
        if (!hear_weights(route, &cargo, status))
            return false;
        link_skip(route->link);
        *active = true;
    }
    if (route->next < route->announced) {
        collect_announced(route, &cargo, NULL);
        *active = true;
    }
    if (route->next < route->share.bucket_count)
        return true;
    *active = true;
    return settle(route, status);
}

bool route_poll(struct route *route, uint64_t now_ms, bool *active, struct status *status)
{
    switch (route->phase) {
    case ROUTE_IDLE:
        return true;
    case ROUTE_PUSHING:
        return push(route, active, status);
    case ROUTE_COLLECTING:
        return collect(route, active, status);
    default:
        return negotiate(route, now_ms, active, status);
    }
}
