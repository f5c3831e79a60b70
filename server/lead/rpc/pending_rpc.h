/* A pending RPC is a call that the lead cannot answer at once, and so polls until it can. Each kind
 * is a struct whose first field is a `struct pending_rpc`. */
#pragma once

#include "server/lead/cluster.h"

struct pending_rpc {
    LIST_ENTRY(pending_rpc) entry;
    const struct pending_rpc_kind *kind;
    struct cluster *cluster;
    struct link *link;     /* the kind sets it to NULL if it hands the call to someone else */
    struct status failure; /* what the call ends with; setting an error ends it */
};

struct pending_rpc_kind {
    size_t bytes; /* of the kind's struct */
    /* Returns false once the call is over. Sets `*active` if there was anything to do. */
    bool (*poll)(struct pending_rpc *pending, bool *active);
    /* Frees what the kind's struct holds, however far the call has got. May be NULL. */
    void (*clear)(struct pending_rpc *pending);
};

/* Returns a struct of the kind, zeroed but for its first field, and takes the link. Returns NULL if
 * there is no memory, or too many calls are pending. */
void *pending_rpc_new(struct cluster *cluster, const struct pending_rpc_kind *kind,
                      struct link *link, struct status *status);

/* Polls each pending RPC, and ends those that are over. Returns whether there was anything to do.
 */
bool pending_rpcs_poll(struct cluster *cluster);

void pending_rpcs_end(struct cluster *cluster, const struct status *reason);
