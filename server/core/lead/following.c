#include "server/core/lead/following.h"

#include "common/text.h"
#include "server/core/lead/job.h"

enum {
    /* With no storage, trainers wait this many leases for a shard before they are told the worst.
     */
    HOPE_LEASES = 3,
    /* How long a shard that must stop waits for another that is away, without which nothing can be
     * saved. */
    RETIRING_PATIENCE_MS = 2000,
    BEAT_MS = 500,
};

/* ---- Going */

/* For the shards that cluster_name_away() names. */
static const char *was_or_were(const struct cluster *cluster)
{
    return cluster->setup.shards - cluster->enlisted + cluster->retiring > 1 ? "were" : "was";
}

static void lose(struct cluster *cluster, uint32_t shard, const struct status *reason)
{
    struct status loss;
    status_set(&loss, reason->code == CODE_INVALID ? CODE_INVALID : CODE_UNAVAILABLE,
               "shard %u (%s) was lost: %s", shard, cluster->followers[shard].address,
               *reason->message ? reason->message : "the connection closed");
    cluster_report(cluster, "", "%s", loss.message);
    cluster_dismiss(cluster, shard, &loss);
    loss.code = CODE_UNAVAILABLE;
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        job_interrupt(job, &loss);
        if (cluster->setup.final)
            job_fail(job, loss.message);
    }
}

/* The jobs stay as they are, in case it does come back. */
static void give_up_hope(struct cluster *cluster)
{
    uint64_t patience_ms = HOPE_LEASES * cluster->setup.lease_ms;
    if (cluster->setup.storage.call || cluster->enlisted == cluster->setup.shards ||
        cluster->now_ms - cluster->lost_ms < patience_ms)
        return;
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        if (!job->has_weights || (job->member_count == 0 && LIST_EMPTY(&job->holds.list)))
            continue;
        char away[WAITING_TEXT_BYTES];
        struct status status;
        cluster_name_away(cluster, away, sizeof away);
        status_set(&status, CODE_DATA_LOSS,
                   "%s %s lost over %g s ago, and there is no checkpoint, as the cluster has no "
                   "--checkpoint-storage; unless it comes back with its state, run `stepwell "
                   "delete` on the job",
                   away, was_or_were(cluster), (double)patience_ms / 1000);
        job_turn_away(job, &status);
    }
}

/* ---- Coming */

static bool holds_epoch(const Wire__Enlist *enlist, uint64_t epoch)
{
    for (size_t i = 0; i < enlist->n_epochs; i++)
        if (epoch && enlist->epochs[i] == epoch)
            return true;
    return false;
}

static void drop_strays(const struct cluster *cluster, struct link *link,
                        const Wire__Enlist *enlist)
{
    for (size_t i = 0; i < enlist->n_epochs; i++) {
        bool known = false;
        const struct job *job;
        TAILQ_FOREACH (job, &cluster->jobs, entry)
            known |= job->phase == JOB_HELD && (job->stamp.epoch == enlist->epochs[i] ||
                                                job->former_epoch == enlist->epochs[i]);
        if (!known)
            frame_send(link, (struct stamp){.epoch = enlist->epochs[i]},
                       &((Wire__Drop)WIRE__DROP__INIT).base, NULL);
    }
}

bool following_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__Frame *frame = link_peek(link);
    if (frame->body_case != WIRE__FRAME__BODY_ENLIST)
        return fail_unexpected(status, frame, "in place of Enlist");
    const Wire__Enlist *enlist = frame->enlist;
    if (!cluster_check_enlist(cluster, enlist, status)) {
        cluster_report(cluster, "", "a shard was refused: %s", status->message);
        return false;
    }
    status_set(status, CODE_UNAVAILABLE, "it has called again");
    if (cluster->followers[enlist->shard].link)
        lose(cluster, enlist->shard, status);
    cluster_enlist(cluster, link, enlist);
    drop_strays(cluster, link, enlist);
    char cause[600];
    text_format(cause, sizeof cause, "shard %u (%s) was lost, and came back empty", enlist->shard,
                enlist->address);
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        if (job->phase != JOB_HELD)
            continue;
        if (holds_epoch(enlist, job->stamp.epoch) || holds_epoch(enlist, job->former_epoch))
            job_remind(job, link);
        else
            job_recover(job, cause);
    }
    link_skip(link);
    return true;
}

/* ---- Retiring */

/* Returns whether the shards no longer hold anything of the job that could yet be saved. */
static bool put_away(struct job *job, const char *cause)
{
    struct cluster *cluster = job->cluster;
    if (job->has_weights && cluster->setup.storage.call) {
        bool possible = cluster->enlisted == cluster->setup.shards;
        if (possible ? !saves_park(job) : cluster->now_ms - cluster->lost_ms < RETIRING_PATIENCE_MS)
            return false;
        if (!possible && !stamp_equal(job->saves.saved, outcome_stamp(&job->last))) {
            status_set(
                &cluster->unsaved, CODE_UNAVAILABLE,
                "job '%s' is not saved, as a shard was away; it will go back to its checkpoint",
                job->name);
            cluster_report(cluster, "", "%s", cluster->unsaved.message);
        }
    }
    /* A cluster that ends with its program has nobody left to tell. */
    if (!cluster->setup.final || job->member_count > 0 || cluster->setup.storage.call)
        job_recover(job, cause);
    return true;
}

static void tell_retiring(struct cluster *cluster, const ProtobufCMessage *body, bool dismiss)
{
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++) {
        if (!cluster->followers[shard].retiring)
            continue;
        frame_send(cluster->followers[shard].link, (struct stamp){0}, body, NULL);
        if (dismiss)
            cluster_dismiss(cluster, shard, NULL);
    }
}

static bool see_off(struct cluster *cluster)
{
    char cause[WAITING_TEXT_BYTES];
    cluster_name_away(cluster, cause, sizeof cause);
    text_append(cause, sizeof cause, " %s stopped%s", was_or_were(cluster),
                cluster->enlisted < cluster->setup.shards ? " or lost" : "");
    bool ready = true;
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry)
        ready &= put_away(job, cause);
    if (ready) {
        Wire__Error error = error_from_status(&cluster->unsaved);
        Wire__Release release = WIRE__RELEASE__INIT;
        release.error = cluster->unsaved.code == CODE_OK ? NULL : &error;
        log_line(&cluster->setup.log, LOG_INFO, "%s", cause);
        tell_retiring(cluster, &release.base, true);
        cluster->unsaved.code = CODE_OK;
    } else if (cluster->now_ms - cluster->beat_ms >= BEAT_MS) {
        cluster->beat_ms = cluster->now_ms;
        tell_retiring(cluster, &((Wire__Heartbeat)WIRE__HEARTBEAT__INIT).base, false);
    }
    return ready;
}

/* ---- Hearing */

/* What concerns a job that is gone is dropped. A Headway has an id, and outlasts an epoch. */
static bool hear(struct cluster *cluster, uint32_t shard, const struct message *message,
                 struct status *status)
{
    const Wire__Frame *frame = message_frame(message);
    struct job *job;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_RETIRE:
        cluster->retiring += !cluster->followers[shard].retiring;
        cluster->followers[shard].retiring = true;
        return true;
    case WIRE__FRAME__BODY_HEADWAY:
    case WIRE__FRAME__BODY_CREATED:
    case WIRE__FRAME__BODY_VOTE:
    case WIRE__FRAME__BODY_COMPLAINT:
        TAILQ_FOREACH (job, &cluster->jobs, entry)
            if ((frame->body_case == WIRE__FRAME__BODY_HEADWAY ||
                 job->stamp.epoch == frame->epoch) &&
                !job_hear_shard(job, shard, message, status))
                return false;
        return true;
    default:
        return fail_unexpected(status, frame, "from a shard");
    }
}

static bool poll_shard(struct cluster *cluster, uint32_t shard)
{
    struct link *link = cluster->followers[shard].link;
    struct status status;
    if (!link || !(link->waiting || link_drained(link)))
        return false;
    if (!link->waiting)
        lose(cluster, shard, &link->status);
    else if (hear(cluster, shard, link->waiting, &status))
        link_skip(link);
    else
        lose(cluster, shard, &status);
    return true;
}

bool following_poll(struct cluster *cluster)
{
    bool active = false;
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        active |= poll_shard(cluster, shard);
    give_up_hope(cluster);
    return (cluster->retiring > 0 && see_off(cluster)) || active;
}
