/* Pushes a shard's share of the gradient, from its last bucket to its first. */
#include "client/core/route.h"

#include "client/core/team.h"
#include "common/bits.h"
#include "common/checksum.h"

enum {
    /* At a time: few enough that their copy stays in a cache. */
    CHECKED_BUCKETS = 2,
    /* One on its way out, one being summed, and one on its way back. */
    PACED_MESSAGES = 3,
};

static struct cargo cargo_of(const struct route *route)
{
    const struct depot *depot = route->depot;
    return route_cargo(route, depot->assign ? DTYPE_NONE : depot->dtypes.gradient, true);
}

static bool is_gradient(const struct depot *depot, const struct piece *piece)
{
    return !depot->assign && !depot_is_buffer(depot, piece);
}

static struct operand locate_pushed(const void *context, const struct piece *piece)
{
    const struct route *route = context;
    const struct depot *depot = route->depot;
    return route_locate(route, piece,
                        is_gradient(depot, piece) ? depot->gradients[piece->tensor]
                                                  : depot->weights[piece->tensor]);
}

static struct sending sending_of(struct route *route, const struct cargo *cargo)
{
    const struct depot *depot = route->depot;
    return (struct sending){route->link,   depot->stamp, cargo, {locate_pushed, route, depot->loan},
                            &route->ahead, route->end};
}

void route_push(struct route *route)
{
    route_drop_held(route);
    route->next = route->unchecked = 0;
    route->end = route->share->bucket_count;
    route->checksum = 0;
    route->nonfinite = route->guessing = false;
    route->paced = route->depot->forecast && !route->region;
    route->phase = route->end > 0 ? ROUTE_PUSHING : ROUTE_IDLE;
}

/* ---- Guessing */

void route_push_early(struct route *route)
{
    route_push(route);
    route->guessing = true;
    route->end = 0;
}

/* A region is left until the step: comparing a guess there would cost as much as making it. */
void route_release(struct route *route, size_t first_tensor)
{
    struct cargo cargo = cargo_of(route);
    for (; !route->region && route->end < route->share->bucket_count; route->end++)
        if (cargo_pieces(&cargo, route->end, route->end + 1).begin->tensor < first_tensor)
            return;
}

void route_stop_guessing(struct route *route)
{
    route->guessing = false;
    route->end = route->share->bucket_count;
}

/* Packs the buckets and folds them into the checksum, from which the same bytes take themselves out
 * again however they are cut into messages. It is of the copy, so it is of just what is sent. */
static struct shipment pack_guess(struct route *route, const struct sending *sending, size_t first,
                                  size_t end)
{
    const struct cargo *cargo = sending->cargo;
    struct shipment shipment = batch_pack(route->depot->batch, sending, first, end);
    const unsigned char *bytes = shipment.parcel ? shipment.parcel->bytes : NULL;
    for (size_t bucket = end; bytes && bucket-- > first;) {
        uint64_t size = cargo_bytes(cargo, bucket, bucket + 1);
        route->checksum ^= XXH3_64bits_withSeed(bytes, size, bucket);
        bytes += size;
    }
    return shipment;
}

bool route_check_guesses(struct route *route, struct status *status)
{
    if (route->unchecked == 0)
        return true;
    struct cargo cargo = cargo_of(route);
    struct sending sending = sending_of(route, &cargo);
    size_t end = route->unchecked;
    route->unchecked -= end < CHECKED_BUCKETS ? end : CHECKED_BUCKETS;
    struct shipment shipment = pack_guess(route, &sending, route->unchecked, end);
    if (!shipment.parcel)
        return fail_memory(status);
    shipment_cancel(&shipment, route->depot->batch->device);
    return true;
}

/* ---- Sending */

/* `forecast` is room for the Push to point to. */
static Wire__Push new_push(const struct route *route, size_t first, Wire__Ready *forecast)
{
    const struct depot *depot = route->depot;
    Wire__Push push = WIRE__PUSH__INIT;
    push.first_bucket = first;
    push.buckets = route->next - first;
    push.nonfinite = depot->team ? team_met_nonfinite(depot->team) : route->nonfinite;
    push.overflow = depot->team && route->nonfinite;
    if (first > 0)
        return push;
    push.present =
        (ProtobufCBinaryData){bits_bytes(depot->model->count), (uint8_t *)depot->present};
    push.assign = depot->assign;
    push.fusion_bytes = depot->fusion_bytes;
    if (depot->team)
        push.carried = (ProtobufCBinaryData){bits_bytes(route->share->bucket_count),
                                             (uint8_t *)team_carried(depot->team, route->shard)};
    if (depot->forecast) {
        *forecast = (Wire__Ready)WIRE__READY__INIT;
        forecast->goal = WIRE__GOAL__GOAL_STEP;
        recipe_fill(depot->forecast, forecast);
        push.forecast = forecast;
    }
    return push;
}

static bool push_by_stream(struct route *route, const struct cargo *cargo, struct status *status)
{
    struct batch *batch = route->depot->batch;
    size_t first = route->next;
    route->next = cargo_message_end(cargo, first, route->end);
    if (route->next == route->share->bucket_count)
        route->phase = ROUTE_IDLE;
    Wire__Ready forecast;
    Wire__Push push = new_push(route, first, &forecast);
    struct sending sending = sending_of(route, cargo);
    if (!route->guessing)
        return batch_send(batch, &sending, &push.base, first, route->next, status);
    route->unchecked = route->next;
    return shipment_send(pack_guess(route, &sending, first, route->next), batch->device, &sending,
                         &push.base, status);
}

static void fill_region(struct route *route, const struct cargo *cargo)
{
    struct batch *batch = route->depot->batch;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    /* Nobody reads it until it is full, so it is filled in the order that suits a prefetcher. */
    const struct share *share = route->share;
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
    if (route->next == route->share->bucket_count && !route_settle(route, status))
        return false;
    if (route->phase == ROUTE_IDLE) {
        Wire__Ready forecast;
        Wire__Push push = new_push(route, 0, &forecast);
        frame_send(route->link, route->depot->stamp, &push.base, NULL);
    }
    return true;
}

/* Early weights move at the pace of the slowest push to their shard. A push that ran ahead would
 * take its share of the links from that one, and leave the weights to follow at the end. */
static bool is_ahead(const struct route *route, const struct cargo *cargo)
{
    return route->paced && route->next > route->held_buckets &&
           cargo_bytes(cargo, route->held_buckets, route->next) >=
               (uint64_t)PACED_MESSAGES * cargo->fusion_bytes;
}

bool route_advance_push(struct route *route, bool *active, struct status *status)
{
    struct cargo cargo = cargo_of(route);
    if (!link_has_room(route->link) || (route->guessing && route->next == route->end) ||
        is_ahead(route, &cargo))
        return true;
    *active = true;
    return route->region ? push_by_region(route, &cargo, status)
                         : push_by_stream(route, &cargo, status);
}
