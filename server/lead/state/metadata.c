#include "server/lead/state/metadata.h"

#include "server/lead/job/job.h"

void metadata_begin_history(struct job *job)
{
    struct job_metadata *metadata = &job->metadata;
    metadata->last_outcome = (Wire__Outcome)WIRE__OUTCOME__INIT;
    metadata->last_outcome.ranks = metadata->last_outcome_ranks;
    lineage_begin(&metadata->lineage, cluster_random_id(job->cluster), 0);
    metadata->lineage.wire.writer = cluster_random_id(job->cluster);
}

bool metadata_allocate(struct job *job, ProtobufCBinaryData rules, struct status *status)
{
    return tensor_counters_init(&job->metadata.counters, &job->model, rules, status);
}

void metadata_free(struct job_metadata *metadata)
{
    message_free(metadata->progress);
    message_free(metadata->optimizer_state);
    tensor_counters_free(&metadata->counters);
}

bool metadata_set_progress(struct job *job, const Wire__Progress *progress, uint32_t rank,
                           struct status *status)
{
    struct message *copy = progress ? message_clone(&progress->base) : NULL;
    if (progress && !copy)
        return fail_memory(status);
    message_free(job->metadata.progress);
    job->metadata.progress = copy;
    job->metadata.progress_rank = rank;
    return true;
}

void metadata_replace_optimizer_state(struct job *job, struct message *state)
{
    if (!state)
        return;
    message_free(job->metadata.optimizer_state);
    job->metadata.optimizer_state = state;
}

/* ---- Rounds */

void metadata_set_outcome(struct job *job)
{
    Wire__Outcome *outcome = &job->metadata.last_outcome;
    outcome_set(outcome, job->round.id);
    FOR_EACH_MEMBER (member, job)
        if (!member->sitting_out)
            outcome->ranks[outcome->n_ranks++] = member->rank;
    if (outcome->n_ranks > 0)
        job->metadata.run = members_most_senior(job)->run;
}

void metadata_count_step(struct job *job, bool skipped)
{
    job->metadata.last_outcome.skipped = skipped;
    job->metadata.skipping = skipped;
    job->metadata.skipped_steps += skipped;
}

void metadata_apply_plan(struct job *job, const Wire__Ready *plan)
{
    plan_update_counters(plan, &job->model, &job->metadata.counters);
}

/* ---- Loads and checkpoints */

static bool is_parked(const Wire__Record *record)
{
    return record->parked && record->last;
}

static void copy_outcome(Wire__Outcome *to, const Wire__Outcome *from)
{
    outcome_set(to, outcome_round_id(from));
    to->skipped = from->skipped;
    to->n_ranks = from->n_ranks;
    for (size_t i = 0; i < from->n_ranks; i++)
        to->ranks[i] = from->ranks[i];
}

void metadata_set_stored(struct job *job, const Wire__Record *record)
{
    metadata_load_counts(job, record);
    job->metadata.run = record->run;
    /* These copies only serve ListTensors and status until the load, so the job can do without
     * them. */
    sampling_replace(job, record->cursor ? sampling_new_assignment(record->cursor) : NULL);
    Wire__OptimizerState state = record_optimizer_state(record);
    metadata_replace_optimizer_state(job, message_clone(&state.base));
    if (is_parked(record))
        copy_outcome(&job->metadata.last_outcome, record->last);
    lineage_begin(&job->metadata.lineage, record->lineage->history, 0);
}

void metadata_load_counts(struct job *job, const Wire__Record *record)
{
    struct job_metadata *metadata = &job->metadata;
    /* A tensor that the load brings no weights for keeps those that the shards have, if any. */
    if (!job_is_resident(job))
        tensor_counters_clear(&metadata->counters, &job->model);
    Wire__Map map;
    Wire__Record model_part = record_without_optimizer_state(record, &map);
    tensor_counters_load(&metadata->counters, &model_part);
    metadata->skipped_steps = record->skipped_steps;
}

void metadata_load_outcome(struct job *job, const Wire__Record *resumed, struct round_id first)
{
    if (resumed && is_parked(resumed))
        copy_outcome(&job->metadata.last_outcome, resumed->last);
    else
        outcome_set(&job->metadata.last_outcome, first);
}

void metadata_begin_branch(struct job *job, const Wire__Record *checkpoint, bool is_restore)
{
    struct lineage *lineage = &job->metadata.lineage;
    if (checkpoint)
        lineage_copy(lineage, checkpoint->lineage);
    else
        lineage_begin(lineage, lineage->wire.history, 0);
    lineage->wire.writer = cluster_random_id(job->cluster);
    if (is_restore)
        lineage->wire.restore = RESTORE_PENDING;
    job->metadata.skipping = checkpoint && checkpoint->skipping;
}

void metadata_note_checkpoint(struct job *job, uint64_t id, uint64_t writer)
{
    if (writer == job->metadata.lineage.wire.writer)
        lineage_set_parent(&job->metadata.lineage, id, writer);
}
