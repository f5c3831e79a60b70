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
    size_t end;       /* where that stops, for now */
    size_t announced; /* the buckets before this have their weights in the region */
    uint64_t mark;
    struct shipment ahead;
    bool nonfinite; /* something written to the region was not finite */

    /* An early push. */
    bool guessing;     /* the caller may yet change what is being pushed */
    size_t unchecked;  /* the buckets before this went as guesses, and have not been compared */
    uint64_t checksum; /* of those */

    /* Early weights, oldest first. They wait here, so a lost bet leaves the model untouched. */
    struct message *held;
    struct message *last_held;
    size_t held_buckets;
    bool paced; /* the push waits for them */
    bool confirmed;
};

/* ---- route_attach.c */

/* `route` comes with its first five fields. `gpu` is the shard's. */
void route_attach(struct route *route, uint64_t seat, const char *gpu);

/* route_poll() for the phases before ROUTE_IDLE. */
bool route_negotiate(struct route *route, uint64_t now_ms, bool *active, struct status *status);

/* ---- route.c */

/* Gives up an unfinished push, and any early weights. */
void route_stop(struct route *route);

/* Sets `*active` if there was anything to do. */
bool route_poll(struct route *route, uint64_t now_ms, bool *active, struct status *status);

/* For the two files below. */
struct cargo route_cargo(const struct route *route, enum dtype dtype, bool backward);

/* Where a piece is pushed from or collected into: the team's line, or else the caller's tensor. */
struct operand route_locate(const struct route *route, const struct piece *piece,
                            const void *tensor);

/* Idles the route if the device has caught up. */
bool route_settle(struct route *route, struct status *status);

/* ---- route_push.c */

/* Begins on what the depot has in hand. The route is idle again when it is done. */
void route_push(struct route *route);

/* The same, but it pushes only what route_release() lets go, until route_stop_guessing(). */
void route_push_early(struct route *route);

/* Lets go the buckets that need no tensor before `first_tensor`. */
void route_release(struct route *route, size_t first_tensor);
void route_stop_guessing(struct route *route);

/* Compares some more of the guesses with the caller's memory as it now is. They were right if
 * `checksum` is 0 once nothing is `unchecked`. */
bool route_check_guesses(struct route *route, struct status *status);

bool route_advance_push(struct route *route, bool *active, struct status *status);

/* ---- route_collect.c */

/* Begins on what the depot has in hand. With `pull`, the shard is asked for weights that no
 * decision has sent. The route is idle again when it is done. */
void route_collect(struct route *route, bool pull);

/* Whether a collection is past every tensor before `count`. */
bool route_has_collected(const struct route *route, size_t count);

/* Takes early weights if those are what is waiting, whatever the phase. Weights of an unknown kind
 * fail. */
bool route_hold(struct route *route, bool *active, struct status *status);
void route_drop_held(struct route *route);

bool route_advance_collection(struct route *route, bool *active, struct status *status);
