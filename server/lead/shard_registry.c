#include "server/lead/shard_registry.h"

#include "common/base/text.h"
#include "server/lead/job/job.h"
#include "server/lead/rpc/pending_rpc.h"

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
    return cluster->setup.shards - cluster->registered + cluster->draining > 1 ? "were" : "was";
}

static void lose(struct cluster *cluster, uint32_t shard, const struct status *reason)
{
    struct status loss;
    status_set(&loss, reason->code == CODE_INVALID ? CODE_INVALID : CODE_UNAVAILABLE,
               "shard %u (%s) was lost: %s", shard, cluster->peers[shard].address,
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
    uint64_t timeout_ms = HOPE_LEASES * cluster->setup.lease_ms;
    if (cluster->setup.storage.call || cluster->registered == cluster->setup.shards ||
        cluster->now_ms - cluster->lost_ms < timeout_ms)
        return;
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        if (!job->has_weights || (job->member_count == 0 && LIST_EMPTY(&job->pins.list)))
            continue;
        char away[WAITING_TEXT_BYTES];
        struct status status;
        cluster_name_away(cluster, away, sizeof away);
        status_set(&status, CODE_DATA_LOSS,
                   "%s %s lost over %g s ago, and there is no checkpoint, as the cluster has no "
                   "--checkpoint-storage; unless it comes back with its state, run `stepwell "
                   "delete` on the job",
                   away, was_or_were(cluster), (double)timeout_ms / 1000);
        job_turn_away(job, &status);
    }
}

/* ---- Coming */

static bool holds_epoch(const Wire__RegisterShard *registration, uint64_t epoch)
{
    for (size_t i = 0; i < registration->n_epochs; i++)
        if (epoch && registration->epochs[i] == epoch)
            return true;
    return false;
}

static void drop_orphans(const struct cluster *cluster, struct link *link,
                         const Wire__RegisterShard *registration)
{
    for (size_t i = 0; i < registration->n_epochs; i++) {
        bool known = false;
        const struct job *job;
        TAILQ_FOREACH (job, &cluster->jobs, entry)
            known |= job->phase == JOB_HELD && (job->round_id.epoch == registration->epochs[i] ||
                                                job->former_epoch == registration->epochs[i]);
        if (!known)
            frame_send(link, (struct round_id){.epoch = registration->epochs[i]},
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
    const Wire__RegisterShard *registration = message_frame(link->waiting)->register_shard;
    if (!cluster_check_registration(cluster, registration, status))
        return refuse(cluster, status);
    if (*registration->storage_failure)
        cluster_report(cluster, "",
                       "shard %u could not write to the checkpoint storage when it started: %s",
                       registration->shard, registration->storage_failure);
    status_set(status, CODE_UNAVAILABLE, "it has called again");
    if (cluster->peers[registration->shard].link)
        lose(cluster, registration->shard, status);
    cluster_register_shard(cluster, link, registration);
    drop_orphans(cluster, link, registration);
    char cause[600];
    text_format(cause, sizeof cause, "shard %u (%s) was lost, and came back empty",
                registration->shard, registration->address);
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        if (job->phase != JOB_HELD)
            continue;
        if (holds_epoch(registration, job->round_id.epoch) ||
            holds_epoch(registration, job->former_epoch))
            job_remind(job, link);
        else
            job_recover(job, cause);
    }
    link_skip(link);
    return true;
}

/* An RegisterShard that waits while the lead looks in its own storage for the shard's mark. */
struct storage_check {
    struct pending_rpc pending;
    struct link *request;
};

/* Only a mark that is known to be absent refuses the shard: an outage does not. */
static bool poll_storage_check(struct pending_rpc *pending, bool *active)
{
    (void)active;
    const struct link *request = ((struct storage_check *)pending)->request;
    const Wire__RegisterShard *registration = message_frame(pending->link->waiting)->register_shard;
    struct status status;
    if (!link_drained(request))
        return true;
    if (request->status.code == CODE_NOT_FOUND) {
        status_set(
            &pending->failure, CODE_INVALID,
            "shard %u (%s) has another checkpoint storage than the lead's %s; give every shard "
            "the same one, so a folder must be on a file system that they share",
            registration->shard, registration->address, request->status.message);
        refuse(pending->cluster, &pending->failure);
    } else if (admit(pending->cluster, pending->link, &status)) {
        pending->link = NULL;
    } else {
        pending->failure = status;
    }
    return false;
}

static void clear_storage_check(struct pending_rpc *pending)
{
    link_close(((struct storage_check *)pending)->request, NULL);
}

/* A shard that holds jobs is never refused for its storage, since that would end it. */
bool shard_registry_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct storage_check), poll_storage_check,
                                                 clear_storage_check};
    const struct storage *storage = &cluster->setup.storage;
    const Wire__Frame *frame = link_peek(link);
    if (frame->body_case != WIRE__FRAME__BODY_REGISTER_SHARD)
        return fail_unexpected(status, frame, "in place of RegisterShard");
    const Wire__RegisterShard *registration = frame->register_shard;
    if (!cluster_check_registration(cluster, registration, status))
        return refuse(cluster, status);
    bool is_checked = storage->call && registration->n_epochs == 0;
    if (is_checked && !registration->has_storage) {
        status_set(status, CODE_INVALID,
                   "shard %u (%s) has no --checkpoint-storage, but the lead has; give every shard "
                   "the same one",
                   registration->shard, registration->address);
        return refuse(cluster, status);
    }
    if (!is_checked || !registration->storage_id || registration->storage_id == storage->id)
        return admit(cluster, link, status);
    Wire__StorageRequest request = request_of(WIRE__STORAGE_REQUEST__KIND__KIND_IDENTIFY, "", 0);
    request.storage_id = registration->storage_id;
    struct storage_check *check = pending_rpc_new(cluster, &kind, link, status);
    if (check)
        check->request = storage_run(storage, &request, &check->pending.failure);
    return check != NULL;
}

/* ---- Retiring */

/* Returns whether the shards no longer hold anything of the job that could yet be saved. */
static bool put_away(struct job *job, const char *cause)
{
    struct cluster *cluster = job->cluster;
    if (job->has_weights && cluster->setup.storage.call) {
        bool possible = cluster->registered == cluster->setup.shards;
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

static void tell_draining(struct cluster *cluster, const ProtobufCMessage *body, bool dismiss)
{
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++) {
        if (!cluster->peers[shard].draining)
            continue;
        frame_send(cluster->peers[shard].link, (struct round_id){0}, body, NULL);
        if (dismiss)
            cluster_dismiss(cluster, shard, NULL);
    }
}

static bool see_off(struct cluster *cluster)
{
    char cause[WAITING_TEXT_BYTES];
    cluster_name_away(cluster, cause, sizeof cause);
    text_append(cause, sizeof cause, " %s stopped%s", was_or_were(cluster),
                cluster->registered < cluster->setup.shards ? " or lost" : "");
    bool ready = true;
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry)
        ready &= put_away(job, cause);
    if (ready) {
        Wire__Error error = error_from_status(&cluster->unsaved);
        Wire__Drained release = WIRE__DRAINED__INIT;
        release.error = cluster->unsaved.code == CODE_OK ? NULL : &error;
        log_line(&cluster->setup.log, LOG_INFO, "%s", cause);
        tell_draining(cluster, &release.base, true);
        cluster->unsaved.code = CODE_OK;
    } else if (cluster->now_ms - cluster->beat_ms >= BEAT_MS) {
        cluster->beat_ms = cluster->now_ms;
        tell_draining(cluster, &((Wire__DrainPending)WIRE__DRAIN_PENDING__INIT).base, false);
    }
    return ready;
}

/* ---- Hearing */

static void on_drain(struct cluster *cluster, uint32_t shard, const Wire__Drain *retire)
{
    uint64_t timeout_ms = retire->timeout_ms < UINT32_MAX ? retire->timeout_ms : UINT32_MAX;
    if (cluster->draining == 0 || cluster->now_ms + timeout_ms < cluster->stop_by_ms)
        cluster->stop_by_ms = cluster->now_ms + timeout_ms;
    cluster->draining += !cluster->peers[shard].draining;
    cluster->peers[shard].draining = true;
}

/* What concerns a job that is gone is dropped. A TransferProgress has an id, and outlasts an epoch.
 */
static bool on_frame(struct cluster *cluster, uint32_t shard, const struct message *message,
                     struct status *status)
{
    const Wire__Frame *frame = message_frame(message);
    struct job *job;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_DRAIN:
        on_drain(cluster, shard, frame->drain);
        return true;
    case WIRE__FRAME__BODY_TRANSFER_PROGRESS:
    case WIRE__FRAME__BODY_CREATED:
    case WIRE__FRAME__BODY_VOTE:
    case WIRE__FRAME__BODY_FAULT_REPORT:
        TAILQ_FOREACH (job, &cluster->jobs, entry)
            if ((frame->body_case == WIRE__FRAME__BODY_TRANSFER_PROGRESS ||
                 job->round_id.epoch == frame->epoch) &&
                !job_on_shard(job, shard, message, status))
                return false;
        return true;
    default:
        return fail_unexpected(status, frame, "from a shard");
    }
}

static bool poll_shard(struct cluster *cluster, uint32_t shard)
{
    struct link *link = cluster->peers[shard].link;
    struct status status;
    if (!link || !(link->waiting || link_drained(link)))
        return false;
    if (!link->waiting)
        lose(cluster, shard, &link->status);
    else if (on_frame(cluster, shard, link->waiting, &status))
        link_skip(link);
    else
        lose(cluster, shard, &status);
    return true;
}

bool shard_registry_poll(struct cluster *cluster)
{
    bool active = false;
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        active |= poll_shard(cluster, shard);
    give_up_hope(cluster);
    return (cluster->draining > 0 && see_off(cluster)) || active;
}
