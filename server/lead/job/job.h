/* A job as the lead sees it. members.c keeps its members, leases.c tells the living from the dead,
 * teams.c groups those that share a machine, rounds.c takes it from round to round, agreement.c
 * turns the members' requests into one plan, comparison.c and answers.c answer those that need no
 * shard, and job.c keeps the job on the shards.
 *
 * Whatever changes the members only marks the job `needs_new_attempt`. job_poll() then gives up the
 * open round and opens another, so a round is decided for one fixed set of members or not at all.
 */
#pragma once

#include "common/model/lineage.h"
#include "server/lead/job/stores.h"
#include "server/lead/job/tensor_norms.h"
#include "server/lead/job/vote_tally.h"
#include "server/lead/state/loading.h"
#include "server/lead/state/save_schedule.h"
#include "server/lead/state/saving.h"
#include "server/lead/state/snapshot_pins.h"
#include "server/shared/plan.h"

/* A member's part in a team. All zero if it has none. */
struct team_membership {
    uint64_t id;
    uint32_t size;
    bool rendezvousing; /* waiting for its teammates' Rendezvouss */
    bool formed;
    uint8_t rendezvous[RENDEZVOUS_BYTES];
};

/* Whether NCCL has failed a member. */
enum nccl_fallback {
    NCCL_FALLBACK_NONE,
    NCCL_FALLBACK_TEMPORARY, /* until the members change */
    NCCL_FALLBACK_PERMANENT,
};

struct member {
    uint64_t id;
    uint64_t token; /* as in Join */
    uint32_t rank;
    uint64_t arrival; /* the least is the oldest member's */
    char process[128];
    struct wire_dtypes dtypes;
    struct link *link;     /* it may have ended, while the member lives and has yet to call again */
    struct link *renewals; /* its second link, if it has one */
    uint64_t renewed_ms;
    uint64_t cut_ms;      /* since when both have been down; 0 if they are not */
    uint64_t blocking_ms; /* since when it has held the others up by not reaching a shard; or 0 */
    uint64_t spoke_ms;    /* when it was last heard on `link`, which it uses only during a call */
    bool returned;        /* it has joined again, and the job has had no outcome since */
    bool was_absent;      /* as in JoinResponse, until it has heard that */
    bool sitting_out;
    uint64_t late_ms; /* as in TrainerStatus */
    uint64_t session; /* from its latest JoinResponse; 0 before the first */
    bool admitted;    /* that JoinResponse still stands */
    Wire__Standing standing;
    struct round_id collected; /* the outcome that it has said it has; zero while it awaits more */
    bool was_declined;       /* a call of its own was declined, or may have been by another lead */
    struct message *paths;   /* for status; NULL until it has attached */
    struct message *request; /* its Ready for the open round, until that is answered */
    bool planned;            /* that request is part of the round's plan */
    uint64_t call;           /* of its latest request */
    bool awaits_norm;        /* that request is for the norm that its call returns */

    char device[128];
    char gpu[MAX_GPU_ID_BYTES + 1];
    char place[MAX_PLACE_BYTES + 1];
    char nccl_reason[MAX_REASON_BYTES + 1];
    enum nccl_fallback nccl_fallback;
    struct team_membership team;
};

static inline const Wire__Ready *member_request(const struct member *member)
{
    return message_frame(member->request)->ready;
}

static inline void member_drop_request(struct member *member)
{
    message_free(member->request);
    member->request = NULL;
}

/* As in StepTimes. */
struct times {
    uint64_t counted_ms; /* up to when */
    uint64_t computing_ms;
    uint64_t straggling_ms;
    uint64_t pushing_ms;
    uint64_t paused_ms;
};

enum job_phase {
    JOB_GATHERING, /* no shard knows of it yet */
    JOB_CREATING,
    JOB_HELD, /* every shard holds its part */
    JOB_FAILED,
};

struct job {
    TAILQ_ENTRY(job) entry;
    struct cluster *cluster;
    char name[MAX_JOB_NAME_BYTES + 1];
    const struct rule *rule;
    struct model model;
    Wire__Map *map;
    enum job_phase phase;
    struct shard_set created;
    struct status failure;
    uint64_t *shard_bytes;

    struct round_id round_id; /* of the open round; its step is the job's step count */
    bool has_weights;         /* on the shards */
    bool stored;              /* its state is in the checkpoint storage alone */
    bool persistent; /* it has stepped, or been saved or restored, so it outlives its trainers */
    uint64_t skipped_steps;
    bool skipping;          /* its last step was skipped */
    struct lineage lineage; /* its writer is 0 while this lead has only found it in the storage */
    struct tensor_counters counters;
    Wire__Outcome last;
    uint32_t last_ranks[MAX_TRAINERS];
    /* The last orders that changed the state, for a shard that may have missed them. */
    struct message *decision;
    struct round_id decided;
    uint64_t former_epoch;           /* that an CommitLoad has ended since that decision; or 0 */
    char loss[STATUS_MESSAGE_BYTES]; /* why the shards must load it again; or empty */
    struct backoff reloads;
    bool lacks_checkpoint;    /* that is why it has failed, and a user may yet put one back */
    struct message *progress; /* NULL until a trainer or a checkpoint has said any */
    uint32_t progress_rank;
    struct message *checkpoint; /* a Frame with the last that was saved or loaded */
    struct snapshot_pins pins;
    struct saves saves;
    struct save_schedule schedule;
    struct stores stores;
    struct loading *loading;
    struct vote_tally tally;
    uint64_t waiting_since_ms; /* 0 while nobody is kept waiting */
    uint64_t warn_after_ms;
    struct times times;
    uint64_t retries;
    double gradient_norm;
    struct tensor_norms tensor_norms;
    struct tuner tuner;

    uint32_t world_size;
    uint32_t min_trainers; /* 0 if it needs every rank */
    uint32_t member_count;
    uint64_t joined_ms; /* when the latest member did */
    uint64_t heard_ms;  /* when any member last spoke */
    uint64_t arrivals;
    bool needs_new_attempt;
    bool members_changed; /* these three say why it is unsettled */
    bool teams_changed;
    bool discarded;
    uint64_t last_team;
    struct status departure; /* why a rank is missing; CODE_OK unless one that took part is */
    struct member *members[MAX_TRAINERS]; /* by rank */
};

/* ---- job.c */

/* As job_turn_away() and then job_vacate(), giving up any load. */
void job_disband(struct job *job, const struct status *reason);

/* Has the shards free their parts. They make new ones, under a new epoch, when those are needed. */
void job_vacate(struct job *job);

/* Tells `reason` to everyone who is waiting on the job, and keeps its state. */
void job_turn_away(struct job *job, const struct status *reason);

/* A shard is lost, perhaps for a moment: gives up all that was under way, and keeps the state. */
void job_interrupt(struct job *job, const struct status *reason);

/* Brings up to date a shard that is back with its part. */
void job_remind(struct job *job, struct link *shard);

/* A part is gone. The job goes back to its newest checkpoint, or else fails. */
void job_recover(struct job *job, const char *cause);

/* The job's state is lost. It stays, to say so to whoever comes to resume it. */
void job_fail(struct job *job, const char *cause);

/* Marks a job that the shards do not have as being in the checkpoint with this record. */
void job_set_stored(struct job *job, const Wire__Record *record);

/* It could not be loaded. Those who wanted it are told why. */
void job_give_up_stored(struct job *job, const struct status *cause);

/* If it has failed for want of a whole checkpoint, has it look in the storage again. */
void job_look_again(struct job *job);

/* Reports a problem to the log, to status and to the job's trainers. */
__attribute__((format(printf, 2, 3))) void job_warn(struct job *job, const char *format, ...);

/* Its state as it stands. The record points into the job. */
Wire__Record job_record(const struct job *job);

/* Checks that a checked record, called `name`, is of the job's rule and model. */
bool job_check_record(const struct job *job, const Wire__Record *record, const char *name,
                      struct status *status);

/* Why a state is adopted, which decides what the members are told. */
enum adoption {
    ADOPTION_PLANNED, /* by them, in the open round */
    ADOPTION_ASKED,   /* by someone else */
    ADOPTION_NEEDED,  /* as the shards had none */
};

/* Makes what every shard has loaded the job's state. */
void job_commit_load(struct job *job, const Wire__Record *record, enum adoption adoption);

/* Makes the open round, with its members, the last to have had an outcome. */
void job_set_outcome(struct job *job);

/* Keeps a copy. NULL means none. */
bool job_set_progress(struct job *job, const Wire__Progress *progress, struct status *status);

static inline const Wire__Progress *job_progress(const struct job *job)
{
    return job->progress ? (const Wire__Progress *)job->progress->body : NULL;
}

static inline bool job_is_abandoned(const struct job *job)
{
    return job->member_count == 0 && !job->persistent && !job->loading;
}

static inline bool job_is_readable(const struct job *job)
{
    return job->has_weights && job->cluster->registered == job->cluster->setup.shards;
}

/* Passes if it is readable, or will be without any trainer's help. */
bool job_check_readable(const struct job *job, struct status *status);

/* Whether it has enough members to decide a round. */
static inline bool job_is_quorate(const struct job *job)
{
    uint32_t quorum = job->min_trainers ? job->min_trainers : job->world_size;
    return job->member_count > 0 && job->member_count >= quorum;
}

/* Hears a Created, Vote, TransferProgress or FaultReport. Fails if it is one that no shard should
 * send. */
bool job_on_shard(struct job *job, uint32_t shard, const struct message *message,
                  struct status *status);

/* Returns whether there was anything to do. */
bool job_poll(struct job *job);

/* ---- rounds.c */

/* Whether enough members have come to start. */
bool job_has_gathered(const struct job *job);

/* Tells the members that what they planned could not be done, and opens another attempt. */
void job_decline_plan(struct job *job, const struct status *reason);

/* Tells one member that its call is not made, and opens another attempt. `others` is the goal of
 * the members that go on. */
void job_decline(struct job *job, struct member *member, Wire__Goal others, Wire__Error *error);

/* Does the next thing that the open round needs, if there is one. */
bool rounds_advance(struct job *job);

/* ---- agreement.c, once every member has made a request */

/* Makes the ballot's plan from the requests. If they disagree, it instead declines or puts out some
 * members, and leaves the job unsettled. */
void agreement_make_plan(struct job *job);

/* ---- comparison.c, likewise */

/* Answers the comparison with the lowest topic. False if no member has asked for one. */
bool comparison_answer(struct job *job);

/* ---- answers.c */

/* Checks a Ready's `last_answer`, which may be NULL. */
bool answers_check(const Wire__Decision *answer, struct status *status);

/* Once every member has made a request: gives each member that has lost the answer to its call the
 * copy that another kept, and leaves the job unsettled. False if none has lost one. */
bool answers_pass_on(struct job *job);

/* ---- waiting.c */

/* Books the time since the last call to what the job is doing now. */
void job_count_time(struct job *job);

/* Logs a long wait, and again each time that it has doubled. */
void job_warn_of_waiting(struct job *job);

/* Says whom the job is waiting for, and returns how many of them are ranks, listed in `ranks`. */
size_t job_waiting_for(const struct job *job, char text[static WAITING_TEXT_BYTES],
                       uint32_t ranks[static MAX_TRAINERS]);

/* Says what it is saving or loading; empty if nothing. */
void job_activity(const struct job *job, char text[static WAITING_TEXT_BYTES]);

/* ---- members.c */

/* Checks what can be checked of a Join without its job. */
bool join_check(const struct cluster *cluster, const Wire__Join *join, struct status *status);

/* Checks that a Join may make its job. */
bool join_check_new(const struct cluster *cluster, const Wire__Join *join, struct status *status);

/* Takes the link if it succeeds. A member that had the rank is put out, unless this is it again. */
bool members_add(struct job *job, struct link *link, const Wire__Join *join, struct status *status);

/* Ends a membership, telling the member `status` and nobody else. */
void members_dismiss(struct job *job, struct member *member, const struct status *status);

/* The same, and says why to the log, to status and to the members that it leaves stranded. CODE_OK
 * means that it simply finished. */
void members_remove(struct job *job, struct member *member, const struct status *status);

/* Reports `status` once, and ends every membership with it. */
void members_clear(struct job *job, const struct status *status);

/* Sends a warning for a member's log. */
void member_notify(const struct member *member, const char *text);

/* Hears the members and checks their leases. Returns whether there was anything to do. */
bool members_poll(struct job *job);

/* NULL if there is none with that id. */
struct member *members_find(const struct job *job, uint64_t id);

/* Whether `member` has a higher standing than `other`, or has the same and joined earlier. */
bool member_is_senior(const struct member *member, const struct member *other);

/* The most senior member, and the one of the lowest rank. Each is NULL if there are no members, and
 * is a member that sits out only if all do. */
struct member *members_oldest(const struct job *job);
struct member *members_lowest(const struct job *job);

uint32_t members_count_requests(const struct job *job);

/* Whether the member is working, and no working member has a higher standing. Only then may its
 * values fail the others' calls or be stored. */
bool members_counts(const struct job *job, const struct member *member);

bool members_any_admitted(const struct job *job);

/* Whether this lead has ever welcomed any of the present members. */
bool members_has_started(const struct job *job);

/* ---- leases.c */

/* Takes a call that only renews a lease, whose first Heartbeat is waiting, if it succeeds. */
bool leases_accept(struct cluster *cluster, struct link *link, struct status *status);

void lease_renew(struct job *job, struct member *member);

/* Hears its renewals, and fails, with what to tell it, if the member is to be put out. */
bool lease_check(struct job *job, struct member *member, struct status *status);

/* Hears a Heartbeat on its control call, and fails as lease_check() does. */
bool lease_check_reach(const struct job *job, struct member *member, bool attaching,
                       struct status *status);

/* Puts out, with no more waiting, those whose connections have all closed. */
void leases_expel_cut(struct job *job);

/* Whether a trainer that this lead does not know as a member is renewing a lease in the job. */
bool leases_expect_more(const struct job *job);

/* ---- tuning.c */

/* Tells a member that has just said its paths how to use them. */
void tuning_meet(struct job *job, const struct member *member);

/* Counts a step that is about to be applied, and tells the members of any change for the next. */
void tuning_count_step(struct job *job);

/* ---- teams.c */

/* Ends every team, and groups the members anew. */
void teams_assign(struct job *job);

/* What concerns a team that has ended is dropped. */
bool teams_on_rendezvous(struct job *job, struct member *member, const Wire__Frame *frame,
                         struct status *status);
void teams_on_report(struct job *job, struct member *member, const Wire__TeamReport *report);
