/* A seat is one member's place at one shard: its link, its region, and the weights owed to it.
 *
 * The lead's Open makes and ends seats. One outlives its link, since a round that has been voted
 * on may still read the region of a trainer that has died. */
#pragma once

#include "common/handover.h"
#include "kernels/region.h"
#include "server/core/shard/store.h"

enum seat_phase {
    SEAT_VACANT,  /* waiting for Attach */
    SEAT_INVITED, /* waiting for Path, and perhaps a region first */
    SEAT_TAKEN,
    SEAT_LEFT,
};

/* Weights, or a mean gradient, on their way to the trainer. */
struct feed {
    struct stamp stamp;
    const uint8_t *present; /* NULL for all */
    const uint8_t *carried; /* NULL for all */
    size_t next;            /* bucket */
    size_t end;             /* the buckets from here on went early */
    bool in_region;         /* the update wrote them there, so only word of it is owed */
    bool mean;              /* it is a reduce's, and lies in the store's sums */
};

struct seat {
    uint64_t id;
    uint32_t rank;
    bool sitting_out;
    bool absent; /* the round is another member's store, so it pushes nothing and is sent nothing */
    struct wire_dtypes dtypes;
    uint32_t fusion_bytes; /* from its latest push */
    struct store *store;
    enum seat_phase phase;
    struct link *link; /* NULL unless invited or taken */
    struct ticket ticket;
    struct region *region; /* NULL if payloads go by gRPC */
    bool orphaned;         /* when last looked at */
    struct feed feed;
    struct shipment ahead;
    uint8_t carried[]; /* by bucket, from its latest push as a member of a team */
};

struct seat *seat_new(const Wire__Member *member, struct store *store, struct status *status);
void seat_free(struct seat *seat, const struct status *status);

/* Closes the link, and keeps the region. */
void seat_hang_up(struct seat *seat, const struct status *status);

/* The handshake, in order. The region is optional, and its descriptor stays the caller's. */
void seat_invite(struct seat *seat, struct link *link, struct ticket ticket);
void seat_offer_region(struct seat *seat, uint32_t shard, const struct handover *handover);
bool seat_choose_path(struct seat *seat, const Wire__Path *path, struct status *status);

/* Begins a feed of all but the last `early` buckets, which the trainer has and is told to use. */
void seat_owe(struct seat *seat, struct feed feed, size_t early);

static inline bool seat_is_owed(const struct seat *seat)
{
    return seat->link && seat->feed.next < seat->feed.end;
}

static inline Wire__Transport seat_transport(const struct seat *seat)
{
    return seat->region ? region_transport(seat->region) : WIRE__TRANSPORT__TRANSPORT_GRPC;
}

/* What it is being fed. */
static inline struct cargo seat_cargo(const struct seat *seat)
{
    enum dtype dtype = seat->feed.mean ? seat->dtypes.gradient : seat->dtypes.weight;
    return (struct cargo){&seat->store->share, seat->feed.present, dtype, seat->feed.carried,
                          .fusion_bytes = seat->fusion_bytes};
}

/* Where a piece's new weights go in the seat's region. */
struct operand seat_weights(const struct seat *seat, const struct piece *piece);

/* Sends some of what is owed, from the buckets before `limit`, if the link has room. Sets `*fed` if
 * it sent anything. */
bool seat_feed(struct seat *seat, struct batch *batch, size_t limit, bool *fed,
               struct status *status);
