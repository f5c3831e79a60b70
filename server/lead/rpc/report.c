#include "server/lead/rpc/report.h"

#include <string.h>

#include "common/base/text.h"
#include "common/model/record.h"

enum {
    TENSORS_PER_MESSAGE = 512,
    /* With the tensor that passes it, still below a stock client's 4 MiB. */
    BYTES_PER_MESSAGE = 1 << 20,
};

static bool describe_trainer(struct message *memory, const struct member *member,
                             Wire__TrainerStatus *trainer)
{
    trainer->rank = member->rank;
    trainer->process = member->process;
    trainer->device = member->device;
    trainer->late_seconds = (double)member->late_ms / 1000;
    trainer->sitting_out = member->sitting_out;
    trainer->nccl_ranks = member->team.formed ? member->team.size : 0;
    trainer->nccl_reason = member->nccl_reason;
    if (!member->paths)
        return true;
    const Wire__Paths *paths = message_frame(member->paths)->paths;
    trainer->paths = message_new_list(memory, &wire__path_status__descriptor,
                                      wire__transport__descriptor.n_values);
    for (size_t shard = 0; trainer->paths && shard < paths->n_paths; shard++) {
        size_t i = 0;
        while (i < trainer->n_paths &&
               trainer->paths[i]->path->transport != paths->paths[shard]->transport)
            i++;
        if (i == trainer->n_paths)
            trainer->paths[trainer->n_paths++]->path = paths->paths[shard];
        trainer->paths[i]->shards++;
    }
    return trainer->paths != NULL;
}

static Wire__JobStatus__Phase phase_of(const struct job *job)
{
    if (job->phase == JOB_FAILED)
        return WIRE__JOB_STATUS__PHASE__PHASE_FAILED;
    if (job->stored)
        return WIRE__JOB_STATUS__PHASE__PHASE_STORED;
    if (job->member_count == 0)
        return WIRE__JOB_STATUS__PHASE__PHASE_IDLE;
    if (job->phase == JOB_HELD && job_has_gathered(job) && cluster_is_whole(job->cluster))
        return WIRE__JOB_STATUS__PHASE__PHASE_TRAINING;
    return WIRE__JOB_STATUS__PHASE__PHASE_GATHERING;
}

static Wire__StepTimes *describe_times(struct message *memory, const struct job *job)
{
    Wire__StepTimes *times = message_allocate(memory, sizeof *times);
    if (!times)
        return NULL;
    *times = (Wire__StepTimes)WIRE__STEP_TIMES__INIT;
    times->computing = (double)job->times.computing_ms / 1000;
    times->straggling = (double)job->times.straggling_ms / 1000;
    times->pushing = (double)job->times.pushing_ms / 1000;
    times->paused = (double)job->times.paused_ms / 1000;
    return times;
}

static bool describe_job(struct message *memory, const struct job *job, Wire__JobStatus *out)
{
    char *waiting_for = message_allocate(memory, WAITING_TEXT_BYTES);
    char *activity = message_allocate(memory, WAITING_TEXT_BYTES);
    out->late_ranks = message_allocate(memory, MAX_TRAINERS * sizeof *out->late_ranks);
    out->trainers = message_new_list(memory, &wire__trainer_status__descriptor, job->member_count);
    char *save_failure = message_allocate(memory, STATUS_MESSAGE_BYTES);
    out->times = describe_times(memory, job);
    if (!waiting_for || !activity || !save_failure || !out->times || !out->late_ranks ||
        !out->trainers)
        return false;
    out->name = job->name;
    out->phase = phase_of(job);
    out->epoch = job->round_id.epoch;
    out->step = job->round_id.step;
    out->skipped_steps = job->skipped_steps;
    out->retries = job->retries;
    out->gradient_norm = job->gradient_norm;
    out->rule = job->rule->name;
    out->tensors = (uint32_t)job->model.count;
    out->parameters = job->model.parameters;
    out->world_size = job->world_size;
    out->min_trainers = job->min_trainers;
    out->n_late_ranks = job_waiting_for(job, waiting_for, out->late_ranks);
    if (job->phase == JOB_FAILED)
        text_escape(waiting_for, WAITING_TEXT_BYTES, job->failure.message);
    out->waiting_for = waiting_for;
    job_activity(job, activity);
    out->activity = activity;
    out->waiting_seconds =
        job->waiting_since_ms ? (job->cluster->now_ms - job->waiting_since_ms) / 1000 : 0;
    out->checkpoint = job->checkpoint ? message_frame(job->checkpoint)->checkpoint : NULL;
    text_escape(save_failure, STATUS_MESSAGE_BYTES,
                job->saves.failure.code ? job->saves.failure.message : "");
    out->save_failure = save_failure;
    out->failed_saves = job->saves.failed_count;
    out->shard_bytes = job->shard_bytes;
    out->n_shard_bytes = job->cluster->setup.shards;
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] &&
            !describe_trainer(memory, job->members[rank], out->trainers[out->n_trainers++]))
            return false;
    return true;
}

static void describe_shards(const struct cluster *cluster, Wire__GetStatusResponse *response)
{
    for (uint32_t index = 0; index < cluster->setup.shards; index++) {
        Wire__ShardStatus *shard = response->shards[response->n_shards++];
        shard->index = index;
        shard->connected = cluster->peers[index].link != NULL;
        shard->address = cluster->peers[index].address;
        shard->device = cluster->peers[index].device;
        const struct job *job;
        TAILQ_FOREACH (job, &cluster->jobs, entry)
            shard->bytes += job->shard_bytes[index];
    }
}

static void describe_problems(const struct cluster *cluster, const struct job *only,
                              Wire__GetStatusResponse *response)
{
    uint64_t count = cluster->problem_count;
    for (uint64_t i = count > MAX_PROBLEMS ? count - MAX_PROBLEMS : 0; i < count; i++) {
        const struct problem *problem = &cluster->problems[i % MAX_PROBLEMS];
        if (only && *problem->job && strcmp(problem->job, only->name) != 0)
            continue;
        Wire__Problem *out = response->problems[response->n_problems++];
        out->job = problem->job;
        out->message = problem->message;
        out->seconds_ago = (cluster->now_ms - problem->time_ms) / 1000;
    }
}

Wire__GetStatusResponse *report_status(struct message *memory, const struct cluster *cluster,
                                       const struct job *only)
{
    Wire__GetStatusResponse *response = message_allocate(memory, sizeof *response);
    if (!response)
        return NULL;
    *response = (Wire__GetStatusResponse)WIRE__GET_STATUS_RESPONSE__INIT;
    response->version = STEPWELL_VERSION;
    response->shards =
        message_new_list(memory, &wire__shard_status__descriptor, cluster->setup.shards);
    response->jobs = message_new_list(memory, &wire__job_status__descriptor, cluster->job_count);
    response->problems = message_new_list(memory, &wire__problem__descriptor, MAX_PROBLEMS);
    if (!response->shards || !response->jobs || !response->problems)
        return NULL;
    describe_shards(cluster, response);
    describe_problems(cluster, only, response);
    const struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry)
        if ((!only || job == only) &&
            !describe_job(memory, job, response->jobs[response->n_jobs++]))
            return NULL;
    return response;
}

struct listing {
    Wire__TensorStatus status;
    const char *moments[RULE_MAX_MOMENTS];
};

static void list_tensor(struct listing *listing, const Wire__Record *record, size_t index,
                        const struct rule *rule, uint8_t mask)
{
    unsigned arrays = record->arrays.data[index] & mask;
    Wire__TensorStatus *status = &listing->status;
    *status = (Wire__TensorStatus)WIRE__TENSOR_STATUS__INIT;
    status->tensor = record->tensors[index];
    status->steps = record->steps[index];
    status->scalar = arrays & ARRAYS_MOMENTS ? record_scalar(record, index) : 0;
    status->no_weights = !(arrays & ARRAYS_WEIGHTS);
    status->moments = listing->moments;
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++)
        if (arrays >> (i + 1) & 1)
            listing->moments[status->n_moments++] = rule->moments[i];
}

void report_tensors(struct link *link, const Wire__Record *record, const struct rule *rule,
                    uint8_t mask, bool parts)
{
    struct listing listings[TENSORS_PER_MESSAGE];
    Wire__TensorStatus *list[TENSORS_PER_MESSAGE];
    Wire__ListTensorsResponse response = WIRE__LIST_TENSORS_RESPONSE__INIT;
    response.step = record->step;
    response.tensors = list;
    Wire__StatePart part = WIRE__STATE_PART__INIT;
    part.part_case = WIRE__STATE_PART__PART_TENSORS;
    part.tensors = &response;
    size_t bytes = 0;
    for (size_t i = 0; i < record->n_tensors; i++) {
        struct listing *listing = &listings[response.n_tensors];
        list_tensor(listing, record, i, rule, mask);
        list[response.n_tensors++] = &listing->status;
        bytes += protobuf_c_message_get_packed_size(&listing->status.base);
        if (response.n_tensors == TENSORS_PER_MESSAGE || bytes >= BYTES_PER_MESSAGE ||
            i + 1 == record->n_tensors) {
            link_send(link, parts ? &part.base : &response.base, NULL);
            response.n_tensors = bytes = 0;
        }
    }
}
