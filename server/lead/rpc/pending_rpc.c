#include "server/lead/rpc/pending_rpc.h"

#include <stdlib.h>

void *pending_rpc_new(struct cluster *cluster, const struct pending_rpc_kind *kind,
                      struct link *link, struct status *status)
{
    if (cluster->pending_rpc_count == MAX_STATE_CALLS) {
        status_set(status, CODE_EXHAUSTED,
                   "the limit of %u reads and other calls for state at once is reached; try again",
                   MAX_STATE_CALLS);
        return NULL;
    }
    struct pending_rpc *pending = calloc(1, kind->bytes);
    if (!pending) {
        status_set_memory(status);
        return NULL;
    }
    pending->kind = kind;
    pending->cluster = cluster;
    pending->link = link;
    LIST_INSERT_HEAD(&cluster->pending_rpcs, pending, entry);
    cluster->pending_rpc_count++;
    return pending;
}

static void end(struct pending_rpc *pending)
{
    LIST_REMOVE(pending, entry);
    pending->cluster->pending_rpc_count--;
    if (pending->kind->clear)
        pending->kind->clear(pending);
    link_close(pending->link, &pending->failure);
    free(pending);
}

bool pending_rpcs_poll(struct cluster *cluster)
{
    bool active = false;
    for (struct pending_rpc *pending = LIST_FIRST(&cluster->pending_rpcs), *next; pending;
         pending = next) {
        next = LIST_NEXT(pending, entry);
        bool goes_on = !(pending->link && pending->link->ended) && pending->failure.code == CODE_OK;
        if (goes_on)
            goes_on = pending->kind->poll(pending, &active);
        if (!goes_on) {
            end(pending);
            active = true;
        }
    }
    return active;
}

void pending_rpcs_end(struct cluster *cluster, const struct status *reason)
{
    for (struct pending_rpc *pending = LIST_FIRST(&cluster->pending_rpcs), *next; pending;
         pending = next) {
        next = LIST_NEXT(pending, entry);
        pending->failure = *reason;
        end(pending);
    }
}
