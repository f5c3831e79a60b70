/* A job as the lead sees it. The job is made of a few structs, each of which one module writes and
 * any may read.
 *
 * The modules call each other in one direction. From the top:
 *
 *   poll.c              Runs all of the following, and then checks invariants.c.
 *   member_messages.c   Handles the members' messages.
 *   two_phase_commit.c  Turns the members' requests into a plan, and the votes into a decision.
 *   attempts.c          Opens the round again when its members have changed.
 *   recovery.c          Deals with lost shards and failed loads.
 *   admission.c         Decides who may join, and when the job has enough members to start.
 *   ../state/           Pins, saves and loads the job's state.
 *   the headers below   Each holds one part of the job.
 *
 * A round is decided for one fixed set of members or not at all. Whatever changes the members only
 * calls job_round_request_attempt(), and the next poll then gives up the open attempt before it can
 * be decided. */
#pragma once

#include "server/lead/job/members.h"
#include "server/lead/job/partitions.h"
#include "server/lead/job/residency.h"
#include "server/lead/job/round.h"
#include "server/lead/job/sampling.h"
#include "server/lead/job/stores.h"
#include "server/lead/job/tensor_norms.h"
#include "server/lead/job/waiting.h"
#include "server/lead/state/loading.h"
#include "server/lead/state/metadata.h"
#include "server/lead/state/parking.h"
#include "server/lead/state/save_callers.h"
#include "server/lead/state/save_schedule.h"
#include "server/lead/state/saves.h"
#include "server/lead/state/snapshot_pins.h"

struct job {
    /* job_table.c sets these when it adds the job, and they never change. */
    TAILQ_ENTRY(job) entry;
    struct cluster *cluster;
    char name[MAX_JOB_NAME_BYTES + 1];
    struct model model;
    Wire__Map *map;

    /* Training. */
    struct members members;
    struct job_round round;
    struct stores stores;
    struct sampling sampling;
    uint64_t lease_heard_ms; /* leases.c: when any member last renewed its lease */
    uint64_t last_team_id;   /* teams.c */

    /* The job's state: where it is, and what it is. */
    struct residency residency;
    struct partitions partitions;
    struct job_metadata metadata;
    struct snapshot_pins pins;
    struct loading *loading; /* NULL unless a load is under way */

    /* Checkpoints. */
    struct saves saves;
    struct save_callers save_callers;
    struct save_schedule schedule;
    struct parking parking;

    /* Measurements. */
    struct job_times times;
    struct tensor_norms tensor_norms;
    struct tuner tuner;
};

/* Returns the number of steps that the job has applied or skipped. */
static inline uint64_t job_step(const struct job *job)
{
    return job->round.id.step;
}

/* Returns the name of the job's present state, which is the id of the round that left it so. */
static inline struct round_id job_state_id(const struct job *job)
{
    return outcome_round_id(&job->metadata.last_outcome);
}

/* Returns the open round's plan, or NULL if its members have not agreed on one yet. */
static inline const Wire__Ready *job_plan(const struct job *job)
{
    return vote_tally_plan(&job->round.tally);
}

/* Returns the progress that the trainers or a checkpoint last gave, or NULL if none has. */
static inline const Wire__Progress *job_progress(const struct job *job)
{
    const struct message *progress = job->metadata.progress;
    return progress ? (const Wire__Progress *)progress->body : NULL;
}

static inline bool job_is_resident(const struct job *job)
{
    return job->residency.state == JOB_RESIDENT;
}

static inline bool job_is_stored(const struct job *job)
{
    return job->residency.state == JOB_STORED;
}

/* Returns whether the job has no usable state, and no restore is under way to give it one. */
static inline bool job_has_failed(const struct job *job)
{
    return job_state_is_failure(job->residency.state) && !job->loading;
}

/* Returns whether the job's state can be read just now. */
static inline bool job_is_readable(const struct job *job)
{
    return job_is_resident(job) && cluster_has_all_shards(job->cluster);
}

/* Returns whether the newest checkpoint holds the job's state as it stands. */
static inline bool job_is_saved(const struct job *job)
{
    return round_id_equal(job->saves.saved_state, job_state_id(job));
}

/* Returns whether the job has any members, or any readers or saves that want its state. */
static inline bool job_has_callers(const struct job *job)
{
    return job->members.count > 0 || !LIST_EMPTY(&job->pins.list);
}

/* Returns whether the job has enough members to decide a round. */
static inline bool job_has_quorum(const struct job *job)
{
    const struct members *members = &job->members;
    uint32_t quorum = members->min_trainers ? members->min_trainers : members->world_size;
    return members->count > 0 && members->count >= quorum;
}

/* Passes if the job's state is readable, or will become so without any trainer's help. */
bool job_check_readable(const struct job *job, struct status *status);

/* Describes the job's state as it stands, but for any optimizer state. The record points into the
 * job. */
Wire__Record job_record(const struct job *job);

/* Returns a copy of that record with the optimizer state, or NULL if out of memory. */
struct message *job_copy_whole_record(const struct job *job);

/* Checks that a record, which has passed record_check(), is of the job's model, and that no tensor
 * has state under one rule there and under another in the job. An error calls the record `name`. */
bool job_check_record(const struct job *job, const Wire__Record *record, const char *name,
                      struct status *status);

/* Records the open round as the job's last *outcome*: a round that all members took part in, and
 * that each of them must learn the result of. See Outcome in training.proto. */
void job_set_outcome(struct job *job);

/* Reports a problem to the log, to status and to the job's trainers. */
__attribute__((format(printf, 2, 3))) void job_warn(struct job *job, const char *format, ...);
