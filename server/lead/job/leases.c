/* Tells living members from dead ones.
 *
 * A member lives while it is heard on either of its links. When both have closed it has most likely
 * been killed, so it gets only the moment that a living one needs to call again. */
#include <string.h>

#include "common/base/text.h"
#include "server/lead/job/job.h"
#include "server/lead/rpc/pending_rpc.h"

enum {
    ELASTIC_GRACE_MS = 300,
    /* Without min_trainers nobody can go on anyway, and a mistake would cost everyone an error. */
    RIGID_GRACE_MS = 3000,
    /* Long enough for a restarted shard's new address to get through the caches of DNS. */
    REACH_LEASES = 6,
};

/* A lease runs only while some member is heard. When all are silent, as under Ctrl-Z or when this
 * process was the one that stopped, nobody is being held up and nobody is singled out. */
static bool is_silent(const struct job *job)
{
    return job->cluster->now_ms - job->heard_ms > job->cluster->setup.lease_ms / 2;
}

void lease_renew(struct job *job, struct member *member)
{
    uint64_t now_ms = job->cluster->now_ms;
    for (uint32_t rank = 0; is_silent(job) && rank < job->world_size; rank++)
        if (job->members[rank])
            job->members[rank]->renewed_ms = now_ms;
    job->heard_ms = member->renewed_ms = now_ms;
}

static bool is_cut(const struct member *member)
{
    return link_drained(member->link) && (!member->renewals || link_drained(member->renewals));
}

static uint64_t grace_ms(const struct job *job)
{
    const struct lead_setup *setup = &job->cluster->setup;
    uint64_t grace_ms = setup->final ? 0 : job->min_trainers ? ELASTIC_GRACE_MS : RIGID_GRACE_MS;
    return grace_ms < setup->lease_ms ? grace_ms : setup->lease_ms;
}

static bool fail_cut(const struct member *member, struct status *status)
{
    const char *cause = member->link->status.message;
    return fail(status, CODE_ABORTED, "%s", *cause ? cause : "the connection closed");
}

bool lease_check(struct job *job, struct member *member, struct status *status)
{
    const struct cluster *cluster = job->cluster;
    if (member->renewals && member->renewals->waiting) {
        lease_renew(job, member);
        link_skip(member->renewals);
    }
    /* This side ends a link for a message that it cannot take, which calling again would not mend.
     */
    enum code end = link_drained(member->link) ? member->link->status.code : CODE_OK;
    if (end != CODE_OK && end != CODE_CANCELLED && end != CODE_UNAVAILABLE)
        return fail_cut(member, status);
    member->cut_ms = !is_cut(member) ? 0 : member->cut_ms ? member->cut_ms : cluster->now_ms;
    if (member->cut_ms)
        return cluster->now_ms - member->cut_ms < grace_ms(job) || fail_cut(member, status);
    /* A little early, so that the others go on within the lease though the lead looks only now and
     * then. */
    uint64_t limit_ms = cluster->setup.lease_ms - cluster->setup.lease_ms / 100;
    if (is_silent(job) || cluster->now_ms - member->renewed_ms <= limit_ms)
        return true;
    /* If it wakes, UNAVAILABLE has it call again, which is of use if the job has gone on. */
    return fail(status, job->min_trainers ? CODE_UNAVAILABLE : CODE_ABORTED,
                "rank %u was silent for its lease of %g s, so it was put out as "
                "frozen or cut off (STEPWELL_LEASE, on the lead, sets the time)",
                member->rank, (double)cluster->setup.lease_ms / 1000);
}

/* It is put out for good, since to let it call again would be to hold the others up again. */
bool lease_check_reach(const struct job *job, struct member *member, bool attaching,
                       struct status *status)
{
    const struct cluster *cluster = job->cluster;
    uint64_t timeout_ms = REACH_LEASES * cluster->setup.lease_ms;
    bool blocking = attaching && job->min_trainers && cluster_is_whole(cluster) &&
                    members_count_requests(job) >= job->min_trainers;
    member->blocking_ms = !blocking             ? 0
                          : member->blocking_ms ? member->blocking_ms
                                                : cluster->now_ms;
    if (!blocking || cluster->now_ms - member->blocking_ms < timeout_ms)
        return true;
    return fail(status, CODE_ABORTED,
                "for %g s rank %u could not reach a shard that the others do, so it was put out; "
                "check its network",
                (double)timeout_ms / 1000, member->rank);
}

void leases_expel_cut(struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct status status;
        struct member *member = job->members[rank];
        if (member && is_cut(member) && !fail_cut(member, &status))
            members_remove(job, member, &status);
    }
}

/* ---- Renewals for no member. After the lead's restart, they are how it learns of a trainer that
 * is busy, and will come back with its next call. */

struct orphan_lease {
    struct pending_rpc pending;
    uint64_t member;
    char job[MAX_JOB_NAME_BYTES + 1];
    uint64_t heard_ms;
};

static bool give_to_member(const struct cluster *cluster, struct link *link, uint64_t id)
{
    const struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        struct member *member = members_find(job, id);
        if (member) {
            link_close(member->renewals, NULL);
            member->renewals = link;
            return true;
        }
    }
    return false;
}

static bool poll_orphan(struct pending_rpc *pending, bool *active)
{
    struct orphan_lease *orphan = (struct orphan_lease *)pending;
    const struct cluster *cluster = pending->cluster;
    if (give_to_member(cluster, pending->link, orphan->member)) {
        pending->link = NULL;
        return false;
    }
    if (pending->link->waiting) {
        orphan->heard_ms = cluster->now_ms;
        link_skip(pending->link);
        *active = true;
    }
    if (!link_drained(pending->link) &&
        cluster->now_ms - orphan->heard_ms <= cluster->setup.lease_ms)
        return true;
    return fail(&pending->failure, CODE_NOT_FOUND,
                "there is no such member, so no lease to renew; join first");
}

static void end_orphan(struct pending_rpc *pending)
{
    if (pending->link && (pending->link->ended || pending->link->finished))
        pending->cluster->orphan_due_ms = pending->cluster->now_ms + ELASTIC_GRACE_MS;
}

static const struct pending_rpc_kind ORPHAN = {sizeof(struct orphan_lease), poll_orphan,
                                               end_orphan};

bool leases_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__RenewLease *renewal = message_frame(link->waiting)->renew_lease;
    if (give_to_member(cluster, link, renewal->member))
        return true;
    struct orphan_lease *orphan = pending_rpc_new(cluster, &ORPHAN, link, status);
    if (orphan) {
        orphan->member = renewal->member;
        text_format(orphan->job, sizeof orphan->job, "%s", renewal->job);
    }
    return orphan != NULL;
}

bool leases_expect_more(const struct job *job)
{
    const struct pending_rpc *pending;
    LIST_FOREACH (pending, &job->cluster->pending_rpcs, entry) {
        const struct orphan_lease *orphan = (const struct orphan_lease *)pending;
        if (pending->kind == &ORPHAN && strcmp(orphan->job, job->name) == 0 &&
            !members_find(job, orphan->member))
            return true;
    }
    return job->cluster->now_ms < job->cluster->orphan_due_ms;
}
