/* Collects a shard's share of the weights: those that came early, once the shard has confirmed
 * them, and then the rest from the first bucket on. A reduce's mean comes in the same way. */
#include "client/core/route.h"

#include <inttypes.h>

#include "common/bits.h"

void route_collect(struct route *route, bool pull)
{
    route->next = 0;
    route->announced = 0;
    route->end = route->share->bucket_count;
    route->phase = route->end > 0 ? ROUTE_COLLECTING : ROUTE_IDLE;
    if (pull && route->phase == ROUTE_COLLECTING)
        frame_send(route->link, route->depot->stamp, &((Wire__Pull)WIRE__PULL__INIT).base, NULL);
}

bool route_has_collected(const struct route *route, size_t count)
{
    const struct share *share = route->share;
    return route->phase == ROUTE_IDLE ||
           (route->next < route->end && share->pieces[share->buckets[route->next]].tensor >= count);
}

/* From the payload if there is one, or else from the region. */
static void collect_piece(struct route *route, const struct cargo *cargo, const struct piece *piece,
                          struct payload_reader *reader)
{
    struct batch *batch = route->depot->batch;
    void **means = route->depot->means;
    void *tensor = (means ? means : route->depot->weights)[piece->tensor];
    struct operand weights =
        route_locate(route, piece, bits_has(route->depot->written, piece->tensor) ? tensor : NULL);
    if (!reader) {
        struct operand source = region_piece(route->region, means ? REGION_PUSH : REGION_WEIGHTS,
                                             piece, cargo_dtype(cargo, piece));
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

static void collect_payload(struct route *route, const struct cargo *cargo,
                            const struct message *message)
{
    const Wire__Weights *weights = message_frame(message)->weights;
    struct pieces pieces =
        cargo_pieces(cargo, weights->first_bucket, weights->first_bucket + weights->buckets);
    struct payload_reader reader = {.payload = &message->payload};
    batch_begin(route->depot->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (const struct piece *piece = pieces.begin; piece < pieces.end; piece++)
        if (cargo_has(cargo, piece))
            collect_piece(route, cargo, piece, &reader);
    route->mark = batch_end(route->depot->batch);
}

static void collect_announced(struct route *route, const struct cargo *cargo)
{
    const struct share *share = route->share;
    struct batch *batch = route->depot->batch;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    for (; route->next < route->announced && !batch_is_ample(batch); route->next++)
        for (size_t i = share->buckets[route->next]; i < share->buckets[route->next + 1]; i++)
            if (cargo_has(cargo, &share->pieces[i]))
                collect_piece(route, cargo, &share->pieces[i], NULL);
    route->mark = batch_end(batch);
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

bool route_hold(struct route *route, bool *active, struct status *status)
{
    const Wire__Frame *frame = link_peek(route->link);
    if (!is_early(frame))
        return !frame || check_kind(frame, status);
    *active = true;
    const Wire__Weights *weights = frame->weights;
    bool current = stamp_equal(frame_stamp(frame), route->depot->stamp);
    bool called_off = weights->kind == WIRE__WEIGHTS__KIND__KIND_CALLED_OFF;
    route->paced &= !(current && called_off);
    if (!current || called_off || weights->first_bucket != route->held_buckets) {
        link_skip(route->link); /* the rest of a bet that has been given up */
        return true;
    }
    /* Which tensors they should hold is not known until the decision, but their most is. */
    struct cargo whole = {route->share, .dtype = route->depot->dtypes.weight, .backward = true};
    size_t first = route->held_buckets;
    if (weights->buckets == 0 || weights->buckets > route->share->bucket_count - first ||
        route->link->waiting->payload.bytes > cargo_bytes(&whole, first, first + weights->buckets))
        return fail_unexpected(status, frame, "with more than the shard owns");
    route->held_buckets += weights->buckets;
    struct message *message = link_take(route->link);
    message->next = NULL;
    *(route->held ? &route->last_held->next : &route->held) = message;
    route->last_held = message;
    return true;
}

static void drop_oldest(struct route *route)
{
    struct message *message = route->held;
    route->held = message->next;
    message_free(message);
}

void route_drop_held(struct route *route)
{
    while (route->held)
        drop_oldest(route);
    route->held_buckets = 0;
    route->confirmed = false;
}

static bool collect_held(struct route *route, struct status *status)
{
    const Wire__Weights *weights = message_frame(route->held)->weights;
    struct cargo cargo = route_cargo(route, route->depot->dtypes.weight, true);
    if (!cargo_check(&cargo, weights->first_bucket, weights->first_bucket, weights->buckets, false,
                     route->held->payload.bytes, status))
        return false;
    collect_payload(route, &cargo, route->held);
    drop_oldest(route);
    return true;
}

static bool hear_confirmation(struct route *route, uint64_t buckets, struct status *status)
{
    if (route->announced > 0 || route->confirmed || buckets != route->held_buckets)
        return fail(status, CODE_INVALID,
                    "it confirms %" PRIu64 " early buckets, but sent %zu; use the same release "
                    "everywhere",
                    buckets, route->held_buckets);
    route->confirmed = true;
    route->end -= buckets;
    return true;
}

/* ---- Final weights */

static bool hear_weights(struct route *route, const struct cargo *cargo, struct status *status)
{
    const struct message *message = route->link->waiting;
    const Wire__Frame *frame = message_frame(message);
    if (frame->body_case == WIRE__FRAME__BODY_MAPPED)
        return true; /* too late: gRPC was chosen */
    if (frame->body_case != WIRE__FRAME__BODY_WEIGHTS ||
        !stamp_equal(frame_stamp(frame), route->depot->stamp))
        return fail_unexpected(status, frame, "in place of this step's weights");
    if (frame->weights->kind == WIRE__WEIGHTS__KIND__KIND_CONFIRMATION)
        return hear_confirmation(route, frame->weights->buckets, status);
    if (!cargo_check(cargo, route->announced, frame->weights->first_bucket, frame->weights->buckets,
                     route->region != NULL, message->payload.bytes, status))
        return false;
    route_drop_held(route);
    route->announced += frame->weights->buckets;
    if (!route->region) {
        collect_payload(route, cargo, message);
        route->next = route->announced;
    }
    return true;
}

bool route_advance_collection(struct route *route, bool *active, struct status *status)
{
    if (route->confirmed && route->held) {
        *active = true;
        return collect_held(route, status);
    }
    struct wire_dtypes dtypes = route->depot->dtypes;
    struct cargo cargo =
        route_cargo(route, route->depot->means ? dtypes.gradient : dtypes.weight, false);
    if (route->announced < route->end && route->link->waiting &&
        !is_early(link_peek(route->link))) {
        if (!hear_weights(route, &cargo, status))
            return false;
        link_skip(route->link);
        *active = true;
    }
    if (route->next < route->announced) {
        collect_announced(route, &cargo);
        *active = true;
    }
    if (route->next < route->end || route->held)
        return true;
    *active = true;
    return route_settle(route, status);
}
