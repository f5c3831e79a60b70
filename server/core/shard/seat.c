#include "server/core/shard/seat.h"

#include <stdlib.h>

#include "common/bits.h"

struct seat *seat_new(const Wire__Member *member, struct store *store, struct status *status)
{
    struct wire_dtypes dtypes = {(enum dtype)member->gradient_dtype,
                                 (enum dtype)member->weight_dtype};
    if (!wire_dtypes_check(dtypes, status))
        return NULL;
    struct seat *seat = malloc(sizeof *seat + bits_bytes(store->share.bucket_count));
    if (!seat) {
        status_set_memory(status);
        return NULL;
    }
    *seat =
        (struct seat){.id = member->seat, .rank = member->rank, .dtypes = dtypes, .store = store};
    return seat;
}

void seat_hang_up(struct seat *seat, const struct status *status)
{
    link_close(seat->link, status);
    seat->link = NULL;
    seat->phase = SEAT_LEFT;
    shipment_cancel(&seat->ahead, seat->store->device);
}

void seat_free(struct seat *seat, const struct status *status)
{
    if (!seat)
        return;
    seat_hang_up(seat, status);
    region_free(seat->region);
    free(seat);
}

void seat_invite(struct seat *seat, struct link *link, struct ticket ticket)
{
    seat->link = link;
    seat->ticket = ticket;
    seat->phase = SEAT_INVITED;
}

static void drop_region(struct seat *seat)
{
    region_free(seat->region);
    seat->region = NULL;
}

void seat_offer_region(struct seat *seat, uint32_t shard, const struct handover *handover)
{
    struct region_setup setup = {&seat->store->model, seat->dtypes, seat->store->device,
                                 handover->on_device};
    struct status status = {0};
    uint64_t word;
    drop_region(seat);
    seat->region = region_adopt(&setup, handover->descriptor, &status);
    if (seat->region && !(region_read_probe(seat->region, shard, &word, &status) &&
                          region_write_probe(seat->region, shard, ~word, &status)))
        drop_region(seat);
    Wire__Mapped mapped = WIRE__MAPPED__INIT;
    mapped.refusal = status.message;
    frame_send(seat->link, (struct stamp){0}, &mapped.base, NULL);
}

bool seat_choose_path(struct seat *seat, const Wire__Path *path, struct status *status)
{
    if (path->transport == WIRE__TRANSPORT__TRANSPORT_GRPC) {
        drop_region(seat);
        if (!store_reserve_sums(seat->store, status))
            return false;
    } else if (!seat->region || path->transport != region_transport(seat->region)) {
        return fail(status, CODE_INVALID,
                    "transport %d has not been set up; pass a region first, or choose gRPC",
                    (int)path->transport);
    }
    seat->phase = SEAT_TAKEN;
    return true;
}

void seat_owe(struct seat *seat, struct feed feed, size_t early)
{
    seat->feed = feed;
    seat->feed.end = seat->store->share.bucket_count - early;
    Wire__Weights weights = WIRE__WEIGHTS__INIT;
    weights.kind = WIRE__WEIGHTS__KIND__KIND_CONFIRMATION;
    weights.buckets = early;
    if (early > 0 && seat->link)
        frame_send(seat->link, feed.stamp, &weights.base, NULL);
}

struct operand seat_weights(const struct seat *seat, const struct piece *piece)
{
    enum dtype dtype = tensor_dtype(seat->store->model.tensors[piece->tensor], seat->dtypes.weight);
    return region_piece(seat->region, REGION_WEIGHTS, piece, dtype);
}

static struct operand locate_fed(const void *context, const struct piece *piece)
{
    const struct seat *seat = context;
    return seat->feed.mean ? store_sum(seat->store, piece) : store_master(seat->store, piece);
}

/* Copies a slice of the feed to the region, and says at which bucket it ended. A mean goes where
 * the gradient was, since the trainer's weights may live in the other slot. */
static bool fill_region(const struct seat *seat, struct batch *batch, size_t limit, size_t *end,
                        struct status *status)
{
    const struct share *share = &seat->store->share;
    struct cargo cargo = seat_cargo(seat);
    enum region_area area = seat->feed.mean ? REGION_PUSH : REGION_WEIGHTS;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    for (*end = seat->feed.next; *end < limit && !batch_is_ample(batch); ++*end) {
        for (size_t i = share->buckets[*end]; i < share->buckets[*end + 1]; i++) {
            const struct piece *piece = &share->pieces[i];
            if (!cargo_has(&cargo, piece))
                continue;
            batch_add(batch, piece->count);
            batch_source(batch, locate_fed(seat, piece));
            batch_sink(batch, region_piece(seat->region, area, piece, cargo_dtype(&cargo, piece)));
        }
    }
    return device_wait(batch->device, batch_end(batch), status);
}

bool seat_feed(struct seat *seat, struct batch *batch, size_t limit, bool *fed,
               struct status *status)
{
    struct feed *feed = &seat->feed;
    limit = limit < feed->end ? limit : feed->end;
    if (!seat->link || feed->next >= limit || !link_has_room(seat->link))
        return true;
    struct cargo cargo = seat_cargo(seat);
    size_t end = seat->region ? limit : cargo_message_end(&cargo, feed->next, limit);
    if (seat->region && !feed->in_region && !fill_region(seat, batch, limit, &end, status))
        return false;
    Wire__Weights weights = WIRE__WEIGHTS__INIT;
    weights.first_bucket = feed->next;
    weights.buckets = end - feed->next;
    feed->next = end;
    *fed = true;
    if (seat->region) {
        frame_send(seat->link, feed->stamp, &weights.base, NULL);
        return true;
    }
    struct sending sending = {seat->link,   feed->stamp,
                              &cargo,       {locate_fed, seat, &seat->store->loan},
                              &seat->ahead, limit};
    return batch_send(batch, &sending, &weights.base, weights.first_bucket, end, status);
}
