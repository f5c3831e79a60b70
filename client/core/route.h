/* A route is a trainer's way to one shard. It settles on a transport, pushes that shard's share of
 * the gradient, and collects its share of the weights. Each poll does a slice of the work. */
#pragma once

#include "common/handover.h"
#include "common/region.h"
#include "kernels/batch.h"

/* What a trainer's routes have in common. */
struct depot {
    const struct model *model;
    struct wire_dtypes dtypes;
    /* NULL to use gRPC only. Otherwise as handover_send(). */
    bool (*hand_over)(const char *socket, const struct ticket *ticket, int descriptor,
                      struct status *status);
    struct region *region; /* made for the first shard that might take it */
    struct batch *batch;

    /* The caller's memory, by tensor. The network holds `loan` while it refers to any. */
    void **weights;
    const void **gradients;
    struct loan *loan;

    /* The push or the collection in hand. */
    struct stamp stamp;
    const uint8_t *present; /* NULL for all */
    bool assign;
};

enum route_phase {
    ROUTE_CALLING, /* waiting for the Invitation */
    ROUTE_OFFERED, /* waiting for Mapped */
    ROUTE_IDLE,
    ROUTE_PUSHING,
    ROUTE_COLLECTING,
};

struct route {
    uint32_t shard;
    const char *address;
    struct depot *depot;
    struct link *link;
    struct share share;
    enum route_phase phase;

    Wire__Path path;
    char reason[MAX_REASON_BYTES + 1];
    uint64_t probe;
    uint64_t offer_deadline_ms;

    size_t next;      /* the bucket to push or collect */
    size_t announced; /* the buckets before this have their weights in the region */
    uint64_t mark;
    bool nonfinite;
};

/* `route` comes with its shard, address, depot and link. On failure it still needs freeing. */
bool route_open(struct route *route, const Wire__Welcome *welcome, struct status *status);
void route_free(struct route *route);

/* Each begins on what the depot has in hand, in place of anything unfinished. With `pull`, the
 * shard is asked for weights that no decision has sent. The route is idle again when it is done. */
void route_push(struct route *route);
void route_collect(struct route *route, bool pull);

/* Sets `*active` if there was anything to do. */
bool route_poll(struct route *route, uint64_t now_ms, bool *active, struct status *status);
