/* A duty is a call that the lead cannot answer at once. Each kind is a struct that starts with one.
 */
#pragma once

#include "server/lead/cluster.h"

struct pending_rpc {
    LIST_ENTRY(pending_rpc) entry;
    const struct pending_rpc_kind *kind;
    struct cluster *cluster;
    struct link *link;     /* NULL once it has been passed on */
    struct status failure; /* what the call ends with */
};

struct pending_rpc_kind {
    size_t bytes;
    /* False once the duty is over. Sets `*active` if there was anything to do. */
    bool (*poll)(struct pending_rpc *pending, bool *active);
    /* Frees what the duty holds, however far it has got. NULL if there is nothing. */
    void (*clear)(struct pending_rpc *pending);
};

/* The rest of the kind's struct is zeroed. Takes the link if it succeeds. */
void *pending_rpc_new(struct cluster *cluster, const struct pending_rpc_kind *kind,
                      struct link *link, struct status *status);

/* Returns whether there was anything to do. */
bool pending_rpcs_poll(struct cluster *cluster);
void pending_rpcs_end(struct cluster *cluster, const struct status *reason);
