/* A route is a trainer's way to one shard. It settles on a transport, pushes that shard's share of
 * the gradient, and collects its share of the weights. Each poll does a slice of the work. */
#pragma once

#include "client/core/depot.h"

enum route_phase {
    ROUTE_CALLING,  /* waiting for the Invitation */
    ROUTE_OFFERING, /* trying to pass a region */
    ROUTE_OFFERED,  /* waiting for Mapped */
    ROUTE_IDLE,
    ROUTE_PUSHING,
    ROUTE_COLLECTING,
};

struct route {
    uint32_t shard;
    const char *address;
    struct depot *depot;
    struct link *link;
    const struct share *share;
    enum route_phase phase;

    Wire__Path path;
    char reason[MAX_REASON_BYTES + 1];
    struct region *region; /* one of the depot's; NULL for gRPC */
    bool offers_device;    /* the region to offer next is on the device */
    char socket[HANDOVER_NAME_BYTES];
    struct ticket ticket;
    uint64_t offer_deadline_ms;

    size_t next;      /* the bucket to push or collect */
    size_t announced; /* the buckets before this have their weights in the region */
    uint64_t mark;
    struct shipment ahead;
    bool nonfinite; /* something written to the region was not finite */
};

/* ---- route_attach.c */

/* `route` comes with its first five fields. `gpu` is the shard's. */
void route_attach(struct route *route, uint64_t seat, const char *gpu);

/* route_poll() for the phases before ROUTE_IDLE. */
bool route_negotiate(struct route *route, uint64_t now_ms, bool *active, struct status *status);

/* ---- route.c */

/* Gives up an unfinished push. */
void route_stop(struct route *route);

/* Each begins on what the depot has in hand. With `pull`, the
 * shard is asked for weights that no decision has sent. The route is idle again when it is done. */
void route_push(struct route *route);
void route_collect(struct route *route, bool pull);

/* Sets `*active` if there was anything to do. */
bool route_poll(struct route *route, uint64_t now_ms, bool *active, struct status *status);
