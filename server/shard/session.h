/* A seat is one member's place at one shard: its link, its region, and the weights owed to it.
 *
 * The lead's Open makes and ends seats. One outlives its link, since a round that has been voted
 * on may still read the region of a trainer that has died. */
#pragma once

#include "common/model/region.h"
#include "common/shm/fd_passing.h"
#include "server/shard/param_store.h"

enum session_phase {
    SESSION_DETACHED,    /* waiting for Attach */
    SESSION_SHM_OFFERED, /* waiting for Path, and perhaps a region first */
    SESSION_ATTACHED,
    SESSION_CLOSED,
};

/* Weights, or a mean gradient, on their way to the trainer. */
struct weight_cursor {
    struct round_id round_id;
    const uint8_t *present; /* NULL for all */
    const uint8_t *carried; /* NULL for all */
    size_t next;            /* bucket */
    size_t end;             /* the buckets from here on went early */
    bool in_region;         /* the update wrote them there, so only word of it is owed */
    bool mean;              /* it is a reduce's, and lies in the store's sums */
};

struct session {
    uint64_t id;
    uint32_t rank;
    bool sitting_out;
    bool absent; /* the round is another member's store, so it pushes nothing and is sent nothing */
    struct wire_dtypes dtypes;
    uint32_t fusion_bytes; /* from its latest push */
    struct param_store *params;
    enum session_phase phase;
    struct link *link; /* NULL unless invited or taken */
    struct ticket ticket;
    struct region *region; /* NULL if payloads go by gRPC */
    bool orphaned;         /* when last looked at */
    struct weight_cursor cursor;
    struct pending_payload ahead;
    uint8_t carried[]; /* by bucket, from its latest push as a member of a team */
};

struct session *session_new(const Wire__Member *member, struct param_store *params,
                            struct status *status);
void session_free(struct session *session, const struct status *status);

/* Closes the link, and keeps the region. */
void session_hang_up(struct session *session, const struct status *status);

/* The handshake, in order. The region is optional, and its descriptor stays the caller's. */
void session_offer_shm(struct session *session, struct link *link, struct ticket ticket);
void session_offer_region(struct session *session, uint32_t shard,
                          const struct fd_passing *fd_passing);
bool session_choose_path(struct session *session, const Wire__Path *path, struct status *status);

/* Begins a feed of all but the last `early` buckets, which the trainer has and is told to use. */
void session_owe(struct session *session, struct weight_cursor cursor, size_t early);

static inline bool session_is_owed(const struct session *session)
{
    return session->link && session->cursor.next < session->cursor.end;
}

static inline Wire__Transport session_transport(const struct session *session)
{
    return session->region ? region_transport(session->region) : WIRE__TRANSPORT__TRANSPORT_GRPC;
}

/* What it is being fed. */
static inline struct payload_layout session_payload_layout(const struct session *session)
{
    enum dtype dtype = session->cursor.mean ? session->dtypes.gradient : session->dtypes.weight;
    return (struct payload_layout){&session->params->layout, session->cursor.present, dtype,
                                   session->cursor.carried, .fusion_bytes = session->fusion_bytes};
}

/* Where a piece's new weights go in the seat's region. */
struct operand session_weights(const struct session *session, const struct tensor_range *range);

/* Sends some of what is owed, from the buckets before `limit`, if the link has room. Sets `*fed` if
 * it sent anything. */
bool session_send_weights(struct session *session, struct batch *batch, size_t limit, bool *fed,
                          struct status *status);
