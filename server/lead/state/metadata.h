/* What the lead knows of a job's state, which is all of it but the elements: the counts, the last
 * outcome, the trainers' progress and the lineage. job_record() puts it in a Record. */
#pragma once

#include "common/model/lineage.h"
#include "common/model/optimizer_state.h"
#include "server/lead/cluster.h"
#include "server/shared/plan.h"

struct job;

/* It points into itself, so it is never copied. */
struct job_metadata {
    struct tensor_counters counters;
    struct message *optimizer_state; /* its description; NULL until a round or a load brings one */
    uint64_t skipped_steps;
    bool skipping; /* the last step was skipped */
    uint64_t run;  /* as in Record */

    Wire__Outcome last_outcome;
    uint32_t last_outcome_ranks[MAX_TRAINERS];

    struct message *progress; /* NULL until a trainer or a checkpoint has given any */
    uint32_t progress_rank;   /* of the trainer that gave it, or MAX_TRAINERS if none did */

    struct lineage lineage; /* its writer is 0 while this lead has only found the job stored */
};

/* These two set up a new job. The second needs its model, and on failure still needs freeing. */
void metadata_begin_history(struct job *job);
bool metadata_allocate(struct job *job, ProtobufCBinaryData rules, struct status *status);
void metadata_free(struct job_metadata *metadata);

/* Keeps a copy of `progress`, or forgets the job's progress if that is NULL. */
bool metadata_set_progress(struct job *job, const Wire__Progress *progress, uint32_t rank,
                           struct status *status);

/* Takes the description of the job's new optimizer state. For NULL, the job keeps what it has. */
void metadata_replace_optimizer_state(struct job *job, struct message *state);

/* ---- Rounds */

/* Makes the open round, with its working members, the last outcome. */
void metadata_set_outcome(struct job *job);

/* Counts the last outcome as a step. */
void metadata_count_step(struct job *job, bool skipped);

/* Counts what the shards write when they apply the plan. */
void metadata_apply_plan(struct job *job, const Wire__Ready *plan);

/* ---- Loads and checkpoints */

/* Takes what status shows of a job that has been found in the storage. */
void metadata_set_stored(struct job *job, const Wire__Record *record);

/* Takes the counts of a state that is being committed. */
void metadata_load_counts(struct job *job, const Wire__Record *record);

/* Names a state that is being committed, and that no round has produced. It gets the name `first`,
 * so that the members find that the job has moved without them. If `resumed` is not NULL and was
 * saved for a planned restart, the state keeps the name that it had, and they notice nothing. */
void metadata_load_outcome(struct job *job, const Wire__Record *resumed, struct round_id first);

/* Begins a branch of the history, under a new writer. `checkpoint` is the record of the checkpoint
 * that the state comes from, or NULL if the state has no ancestors. */
void metadata_begin_branch(struct job *job, const Wire__Record *checkpoint, bool is_restore);

/* Makes a checkpoint that has been saved the state's parent, unless the job has since branched. */
void metadata_note_checkpoint(struct job *job, uint64_t id, uint64_t writer);
