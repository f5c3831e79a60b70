#include "server/lead/shard_registry.h"

#include "common/base/text.h"
#include "server/lead/drain.h"
#include "server/lead/job/poll.h"
#include "server/lead/job/recovery.h"
#include "server/lead/rpc/pending_rpc.h"

enum {
    /* In a cluster with no storage, trainers wait this many leases for a lost shard before they are
     * told that the state may be gone. */
    LOST_SHARD_TIMEOUT_LEASES = 3
};

/* ---- Losing a shard */

static void on_shard_lost(struct cluster *cluster, uint32_t shard, const struct status *reason)
{
    /* A shard that broke the protocol is told so, and any other is invited to call again. */
    struct status loss;
    status_set(&loss, reason->code == CODE_INVALID ? CODE_INVALID : CODE_UNAVAILABLE,
               "shard %u (%s) was lost: %s", shard, cluster->peers[shard].address,
               *reason->message ? reason->message : "the connection closed");
    cluster_report(cluster, "", "%s", loss.message);
    cluster_dismiss_shard(cluster, shard, &loss);

    loss.code = CODE_UNAVAILABLE;
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        recovery_on_shard_gone(job, &loss);
        if (cluster->setup.final)
            recovery_lose_job(job, loss.message);
    }
}

/* Ends the calls that have waited too long for a lost shard. The jobs stay as they are, in case the
 * shard does come back. */
static void time_out_lost_shards(struct cluster *cluster)
{
    uint64_t timeout_ms = LOST_SHARD_TIMEOUT_LEASES * cluster->setup.lease_ms;
    if (cluster->setup.storage.call || cluster_has_all_shards(cluster) ||
        cluster->now_ms - cluster->incomplete_ms < timeout_ms)
        return;
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        if (!job_is_resident(job) || !job_has_callers(job))
            continue;
        char away[WAITING_TEXT_BYTES];
        cluster_name_away(cluster, away, sizeof away);
        struct status status;
        status_set(&status, CODE_DATA_LOSS,
                   "%s %s lost over %g s ago, and there is no checkpoint, as the cluster has no "
                   "--checkpoint-storage; unless it comes back with its state, run `stepwell "
                   "delete` on the job",
                   away, cluster_away_verb(cluster), (double)timeout_ms / 1000);
        recovery_end_calls(job, &status);
    }
}

/* ---- Registering a shard */

/* Returns whether a shard's partition of this epoch is the job's. It has the former epoch if the
 * shard missed a CommitLoad. */
static bool is_partition_of(const struct job *job, uint64_t epoch)
{
    return job->partitions.phase == PARTITIONS_READY &&
           (epoch == job->round.id.epoch || epoch == job->round.former_epoch);
}

static bool has_kept_partition(const Wire__RegisterShard *registration, const struct job *job)
{
    for (size_t i = 0; i < registration->n_epochs; i++)
        if (registration->epochs[i] && is_partition_of(job, registration->epochs[i]))
            return true;
    return false;
}

/* Has the shard free the partitions that belong to no job of this lead's. */
static void drop_unknown_partitions(const struct cluster *cluster, struct link *link,
                                    const Wire__RegisterShard *registration)
{
    for (size_t i = 0; i < registration->n_epochs; i++) {
        bool is_known = false;
        const struct job *job;
        TAILQ_FOREACH (job, &cluster->jobs, entry)
            is_known |= is_partition_of(job, registration->epochs[i]);
        Wire__Drop drop = WIRE__DROP__INIT;
        if (!is_known)
            frame_send(link, (struct round_id){.epoch = registration->epochs[i]}, &drop.base, NULL);
    }
}

static bool refuse(struct cluster *cluster, const struct status *status)
{
    cluster_report(cluster, "", "a shard was refused: %s", status->message);
    return false;
}

/* Takes the link, whose RegisterShard is waiting, if it succeeds. */
static bool register_shard(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__RegisterShard *registration = message_frame(link->waiting)->register_shard;
    if (!cluster_check_registration(cluster, registration, status))
        return refuse(cluster, status);
    if (*registration->storage_failure)
        cluster_report(cluster, "",
                       "shard %u could not write to the checkpoint storage when it started: %s",
                       registration->shard, registration->storage_failure);
    if (cluster->peers[registration->shard].link) {
        struct status replaced;
        status_set(&replaced, CODE_UNAVAILABLE, "it has called again");
        on_shard_lost(cluster, registration->shard, &replaced);
    }
    cluster_register_shard(cluster, link, registration);
    drop_unknown_partitions(cluster, link, registration);

    char cause[600];
    text_format(cause, sizeof cause, "shard %u (%s) was lost, and came back empty",
                registration->shard, registration->address);
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        if (has_kept_partition(registration, job))
            recovery_catch_up_shard(job, link);
        else if (job->partitions.phase == PARTITIONS_READY)
            recovery_on_partition_lost(job, cause);
    }
    link_skip(link);
    return true;
}

/* A registration that waits while the lead looks in its own storage for the mark that the shard
 * found in its storage. A save needs them to be the same one. */
struct storage_check_rpc {
    struct pending_rpc pending;
    struct link *request;
};

static bool poll_storage_check(struct pending_rpc *pending, bool *active)
{
    (void)active;
    const struct link *request = ((struct storage_check_rpc *)pending)->request;
    if (!link_at_eof(request))
        return true;
    /* Only a mark that is known to be absent refuses the shard. An outage does not. */
    if (request->status.code == CODE_NOT_FOUND) {
        const Wire__RegisterShard *registration =
            message_frame(pending->link->waiting)->register_shard;
        status_set(
            &pending->failure, CODE_INVALID,
            "shard %u (%s) has another checkpoint storage than the lead's %s; give every shard "
            "the same one, so a folder must be on a file system that they share",
            registration->shard, registration->address, request->status.message);
        refuse(pending->cluster, &pending->failure);
    } else if (register_shard(pending->cluster, pending->link, &pending->failure)) {
        pending->link = NULL;
    }
    return false;
}

static void clear_storage_check(struct pending_rpc *pending)
{
    link_close(((struct storage_check_rpc *)pending)->request, NULL);
}

bool shard_registry_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct storage_check_rpc),
                                                 poll_storage_check, clear_storage_check};
    const struct storage *storage = &cluster->setup.storage;
    const Wire__Frame *frame = link_peek(link);
    if (frame->body_case != WIRE__FRAME__BODY_REGISTER_SHARD)
        return fail_unexpected(status, frame, "in place of RegisterShard");
    const Wire__RegisterShard *registration = frame->register_shard;
    if (!cluster_check_registration(cluster, registration, status))
        return refuse(cluster, status);

    /* A shard that holds partitions is never refused for its storage, since a refusal ends it. */
    if (!storage->call || registration->n_epochs > 0)
        return register_shard(cluster, link, status);
    if (!registration->has_storage) {
        status_set(status, CODE_INVALID,
                   "shard %u (%s) has no --checkpoint-storage, but the lead has; give every shard "
                   "the same one",
                   registration->shard, registration->address);
        return refuse(cluster, status);
    }
    if (!registration->storage_id || registration->storage_id == storage->id)
        return register_shard(cluster, link, status);

    struct storage_check_rpc *check = pending_rpc_new(cluster, &kind, link, status);
    if (!check)
        return false;
    Wire__StorageRequest request =
        storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_IDENTIFY, "", 0);
    request.storage_id = registration->storage_id;
    check->request = storage_call(storage, &request, &check->pending.failure);
    return true;
}

/* ---- The shards' messages */

/* A frame names its job by the epoch, and is dropped if no job has that. */
static bool may_concern(const Wire__Frame *frame, const struct job *job)
{
    /* A save can outlast an epoch, so every job is shown a TransferProgress, and knows its own by
     * the id. */
    if (frame->body_case == WIRE__FRAME__BODY_TRANSFER_PROGRESS ||
        frame->epoch == job->round.id.epoch)
        return true;
    /* A shard may lose its partition before it has read the lead's CommitLoad. */
    bool reports_loss =
        frame->body_case == WIRE__FRAME__BODY_FAULT_REPORT && !frame->fault_report->session;
    return reports_loss && frame->epoch && frame->epoch == job->round.former_epoch;
}

static bool on_message(struct cluster *cluster, uint32_t shard, const Wire__Frame *frame,
                       struct status *status)
{
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_DRAIN:
        cluster_drain_begin(cluster, shard, frame->drain);
        return true;
    case WIRE__FRAME__BODY_CREATED:
    case WIRE__FRAME__BODY_VOTE:
    case WIRE__FRAME__BODY_APPLYING:
    case WIRE__FRAME__BODY_FAULT_REPORT:
    case WIRE__FRAME__BODY_TRANSFER_PROGRESS:
        break;
    default:
        return fail_unexpected(status, frame, "from a shard");
    }
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        if (!may_concern(frame, job))
            continue;
        if (!job_on_shard_message(job, shard, frame, status))
            return false;
    }
    return true;
}

static bool poll_shard(struct cluster *cluster, uint32_t shard)
{
    struct link *link = cluster->peers[shard].link;
    if (!link)
        return false;
    if (link_at_eof(link)) {
        on_shard_lost(cluster, shard, &link->status);
        return true;
    }
    if (!link->waiting)
        return false;
    struct status status;
    if (on_message(cluster, shard, link_peek(link), &status))
        link_skip(link);
    else
        on_shard_lost(cluster, shard, &status);
    return true;
}

bool shard_registry_poll(struct cluster *cluster)
{
    bool active = false;
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        active |= poll_shard(cluster, shard);
    time_out_lost_shards(cluster);
    active |= cluster_drain_poll(cluster);
    return active;
}
