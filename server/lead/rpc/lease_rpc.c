/* A trainer's second Control call, on which its background thread only renews its lease. If the
 * lead does not know the member, as after a restart, the call waits as an orphan until the trainer
 * joins. */
#include "common/base/text.h"
#include "server/lead/rpc/handlers.h"
#include "server/lead/rpc/pending_rpc.h"

struct lease_rpc {
    struct pending_rpc pending;
    struct orphan_lease orphan;
    uint64_t renewed_ms;
};

/* Takes the link if some job has the member. */
static bool give_to_member(const struct cluster *cluster, struct link *link, uint64_t id)
{
    const struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        struct member *member = members_find(job, id);
        if (member) {
            lease_set_renewals(member, link);
            return true;
        }
    }
    return false;
}

static bool poll_orphan(struct pending_rpc *pending, bool *active)
{
    struct lease_rpc *call = (struct lease_rpc *)pending;
    const struct cluster *cluster = pending->cluster;
    if (give_to_member(cluster, pending->link, call->orphan.member)) {
        pending->link = NULL;
        return false;
    }
    if (pending->link->waiting) {
        call->renewed_ms = cluster->now_ms;
        link_skip(pending->link);
        *active = true;
    }
    if (link_at_eof(pending->link) || cluster->now_ms - call->renewed_ms > cluster->setup.lease_ms)
        return fail(&pending->failure, CODE_NOT_FOUND,
                    "there is no such member, so no lease to renew; join first");
    return true;
}

static void clear_orphan(struct pending_rpc *pending)
{
    LIST_REMOVE(&((struct lease_rpc *)pending)->orphan, entry);
    if (pending->link && (pending->link->ended || pending->link->finished))
        pending->cluster->orphan_grace_ends_ms = pending->cluster->now_ms + ELASTIC_GRACE_MS;
}

bool lease_rpc_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct lease_rpc), poll_orphan,
                                                 clear_orphan};
    const Wire__RenewLease *renewal = message_frame(link->waiting)->renew_lease;
    if (give_to_member(cluster, link, renewal->member))
        return true;
    struct lease_rpc *call = pending_rpc_new(cluster, &kind, link, status);
    if (!call)
        return false;
    call->orphan.member = renewal->member;
    text_format(call->orphan.job, sizeof call->orphan.job, "%s", renewal->job);
    LIST_INSERT_HEAD(&cluster->orphan_leases, &call->orphan, entry);
    return true;
}
