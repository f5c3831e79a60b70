#include "server/lead/job/leases.h"

#include <string.h>

#include "server/lead/job/job.h"

enum {
    /* Without min_trainers the other members cannot go on anyway, and removing a living member by
     * mistake would cost them all an error. So the grace is longer. */
    RIGID_GRACE_MS = 3000,
    /* This many leases let a restarted shard's new address get through the caches of DNS. */
    REACH_LEASES = 6,
};

/* Leases run only while the lead hears from some member. When all are silent, as under Ctrl-Z or
 * when it was the lead that stopped, no member is holding up another, so none is singled out. */
static bool is_job_silent(const struct job *job)
{
    return job->cluster->now_ms - job->lease_heard_ms > job->cluster->setup.lease_ms / 2;
}

static void renew(struct job *job, struct member *member)
{
    uint64_t now_ms = job->cluster->now_ms;
    if (is_job_silent(job)) {
        FOR_EACH_MEMBER (other, job)
            other->lease.renewed_ms = now_ms;
    }
    member->lease.renewed_ms = now_ms;
    job->lease_heard_ms = now_ms;
}

void lease_set_renewals(struct member *member, struct link *link)
{
    link_close(member->lease.renewals, NULL);
    member->lease.renewals = link;
}

void lease_note_control_message(struct job *job, struct member *member)
{
    renew(job, member);
    member->lease.last_control_ms = job->cluster->now_ms;
}

static bool is_disconnected(const struct member *member)
{
    const struct link *renewals = member->lease.renewals;
    return link_at_eof(member->link) && (!renewals || link_at_eof(renewals));
}

static bool fail_disconnected(const struct member *member, struct status *status)
{
    const char *cause = member->link->status.message;
    return fail(status, CODE_ABORTED, "%s", *cause ? cause : "the connection closed");
}

/* Returns how long a disconnected member has to call again. */
static uint64_t grace_ms(const struct job *job)
{
    const struct lead_setup *setup = &job->cluster->setup;
    if (setup->final)
        return 0;
    uint64_t grace_ms = job->members.min_trainers ? ELASTIC_GRACE_MS : RIGID_GRACE_MS;
    return grace_ms < setup->lease_ms ? grace_ms : setup->lease_ms;
}

/* Takes back the word that this lead is final, from which the member would conclude that a call
 * that ends is a lead that is gone for good. */
static void invite_back(const struct job *job, const struct member *member)
{
    Wire__HeartbeatReply reply = WIRE__HEARTBEAT_REPLY__INIT;
    reply.member = member->id;
    reply.lease_ms = job->cluster->setup.lease_ms;
    frame_send(member->link, job->round.id, &reply.base, NULL);
}

bool lease_poll(struct job *job, struct member *member, struct status *status)
{
    const struct cluster *cluster = job->cluster;
    struct member_lease *lease = &member->lease;
    if (lease->renewals && lease->renewals->waiting) {
        renew(job, member);
        link_skip(lease->renewals);
    }

    /* Any other code means that the lead's side ended the stream for a message which it could not
     * take. Calling again would not mend that. */
    enum code end = link_at_eof(member->link) ? member->link->status.code : CODE_OK;
    if (end != CODE_OK && end != CODE_CANCELLED && end != CODE_UNAVAILABLE)
        return fail_disconnected(member, status);

    if (!is_disconnected(member))
        lease->disconnected_ms = 0;
    else if (!lease->disconnected_ms)
        lease->disconnected_ms = cluster->now_ms;
    if (lease->disconnected_ms) {
        if (cluster->now_ms - lease->disconnected_ms < grace_ms(job))
            return true;
        return fail_disconnected(member, status);
    }

    /* The lease ends 1% early, so that the other members go on within it although the lead is
     * polled only now and then. */
    uint64_t timeout_ms = cluster->setup.lease_ms - cluster->setup.lease_ms / 100;
    if (is_job_silent(job) || cluster->now_ms - lease->renewed_ms <= timeout_ms)
        return true;
    /* UNAVAILABLE has a trainer that wakes up call again, which is of use only in an elastic job.
     */
    if (job->members.min_trainers && cluster->setup.final)
        invite_back(job, member);
    return fail(status, job->members.min_trainers ? CODE_UNAVAILABLE : CODE_ABORTED,
                "rank %u was silent for its lease of %g s, so it was expelled as "
                "frozen or cut off (STEPWELL_LEASE, on the lead, sets the time)",
                member->rank, (double)cluster->setup.lease_ms / 1000);
}

bool lease_check_reach(const struct job *job, struct member *member, bool attaching,
                       struct status *status)
{
    const struct cluster *cluster = job->cluster;
    struct member_lease *lease = &member->lease;
    uint32_t min_trainers = job->members.min_trainers;
    bool is_blocking = attaching && min_trainers && cluster_is_whole(cluster) &&
                       !partitions_are_applying(job) && members_count_requests(job) >= min_trainers;
    if (!is_blocking) {
        lease->blocking_ms = 0;
        return true;
    }
    if (!lease->blocking_ms)
        lease->blocking_ms = cluster->now_ms;
    uint64_t timeout_ms = REACH_LEASES * cluster->setup.lease_ms;
    if (cluster->now_ms - lease->blocking_ms < timeout_ms)
        return true;
    /* ABORTED is final. If the trainer called again, it would hold the other members up again. */
    return fail(status, CODE_ABORTED,
                "for %g s rank %u could not reach a shard that the others do, so it was expelled; "
                "check its network",
                (double)timeout_ms / 1000, member->rank);
}

void lease_remove_if_disconnected(struct job *job, struct member *member)
{
    if (!is_disconnected(member))
        return;
    struct status status;
    fail_disconnected(member, &status);
    members_remove(job, member, &status);
}

bool leases_expect_more(const struct job *job)
{
    const struct orphan_lease *orphan;
    LIST_FOREACH (orphan, &job->cluster->orphan_leases, entry)
        if (strcmp(orphan->job, job->name) == 0 && !members_find(job, orphan->member))
            return true;
    return job->cluster->now_ms < job->cluster->orphan_grace_ends_ms;
}
