#include "server/core/lead/following.h"

#include "common/text.h"
#include "server/core/lead/duty.h"
#include "server/core/lead/job.h"

enum {
    /* With no storage, trainers wait this many leases for a shard before they are told the worst.
     */
    HOPE_LEASES = 3,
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

static bool refuse(struct cluster *cluster, const struct status *status)
{
    cluster_report(cluster, "", "a shard was refused: %s", status->message);
    return false;
}

static bool admit(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__Enlist *enlist = message_frame(link->waiting)->enlist;
    if (!cluster_check_enlist(cluster, enlist, status))
        return refuse(cluster, status);
    if (*enlist->storage_failure)
        cluster_report(cluster, "",
                       "shard %u could not write to the checkpoint storage when it started: %s",
                       enlist->shard, enlist->storage_failure);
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

/* An Enlist that waits while the lead looks in its own storage for the shard's mark. */
struct storage_check {
    struct duty duty;
    struct link *errand;
};

/* Only a mark that is known to be absent refuses the shard: an outage does not. */
static bool poll_storage_check(struct duty *duty, bool *active)
{
    (void)active;
    const struct link *errand = ((struct storage_check *)duty)->errand;
    const Wire__Enlist *enlist = message_frame(duty->link->waiting)->enlist;
    struct status status;
    if (!link_drained(errand))
        return true;
    if (errand->status.code == CODE_NOT_FOUND) {
        status_set(
            &duty->failure, CODE_INVALID,
            "shard %u (%s) has another checkpoint storage than the lead's %s; give every shard "
            "the same one, so a folder must be on a file system that they share",
            enlist->shard, enlist->address, errand->status.message);
        refuse(duty->cluster, &duty->failure);
    } else if (admit(duty->cluster, duty->link, &status)) {
        duty->link = NULL;
    } else {
        duty->failure = status;
    }
    return false;
}

static void clear_storage_check(struct duty *duty)
{
    link_close(((struct storage_check *)duty)->errand, NULL);
}

/* A shard that holds jobs is never refused for its storage, since that would end it. */
bool following_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct duty_kind kind = {sizeof(struct storage_check), poll_storage_check,
                                          clear_storage_check};
    const struct storage *storage = &cluster->setup.storage;
    const Wire__Frame *frame = link_peek(link);
    if (frame->body_case != WIRE__FRAME__BODY_ENLIST)
        return fail_unexpected(status, frame, "in place of Enlist");
    const Wire__Enlist *enlist = frame->enlist;
    if (!cluster_check_enlist(cluster, enlist, status))
        return refuse(cluster, status);
    bool is_checked = storage->call && enlist->n_epochs == 0;
    if (is_checked && !enlist->has_storage) {
        status_set(status, CODE_INVALID,
                   "shard %u (%s) has no --checkpoint-storage, but the lead has; give every shard "
                   "the same one",
                   enlist->shard, enlist->address);
        return refuse(cluster, status);
    }
    if (!is_checked || !enlist->storage_id || enlist->storage_id == storage->id)
        return admit(cluster, link, status);
    Wire__Errand errand = errand_of(WIRE__ERRAND__KIND__KIND_IDENTIFY, "", 0);
    errand.storage_id = enlist->storage_id;
    struct storage_check *check = duty_new(cluster, &kind, link, status);
    if (check)
        check->errand = storage_run(storage, &errand, &check->duty.failure);
    return check != NULL;
}

/* ---- Retiring */

/* Returns whether the shards no longer hold anything of the job that could yet be saved. */
static bool put_away(struct job *job, const char *cause)
{
    struct cluster *cluster = job->cluster;
    if (job->has_weights && cluster->setup.storage.call) {
        bool possible = cluster->enlisted == cluster->setup.shards;
        /* A shard that is away may come back with its state. Members of a job that is saved, but
         * not parked, would be told of a rollback. */
        bool has_loss = !saves_is_current(job) || (job->member_count > 0 && !job->saves.parked);
        if (possible ? !saves_park(job) : has_loss && cluster->now_ms < cluster->stop_by_ms)
            return false;
        if (!possible && !saves_is_current(job)) {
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

static void hear_retire(struct cluster *cluster, uint32_t shard, const Wire__Retire *retire)
{
    uint64_t timeout_ms = retire->timeout_ms < UINT32_MAX ? retire->timeout_ms : UINT32_MAX;
    if (cluster->retiring == 0 || cluster->now_ms + timeout_ms < cluster->stop_by_ms)
        cluster->stop_by_ms = cluster->now_ms + timeout_ms;
    cluster->retiring += !cluster->followers[shard].retiring;
    cluster->followers[shard].retiring = true;
}

/* What concerns a job that is gone is dropped. A Headway has an id, and outlasts an epoch. */
static bool hear(struct cluster *cluster, uint32_t shard, const struct message *message,
                 struct status *status)
{
    const Wire__Frame *frame = message_frame(message);
    struct job *job;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_RETIRE:
        hear_retire(cluster, shard, frame->retire);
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
