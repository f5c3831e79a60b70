/* Pushing and collecting along a route. */
#include "client/core/route.h"

#include "client/core/team.h"
#include "common/bits.h"

static struct cargo cargo_of(const struct route *route, enum dtype dtype)
{
    const struct depot *depot = route->depot;
    return (struct cargo){route->share, depot->present, dtype,
                          depot->team ? team_carried(depot->team, route->shard) : NULL};
}

static bool is_gradient(const struct depot *depot, const struct piece *piece)
{
    return !depot->assign && !depot_is_buffer(depot, piece);
}

/* Where a piece is pushed from or collected into: the team's line, or else the caller's tensor. */
static struct operand locate(const struct route *route, const struct piece *piece,
                             const void *tensor)
{
    const struct depot *depot = route->depot;
    if (depot->team && !depot_is_buffer(depot, piece))
        return team_piece(depot->team, route->shard, piece);
    return tensor ? depot_piece(depot, piece, tensor) : (struct operand){0};
}

static struct operand locate_pushed(const void *context, const struct piece *piece)
{
    const struct route *route = context;
    const struct depot *depot = route->depot;
    return locate(route, piece,
                  is_gradient(depot, piece) ? depot->gradients[piece->tensor]
                                            : depot->weights[piece->tensor]);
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

void route_stop(struct route *route)
{
    shipment_cancel(&route->ahead, route->depot->batch->device);
    route->phase = ROUTE_IDLE;
}

void route_push(struct route *route)
{
    route->next = 0;
    route->nonfinite = false;
    route->phase = route->share->bucket_count > 0 ? ROUTE_PUSHING : ROUTE_IDLE;
}

static Wire__Push new_push(const struct route *route, size_t first, size_t end)
{
    const struct depot *depot = route->depot;
    Wire__Push push = WIRE__PUSH__INIT;
    push.first_bucket = first;
    push.buckets = end - first;
    push.nonfinite = depot->team ? team_met_nonfinite(depot->team) : route->nonfinite;
    push.overflow = depot->team && route->nonfinite;
    if (first == 0) {
        push.present =
            (ProtobufCBinaryData){bits_bytes(depot->model->count), (uint8_t *)depot->present};
        push.assign = depot->assign;
    }
    if (first == 0 && depot->team)
        push.carried = (ProtobufCBinaryData){bits_bytes(route->share->bucket_count),
                                             (uint8_t *)team_carried(depot->team, route->shard)};
    return push;
}

static bool push_by_stream(struct route *route, const struct cargo *cargo, struct status *status)
{
    struct depot *depot = route->depot;
    size_t first = route->next;
    route->next = cargo_message_end(cargo, first, route->share->bucket_count);
    if (route->next == route->share->bucket_count)
        route->phase = ROUTE_IDLE;
    Wire__Push push = new_push(route, first, route->next);
    struct sending sending = {route->link,   depot->stamp,
                              cargo,         {locate_pushed, route, depot->loan},
                              &route->ahead, route->share->bucket_count};
    return batch_send(depot->batch, &sending, &push.base, first, route->next, status);
}

static void fill_region(struct route *route, const struct cargo *cargo)
{
    const struct share *share = route->share;
    struct batch *batch = route->depot->batch;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    for (; route->next < share->bucket_count && !batch_is_ample(batch); route->next++) {
        for (size_t i = share->buckets[route->next]; i < share->buckets[route->next + 1]; i++) {
            const struct piece *piece = &share->pieces[i];
            if (!cargo_has(cargo, piece))
                continue;
            struct task *task = batch_add(batch, piece->count);
            batch_source(batch, locate_pushed(route, piece));
            batch_sink(batch,
                       region_piece(route->region, REGION_PUSH, piece, cargo_dtype(cargo, piece)));
            /* The shard will not read these before it votes, so the check is made in passing. */
            task->nonfinite = is_gradient(route->depot, piece) ? &route->nonfinite : NULL;
        }
    }
    route->mark = batch_end(batch);
}

static bool push_by_region(struct route *route, const struct cargo *cargo, struct status *status)
{
    if (route->next < route->share->bucket_count)
        fill_region(route, cargo);
    if (route->next == route->share->bucket_count && !settle(route, status))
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
    struct cargo cargo = cargo_of(route, depot->assign ? DTYPE_NONE : depot->dtypes.gradient);
    if (!link_has_room(route->link))
        return true;
    *active = true;
    return route->region ? push_by_region(route, &cargo, status)
                         : push_by_stream(route, &cargo, status);
}

/* ---- Collecting */

void route_collect(struct route *route, bool pull)
{
    route->next = 0;
    route->announced = 0;
    route->phase = route->share->bucket_count > 0 ? ROUTE_COLLECTING : ROUTE_IDLE;
    if (pull && route->phase == ROUTE_COLLECTING)
        frame_send(route->link, route->depot->stamp, &((Wire__Pull)WIRE__PULL__INIT).base, NULL);
}

/* From the payload if there is one, or else from the region. */
static void collect_piece(struct route *route, const struct cargo *cargo, const struct piece *piece,
                          struct payload_reader *reader)
{
    struct batch *batch = route->depot->batch;
    struct operand weights = locate(route, piece, route->depot->weights[piece->tensor]);
    if (!reader) {
        struct operand source =
            region_piece(route->region, REGION_WEIGHTS, piece, cargo_dtype(cargo, piece));
        if (weights.data && weights.data != source.data) {
            batch_add(batch, piece->count);
            batch_source(batch, source);
            batch_sink(batch, weights);
        }
        return;
    }
    if (weights.data)
        batch_unpack(batch, reader, cargo_dtype(cargo, piece), weights, piece->count);
    else
        payload_copy(reader, NULL, piece->count * dtype_bytes(cargo_dtype(cargo, piece)));
}

static void collect_announced(struct route *route, const struct cargo *cargo,
                              struct payload_reader *reader)
{
    const struct share *share = route->share;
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
                     route->region != NULL, message->payload.bytes, status))
        return false;
    route->announced += frame->weights->buckets;
    if (!route->region)
        collect_announced(route, cargo, &(struct payload_reader){.payload = &message->payload});
    return true;
}

static bool collect(struct route *route, bool *active, struct status *status)
{
    struct cargo cargo = cargo_of(route, route->depot->dtypes.weight);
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
    if (route->next < route->share->bucket_count)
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
        return route_negotiate(route, now_ms, active, status);
    }
}
