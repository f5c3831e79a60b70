/* Keeps a job's data cursor, and divides the samples that are left among its members.
 *
 * No member asks for a batch. Each request says what its sender has used and drawn (Batches), and
 * each step, or end of everyone's sitting out, answers with an Assignment from which the members
 * work out their shares. The lead remembers nothing else, so whatever a lost member had drawn is
 * missing from the next Assignment, and is thereby free again. */
#pragma once

#include "common/model/position_set.h"
#include "server/lead/cluster.h"

struct job;

/* Starts zeroed. */
struct sampling {
    /* The last Assignment, which holds the job's cursor. NULL if the job has no cursor. */
    struct message *assignment;
    /* These two are worked out with the plan, so that nothing can fail once it is decided. */
    struct message *planned;     /* the Assignment that will follow, or NULL */
    struct position_set reduced; /* as in Decision */
};

static inline Wire__Assignment *message_assignment(const struct message *message)
{
    return message ? (Wire__Assignment *)message->body : NULL;
}

/* Returns the job's cursor, or NULL if it has none. */
static inline Wire__DataCursor *sampling_cursor(const struct sampling *sampling)
{
    return sampling->assignment ? message_assignment(sampling->assignment)->cursor : NULL;
}

void sampling_free(struct sampling *sampling);

/* Checks all that can be checked of one member's batches alone. NULL is allowed. */
bool sampling_check_batches(const struct job *job, const Wire__Batches *batches,
                            struct status *status);

/* Works out what a round with this goal does with the members' batches. Every member must have a
 * request. If their batches do not go together, it instead removes some members, calls for another
 * attempt, and returns false. */
bool sampling_plan(struct job *job, Wire__Goal goal);

/* Carries out what was planned, and adds it to the members' copy of the decision, which then points
 * into the job. */
void sampling_commit(struct job *job, Wire__Goal goal, Wire__Decision *decision);

/* Returns an Assignment that gives no member a share, or NULL if out of memory. */
struct message *sampling_new_assignment(const Wire__DataCursor *cursor);

/* Takes such an Assignment in place of the job's. NULL leaves the job with no cursor. */
void sampling_replace(struct job *job, struct message *assignment);
