/* A route is a trainer's way to one shard. It settles on a transport, pushes that shard's share of
 * the gradient, and collects its share of the weights. Each poll does a slice of the work. */
#pragma once

#include "client/core/exchange.h"

enum shard_channel_phase {
    SHARD_CHANNEL_CALLING,  /* waiting for the ShmOffer */
    SHARD_CHANNEL_OFFERING, /* trying to pass a region */
    SHARD_CHANNEL_OFFERED,  /* waiting for Mapped */
    SHARD_CHANNEL_IDLE,
    SHARD_CHANNEL_PUSHING,
    SHARD_CHANNEL_COLLECTING,
};

struct shard_channel {
    uint32_t shard;
    const char *address;
    struct exchange *exchange;
    struct link *link;
    const struct shard_layout *layout;
    enum shard_channel_phase phase;

    Wire__Path path;
    char reason[MAX_REASON_BYTES + 1];
    struct region *region; /* one of the depot's; NULL for gRPC */
    bool offers_device;    /* the region to offer next is on the device */
    char socket[FD_PASSING_NAME_BYTES];
    struct ticket ticket;
    uint64_t offer_deadline_ms;

    size_t next;      /* the bucket to push or collect */
    size_t end;       /* where that stops, for now */
    size_t announced; /* the buckets before this have their weights in the region */
    uint64_t mark;
    struct pending_payload ahead;
    bool nonfinite; /* something written to the region was not finite */

    /* An early push. */
    bool early_push;   /* the caller may yet change what is being pushed */
    size_t unchecked;  /* the buckets before this went as guesses, and have not been compared */
    uint64_t checksum; /* of those */

    /* Early weights, oldest first. They wait here, so a lost bet leaves the model untouched. */
    struct message *held;
    struct message *last_held;
    size_t held_buckets;
    bool paced; /* the push waits for them */
    bool confirmed;
};

/* ---- shard_channel_attach.c */

/* `channel` comes with its first five fields. `gpu` is the shard's. */
void shard_channel_attach(struct shard_channel *channel, uint64_t session, const char *gpu);

/* shard_channel_poll() for the phases before SHARD_CHANNEL_IDLE. */
bool shard_channel_negotiate(struct shard_channel *channel, uint64_t now_ms, bool *active,
                             struct status *status);

/* ---- shard_channel.c */

/* Gives up an unfinished push, and any early weights. */
void shard_channel_stop(struct shard_channel *channel);

/* Sets `*active` if there was anything to do. */
bool shard_channel_poll(struct shard_channel *channel, uint64_t now_ms, bool *active,
                        struct status *status);

/* For the two files below. */
struct payload_layout shard_channel_payload_layout(const struct shard_channel *channel,
                                                   enum dtype dtype, bool backward);

/* Where a piece is pushed from or collected into: the team's line, or else the caller's tensor. */
struct operand shard_channel_locate(const struct shard_channel *channel,
                                    const struct tensor_range *range, const void *tensor);

/* Idles the route if the device has caught up. */
bool shard_channel_settle(struct shard_channel *channel, struct status *status);

/* ---- shard_channel_push.c */

/* Begins on what the depot has in hand. The route is idle again when it is done. */
void shard_channel_push(struct shard_channel *channel);

/* The same, but it pushes only what shard_channel_release() lets go, until
 * shard_channel_stop_early_push(). */
void shard_channel_push_early(struct shard_channel *channel);

/* Lets go the buckets that need no tensor before `first_tensor`. */
void shard_channel_release(struct shard_channel *channel, size_t first_tensor);
void shard_channel_stop_early_push(struct shard_channel *channel);

/* Compares some more of the guesses with the caller's memory as it now is. They were right if
 * `checksum` is 0 once nothing is `unchecked`. */
bool shard_channel_check_early_push(struct shard_channel *channel, struct status *status);

bool shard_channel_advance_push(struct shard_channel *channel, bool *active, struct status *status);

/* ---- shard_channel_collect.c */

/* Begins on what the depot has in hand. With `pull`, the shard is asked for weights that no
 * decision has sent. The route is idle again when it is done. */
void shard_channel_collect(struct shard_channel *channel, bool pull);

/* Whether a collection is past every tensor before `count`. */
bool shard_channel_has_collected(const struct shard_channel *channel, size_t count);

/* Takes early weights if those are what is waiting, whatever the phase. Weights of an unknown kind
 * fail. */
bool shard_channel_hold(struct shard_channel *channel, bool *active, struct status *status);
void shard_channel_drop_held(struct shard_channel *channel);

bool shard_channel_advance_collection(struct shard_channel *channel, bool *active,
                                      struct status *status);
