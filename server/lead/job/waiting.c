#include "server/lead/job/waiting.h"

#include <inttypes.h>

#include "common/base/text.h"
#include "common/model/record.h"
#include "server/lead/job/admission.h"

/* Returns whether the member is alive and waiting for the lead. */
static bool is_kept_waiting(const struct member *member)
{
    bool has_asked =
        member->request || member->nccl.team.at_rendezvous || !member_is_admitted(member);
    return has_asked && !link_at_eof(member->link);
}

static void name_late_shards(const struct job *job, const struct shard_set *answered,
                             const char *task, char text[static WAITING_TEXT_BYTES])
{
    cluster_name_absent(job->cluster, answered, text, WAITING_TEXT_BYTES);
    text_append(text, WAITING_TEXT_BYTES, " to %s", task);
}

static void name_applying_shards(const struct job *job, char text[static WAITING_TEXT_BYTES])
{
    struct shard_set finished = {0};
    for (uint32_t shard = 0; shard < job->cluster->setup.shards; shard++)
        if (!shard_set_has(&job->partitions.applying, shard))
            shard_set_add(&finished, shard);
    name_late_shards(job, &finished, "finish updating the weights", text);
}

static bool keeps_newcomer_out(const struct job *job)
{
    FOR_EACH_MEMBER (member, job)
        if (admission_awaits_closes(job, member))
            return true;
    return false;
}

/* Names the ranks that the job is waiting for, and returns how many there are. */
static size_t name_late_ranks(const struct job *job, char text[static WAITING_TEXT_BYTES],
                              uint32_t ranks[static MAX_TRAINERS])
{
    const struct members *members = &job->members;
    size_t count = 0;
    if (stores_find_requester(job)) {
        FOR_EACH_MEMBER (member, job)
            if (stores_wait_for(job, member))
                ranks[count++] = member->rank;
    }
    if (count > 0) {
        text_append_list(text, WAITING_TEXT_BYTES, "rank", ranks, count);
        text_append(text, WAITING_TEXT_BYTES, " to receive the job's weights, ahead of a store");
        return count;
    }
    if (stores_is_open(job))
        return 0;
    if (keeps_newcomer_out(job)) {
        FOR_EACH_MEMBER (member, job)
            if (member->may_be_closing)
                ranks[count++] = member->rank;
        text_append_list(text, WAITING_TEXT_BYTES, "rank", ranks, count);
        text_append(text, WAITING_TEXT_BYTES,
                    " to close too or to push, since another rank has closed");
        return count;
    }

    bool is_gathering = members->count > 0 && !admission_has_gathered(job);
    if (is_gathering) {
        for (uint32_t rank = 0; rank < members->world_size; rank++)
            if (!members->by_rank[rank])
                ranks[count++] = rank;
    } else if (job->partitions.phase == PARTITIONS_READY && !job_plan(job)) {
        FOR_EACH_MEMBER (member, job)
            if (!is_kept_waiting(member))
                ranks[count++] = member->rank;
    }
    if (count == 0)
        return 0;
    text_append_list(text, WAITING_TEXT_BYTES, "rank", ranks, count);
    text_append(text, WAITING_TEXT_BYTES, " to %s", is_gathering ? "join" : "push");
    if (members->min_trainers > members->count)
        text_append(text, WAITING_TEXT_BYTES, " (it has %u, and min_trainers is %u)",
                    members->count, members->min_trainers);
    return count;
}

size_t waiting_explain(const struct job *job, char text[static WAITING_TEXT_BYTES],
                       uint32_t ranks[static MAX_TRAINERS])
{
    const struct cluster *cluster = job->cluster;
    text[0] = '\0';
    if (job->members.count == 0 && !job->loading)
        return 0;
    if (!cluster_is_whole(cluster) &&
        (job->partitions.phase == PARTITIONS_READY || job_is_stored(job))) {
        bool were_up = job_is_resident(job) || *job->residency.loss;
        cluster_name_away(cluster, text, WAITING_TEXT_BYTES);
        text_append(text, WAITING_TEXT_BYTES, " to %s", were_up ? "come back" : "start");
        return 0;
    }
    if (partitions_are_applying(job)) {
        name_applying_shards(job, text);
        return 0;
    }
    size_t count = name_late_ranks(job, text, ranks);
    if (count > 0)
        return count;

    if (!cluster_is_whole(cluster)) {
        cluster_name_away(cluster, text, WAITING_TEXT_BYTES);
        text_append(text, WAITING_TEXT_BYTES, " to start");
    } else if (job->partitions.phase == PARTITIONS_CREATING) {
        name_late_shards(job, &job->partitions.created, "make room for the job", text);
    } else if (job->loading || job_is_stored(job)) {
        text_format(text, WAITING_TEXT_BYTES, "the job's state to be loaded");
    } else if (saves_pause_job(job)) {
        text_format(text, WAITING_TEXT_BYTES,
                    "a checkpoint to be written, as there is no memory for a copy of the state");
    } else {
        name_late_shards(job, &job->round.tally.votes, "receive the pushes and vote", text);
    }
    return 0;
}

void waiting_explain_pin(const struct snapshot_pin *pin, char text[static WAITING_TEXT_BYTES])
{
    const struct job *job = pin->job;
    if (!job_is_readable(job)) {
        uint32_t ranks[MAX_TRAINERS];
        char late[WAITING_TEXT_BYTES];
        waiting_explain(job, late, ranks);
        if (!*late && !cluster_is_whole(job->cluster))
            cluster_name_away(job->cluster, late, sizeof late);
        text_format(text, WAITING_TEXT_BYTES, "the job's weights, which wait for %s",
                    *late ? late : "a trainer");
        return;
    }
    const struct snapshot_pin *holder = snapshot_pins_find_holder(job, job->pins.kept);
    uint32_t trainers = job->members.count;
    if (job_step(job) < pin->min_step || !holder)
        text_format(text, WAITING_TEXT_BYTES,
                    "step %" PRIu64 ": the job is at step %" PRIu64 ", with %u trainer%s",
                    pin->min_step, job_step(job), trainers, trainers == 1 ? "" : "s");
    else
        text_format(text, WAITING_TEXT_BYTES, "%s to finish with step %" PRIu64,
                    snapshot_pin_is_for_save(holder) ? "a checkpoint" : "another reader",
                    message_record(holder->record)->step);
}

void waiting_describe_activity(const struct job *job, char text[static WAITING_TEXT_BYTES])
{
    const size_t size = WAITING_TEXT_BYTES;
    text[0] = '\0';

    const struct loading *loading = job->loading;
    if (loading) {
        text_append(text, size, "loading %s",
                    loading->source == LOAD_FROM_CHECKPOINT ? "a checkpoint" : "a state");
        if (loading->transfer.id)
            transfer_tracker_describe(&loading->transfer, job->cluster, text, size);
        else
            text_append(text, size, ", waiting for the %s",
                        loading_record(job) ? "shards" : "checkpoint storage");
    }

    const struct save_attempt *save = job->saves.attempt;
    if (!save || save->phase == SAVE_ABANDONING)
        return;
    text_append(text, size, "%ssaving a checkpoint", *text ? "; " : "");
    if (save->phase == SAVE_WRITING) {
        transfer_tracker_describe(&save->transfer, job->cluster, text, size);
        return;
    }
    char late[WAITING_TEXT_BYTES] = "the checkpoint storage";
    if (save->phase == SAVE_PINNING && save->pin.job)
        waiting_explain_pin(&save->pin, late);
    text_append(text, size, ", waiting for %s", late);
}

void waiting_count_time(struct job *job)
{
    struct job_times *times = &job->times;
    uint64_t now_ms = job->cluster->now_ms;
    uint64_t elapsed_ms = times->counted_ms ? now_ms - times->counted_ms : 0;
    times->counted_ms = now_ms;
    if (elapsed_ms == 0 || job->members.count == 0)
        return;
    if (!job_is_resident(job) || !job_has_quorum(job) || !cluster_is_whole(job->cluster)) {
        times->paused_ms += elapsed_ms;
    } else if (job_plan(job)) {
        times->pushing_ms += elapsed_ms;
    } else if (members_count_requests(job) == 0) {
        times->computing_ms += elapsed_ms;
    } else {
        times->straggling_ms += elapsed_ms;
        FOR_EACH_MEMBER (member, job)
            if (!member->request)
                member->late_ms += elapsed_ms;
    }
}

static bool keeps_someone_waiting(const struct job *job)
{
    FOR_EACH_MEMBER (member, job)
        if (is_kept_waiting(member))
            return true;
    return job_plan(job) != NULL;
}

void waiting_warn(struct job *job)
{
    struct job_times *times = &job->times;
    uint64_t now_ms = job->cluster->now_ms;
    if (!keeps_someone_waiting(job)) {
        times->waiting_since_ms = 0;
    } else if (!times->waiting_since_ms) {
        times->waiting_since_ms = now_ms;
        times->warn_after_ms = FIRST_WARNING_MS;
    } else if (now_ms - times->waiting_since_ms >= times->warn_after_ms) {
        char text[WAITING_TEXT_BYTES];
        uint32_t ranks[MAX_TRAINERS];
        waiting_explain(job, text, ranks);
        log_line(&job->cluster->setup.log, LOG_WARNING,
                 "job '%s': step %" PRIu64 " has waited %" PRIu64 " s for %s", job->name,
                 job_step(job), times->warn_after_ms / 1000, text);
        times->warn_after_ms *= 2;
    }
}

void waiting_restart(struct job *job)
{
    job->times.waiting_since_ms = 0;
}
