/* A job as the lead sees it. roster.c keeps its members; job.c takes it from round to round.
 *
 * Whatever changes the members only marks the job `unsettled`. job_poll() then gives up the open
 * round and opens another, so a round is decided for one fixed set of members or not at all. */
#pragma once

#include <sys/queue.h>

#include "server/core/lead/ballot.h"
#include "server/core/plan.h"

struct member {
    uint64_t id;
    uint32_t rank;
    uint64_t arrival; /* the least is the oldest member's */
    char process[128];
    struct wire_dtypes dtypes;
    struct link *link;
    uint64_t renewed_ms;
    bool welcomed;
    struct message *paths;   /* for status; NULL until it has attached */
    struct message *request; /* its Ready for the open round, until the ballot ends */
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
    struct roll created;
    struct status failure;
    uint64_t *shard_bytes;

    struct stamp stamp; /* of the open round; its step is the job's step count */
    bool has_weights;
    uint64_t skipped_steps;
    struct tally *tallies;
    struct ballot ballot;
    uint64_t waiting_since_ms; /* 0 while nobody is kept waiting */
    uint64_t warn_after_ms;

    uint32_t world_size;
    uint32_t member_count;
    uint64_t arrivals;
    bool unsettled;
    struct status departure; /* why a rank is missing; CODE_OK unless one that took part is */
    struct member *members[MAX_TRAINERS]; /* by rank */
};

TAILQ_HEAD(job_list, job);

/* ---- job.c */

/* A job with no members yet, for a Join that has passed join_check(). */
struct job *job_new(struct cluster *cluster, const Wire__Join *join, struct status *status);

/* Its members are told `reason`, and the shards free their parts. */
void job_free(struct job *job, const struct status *reason);

/* The job's state is lost. It stays, to say so to whoever comes to resume it. */
void job_fail(struct job *job, const char *cause);

/* A job that nobody attends and that has never stepped holds nothing worth keeping. */
static inline bool job_is_abandoned(const struct job *job)
{
    return job->member_count == 0 && job->stamp.step == 0;
}

/* Takes a Created, Vote or Complaint. Fails if it is one that no shard should send. */
bool job_hear_shard(struct job *job, uint32_t shard, const Wire__Frame *frame,
                    struct status *status);

/* Returns whether there was anything to do. */
bool job_poll(struct job *job);

/* Says whom the job is waiting for, and returns how many of them are ranks, listed in `ranks`. */
size_t job_waiting_for(const struct job *job, char text[static WAITING_TEXT_BYTES],
                       uint32_t ranks[static MAX_TRAINERS]);

/* ---- roster.c */

/* Checks what can be checked of a Join without its job. */
bool join_check(const Wire__Join *join, struct status *status);

/* Takes the link if it succeeds. A member that had the rank is put out. */
bool roster_add(struct job *job, struct link *link, const Wire__Join *join, struct status *status);

/* Ends a membership, telling the member `status` and nobody else. */
void roster_dismiss(struct job *job, struct member *member, const struct status *status);

/* The same, and says why to the log, to status and to the members that it leaves stranded. CODE_OK
 * means that it simply finished. */
void roster_remove(struct job *job, struct member *member, const struct status *status);

/* Reports `status` once, and ends every membership with it. */
void roster_clear(struct job *job, const struct status *status);

/* Hears the members and checks their leases. Returns whether there was anything to do. */
bool roster_poll(struct job *job);

/* Renews every lease. */
void roster_pardon(struct job *job);

/* NULL if there are no members. */
struct member *roster_oldest(const struct job *job);
