#include "server/lead/drain.h"

#include "common/base/text.h"
#include "server/lead/job/recovery.h"

enum {
    /* The lead tells a draining shard this often that it is still saving. */
    NOTICE_PERIOD_MS = 500
};

void cluster_drain_begin(struct cluster *cluster, uint32_t shard, const Wire__Drain *request)
{
    struct cluster_drain *drain = &cluster->drain;
    uint64_t timeout_ms = request->timeout_ms < UINT32_MAX ? request->timeout_ms : UINT32_MAX;
    uint64_t deadline_ms = cluster->now_ms + timeout_ms;
    if (drain->count == 0 || deadline_ms < drain->deadline_ms)
        drain->deadline_ms = deadline_ms;
    if (!cluster->peers[shard].draining)
        drain->count++;
    cluster->peers[shard].draining = true;
}

/* Returns true once the job is saved, or can no longer be. */
static bool poll_final_save(struct job *job)
{
    struct cluster *cluster = job->cluster;
    if (!job_is_resident(job) || !cluster->setup.storage.call)
        return true;
    if (cluster_has_all_shards(cluster))
        return parking_advance(job);

    /* A shard that is lost may yet come back with its partition. That is worth waiting for if steps
     * would be lost, or if members would be told of a rollback because the job is not parked. */
    bool would_lose = !job_is_saved(job) || (job->members.count > 0 && !job->saves.is_parked);
    if (would_lose && cluster->now_ms < cluster->drain.deadline_ms)
        return false;
    if (!job_is_saved(job)) {
        status_set(&cluster->drain.failure, CODE_UNAVAILABLE,
                   "job '%s' is not saved, as a shard was away; it will go back to its checkpoint",
                   job->name);
        cluster_report(cluster, "", "%s", cluster->drain.failure.message);
    }
    return true;
}

/* Takes off the shards each job that is saved. Returns whether they all are. */
static bool unload_jobs(struct cluster *cluster, const char *cause)
{
    bool all_saved = true;
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry) {
        if (!poll_final_save(job)) {
            all_saved = false;
            continue;
        }
        /* A cluster that ends with its program, and has no storage, loses its jobs as a matter of
         * course. That is not reported unless some member is left to be told. */
        bool is_expected_loss =
            cluster->setup.final && !cluster->setup.storage.call && job->members.count == 0;
        if (!is_expected_loss)
            recovery_on_partition_lost(job, cause);
    }
    return all_saved;
}

bool cluster_drain_poll(struct cluster *cluster)
{
    struct cluster_drain *drain = &cluster->drain;
    if (drain->count == 0)
        return false;
    char cause[WAITING_TEXT_BYTES];
    cluster_name_away(cluster, cause, sizeof cause);
    text_append(cause, sizeof cause, " %s stopped%s", cluster_away_verb(cluster),
                cluster_has_all_shards(cluster) ? "" : " or lost");

    if (!unload_jobs(cluster, cause)) {
        if (cluster->now_ms - drain->last_notice_ms < NOTICE_PERIOD_MS)
            return false;
        drain->last_notice_ms = cluster->now_ms;
        Wire__DrainPending pending = WIRE__DRAIN_PENDING__INIT;
        for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
            if (cluster->peers[shard].draining)
                frame_send(cluster->peers[shard].link, (struct round_id){0}, &pending.base, NULL);
        return false;
    }

    log_line(&cluster->setup.log, LOG_INFO, "%s", cause);
    Wire__Error error = error_from_status(&drain->failure);
    Wire__Drained drained = WIRE__DRAINED__INIT;
    drained.error = drain->failure.code == CODE_OK ? NULL : &error;
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++) {
        if (cluster->peers[shard].draining) {
            frame_send(cluster->peers[shard].link, (struct round_id){0}, &drained.base, NULL);
            cluster_dismiss_shard(cluster, shard, NULL);
        }
    }
    drain->failure.code = CODE_OK;
    return true;
}
