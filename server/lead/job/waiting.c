/* Whom a job is waiting for: for status, for the log, and for the trainers that it keeps. */
#include "server/lead/job/job.h"

#include <inttypes.h>

#include "common/base/text.h"

static void name_shards(const struct job *job, const struct shard_set *set, const char *task,
                        char text[static WAITING_TEXT_BYTES])
{
    cluster_name_absent(job->cluster, set, text, WAITING_TEXT_BYTES);
    text_append(text, WAITING_TEXT_BYTES, " to %s", task);
}

static bool is_waiting(const struct member *member)
{
    return (member->request || member->team.rendezvousing || !member->admitted) &&
           !link_drained(member->link);
}

size_t job_waiting_for(const struct job *job, char text[static WAITING_TEXT_BYTES],
                       uint32_t ranks[static MAX_TRAINERS])
{
    text[0] = '\0';
    if (job->member_count == 0 && !job->loading)
        return 0;
    if (!cluster_is_whole(job->cluster) && (job->phase == JOB_HELD || job->stored)) {
        cluster_name_away(job->cluster, text, WAITING_TEXT_BYTES);
        text_append(text, WAITING_TEXT_BYTES, " to %s",
                    job->has_weights || *job->loss ? "come back" : "start");
        return 0;
    }
    size_t count = 0;
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (stores_wait_for(job, job->members[rank]))
            ranks[count++] = rank;
    if (count > 0 && stores_find_asker(job)) {
        text_append_list(text, WAITING_TEXT_BYTES, "rank", ranks, count);
        text_append(text, WAITING_TEXT_BYTES, " to receive the job's weights, ahead of a store");
        return count;
    }
    count = 0;
    bool storing = job->stores.phase == STORE_OPEN && !job->needs_new_attempt;
    bool gathering = !storing && job->member_count > 0 && !job_has_gathered(job);
    bool asking = !storing && !gathering && job->phase == JOB_HELD && !job->tally.request;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        const struct member *member = job->members[rank];
        if (member ? asking && !is_waiting(member) : gathering)
            ranks[count++] = rank;
    }
    if (count > 0) {
        text_append_list(text, WAITING_TEXT_BYTES, "rank", ranks, count);
        text_append(text, WAITING_TEXT_BYTES, " to %s", asking ? "push" : "join");
        if (job->min_trainers > job->member_count)
            text_append(text, WAITING_TEXT_BYTES, " (it has %u, and min_trainers is %u)",
                        job->member_count, job->min_trainers);
    } else if (!cluster_is_whole(job->cluster)) {
        cluster_name_away(job->cluster, text, WAITING_TEXT_BYTES);
        text_append(text, WAITING_TEXT_BYTES, " to start");
    } else if (job->phase == JOB_CREATING) {
        name_shards(job, &job->created, "make room for the job", text);
    } else if (job->loading || job->stored) {
        text_format(text, WAITING_TEXT_BYTES, "the job's state to be loaded");
    } else if (saves_pause_job(job)) {
        text_format(text, WAITING_TEXT_BYTES,
                    "a checkpoint to be written, as there is no memory for a copy of the state");
    } else {
        name_shards(job, &job->tally.votes, "receive the pushes and vote", text);
    }
    return count;
}

void job_count_time(struct job *job)
{
    struct times *times = &job->times;
    uint64_t ms =
        times->counted_ms && job->member_count > 0 ? job->cluster->now_ms - times->counted_ms : 0;
    times->counted_ms = job->cluster->now_ms;
    if (ms == 0)
        return;
    if (!job->has_weights || !job_is_quorate(job) || !cluster_is_whole(job->cluster)) {
        times->paused_ms += ms;
    } else if (job->tally.request) {
        times->pushing_ms += ms;
    } else if (members_count_requests(job) == 0) {
        times->computing_ms += ms;
    } else {
        times->straggling_ms += ms;
        for (uint32_t rank = 0; rank < job->world_size; rank++)
            if (job->members[rank] && !job->members[rank]->request)
                job->members[rank]->late_ms += ms;
    }
}

void job_activity(const struct job *job, char text[static WAITING_TEXT_BYTES])
{
    text[0] = '\0';
    loading_describe(job, text, WAITING_TEXT_BYTES);
    saves_describe(job, text, WAITING_TEXT_BYTES);
}

static bool keeps_someone_waiting(const struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && is_waiting(job->members[rank]))
            return true;
    return job->tally.request != NULL;
}

void job_warn_of_waiting(struct job *job)
{
    uint64_t now_ms = job->cluster->now_ms;
    if (!keeps_someone_waiting(job)) {
        job->waiting_since_ms = 0;
    } else if (!job->waiting_since_ms) {
        job->waiting_since_ms = now_ms;
        job->warn_after_ms = FIRST_WARNING_MS;
    } else if (now_ms - job->waiting_since_ms >= job->warn_after_ms) {
        char text[WAITING_TEXT_BYTES];
        uint32_t ranks[MAX_TRAINERS];
        job_waiting_for(job, text, ranks);
        log_line(&job->cluster->setup.log, LOG_WARNING,
                 "job '%s': step %" PRIu64 " has waited %" PRIu64 " s for %s", job->name,
                 job->round_id.step, job->warn_after_ms / 1000, text);
        job->warn_after_ms *= 2;
    }
}
