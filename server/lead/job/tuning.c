/* Keeps a job's members to the settings that its tuner is trying, or has kept. */
#include "server/lead/job/job.h"

static enum distance distance_of(const struct member *member)
{
    const Wire__Paths *paths = message_frame(member->paths)->paths;
    for (size_t i = 0; i < paths->n_paths; i++)
        if (paths->paths[i]->transport == WIRE__TRANSPORT__TRANSPORT_GRPC)
            return member->link->loopback ? DISTANCE_LOOPBACK : DISTANCE_NETWORK;
    return DISTANCE_NONE;
}

static void tell(const struct job *job, const struct member *member)
{
    const struct tuning *current = &job->tuner.current;
    Wire__Tuning tuning = WIRE__TUNING__INIT;
    tuning.fusion_bytes = current->fusion_bytes;
    tuning.fusion_wait_ms = current->fusion_wait_ms;
    tuning.early_weights = current->early_weights;
    tuning.early_push = current->early_push && distance_of(member) != DISTANCE_NONE;
    frame_send(member->link, job->round_id, &tuning.base, NULL);
}

static void tell_all(const struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->paths)
            tell(job, job->members[rank]);
}

void tuning_meet(struct job *job, const struct member *member)
{
    if (tuner_meet(&job->tuner, &job->cluster->setup.tuner, job->name, distance_of(member)))
        tell_all(job);
    else if (job->tuner.distance != DISTANCE_NONE)
        tell(job, member);
}

void tuning_count_step(struct job *job)
{
    if (tuner_count_step(&job->tuner, job->round_id.step + 1, job->cluster->now_ms))
        tell_all(job);
}
