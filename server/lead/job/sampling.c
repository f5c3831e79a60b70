#include "server/lead/job/sampling.h"

#include <inttypes.h>

#include "common/model/data_cursor.h"
#include "server/lead/job/job.h"

void sampling_free(struct sampling *sampling)
{
    message_free(sampling->assignment);
    message_free(sampling->planned);
    position_set_free(&sampling->reduced);
}

/* ---- One member's batches */

static bool check_unused(const struct job *job, struct position_set positions, const char *name,
                         struct status *status)
{
    if (!position_set_check(positions, name, status))
        return false;
    const Wire__DataCursor *cursor = sampling_cursor(&job->sampling);
    if (!cursor && positions.bound_count > 0)
        return fail(status, CODE_INVALID,
                    "there are %s positions, but the job has given out none; sit out for a share",
                    name);
    uint64_t position;
    if (cursor && data_cursor_has_used(cursor, positions, &position))
        return fail(status, CODE_INVALID,
                    "position %" PRIu64 " is listed as %s, but an earlier step has used it; draw "
                    "batches only from the last assignment",
                    position, name);
    return true;
}

bool sampling_check_batches(const struct job *job, const Wire__Batches *batches,
                            struct status *status)
{
    if (!batches)
        return true;
    if (batches->batch_size > MAX_BATCH_SIZE)
        return fail(status, CODE_OUT_OF_RANGE,
                    "the batch size is %" PRIu64 " and the limit is 2^24; use a smaller one",
                    batches->batch_size);
    if (batches->batch_size > 0 && !data_order_check(batches->order, status))
        return false;
    if (!check_unused(job, POSITIONS(batches, used), "used", status) ||
        !check_unused(job, POSITIONS(batches, drawn), "drawn", status) ||
        !check_unused(job, POSITIONS(batches, reduced), "reduced", status))
        return false;
    uint64_t position;
    if (position_set_overlap(POSITIONS(batches, used), POSITIONS(batches, drawn), &position))
        return fail(status, CODE_INVALID,
                    "position %" PRIu64 " is listed as both used and drawn; list it once",
                    position);
    return true;
}

/* ---- All members' batches */

static const Wire__Batches *batches_of(const struct member *member)
{
    static const Wire__Batches none = WIRE__BATCHES__INIT;
    const Wire__Batches *batches = member_request(member)->batches;
    return batches ? batches : &none;
}

/* The unions of the members' lists. */
struct holdings {
    struct position_set own;   /* what any member has used or drawn for itself */
    struct position_set used;  /* what is in the round's mean gradient */
    struct position_set drawn; /* what the members keep for later steps */
};

static void free_holdings(struct holdings *holdings)
{
    position_set_free(&holdings->own);
    position_set_free(&holdings->used);
    position_set_free(&holdings->drawn);
}

static bool batches_overlap(const Wire__Batches *batches, struct position_set positions,
                            uint64_t *position)
{
    return position_set_overlap(POSITIONS(batches, used), positions, position) ||
           position_set_overlap(POSITIONS(batches, drawn), positions, position);
}

/* Removes the junior of two members that both hold this position. */
static void remove_second_holder(struct job *job, struct member *member, uint64_t position)
{
    uint64_t bounds[] = {position, position + 1};
    FOR_EACH_MEMBER (other, job) {
        if (other == member ||
            !batches_overlap(batches_of(other), (struct position_set){bounds, 2}, NULL))
            continue;
        struct status status;
        status_set(&status, CODE_INVALID,
                   "ranks %u and %u have both drawn position %" PRIu64
                   "; draw batches only from the rank's own share",
                   other->rank, member->rank, position);
        members_remove(job, member_is_senior(member, other) ? other : member, &status);
        return;
    }
}

/* Returns false if out of memory. */
static bool add_holdings(struct holdings *holdings, const struct member *member)
{
    const Wire__Batches *batches = batches_of(member);
    if (!position_set_add(&holdings->own, POSITIONS(batches, used)) ||
        !position_set_add(&holdings->own, POSITIONS(batches, drawn)) ||
        !position_set_add(&holdings->drawn, POSITIONS(batches, drawn)))
        return false;
    /* The gradient of a member that sits out is in no mean, so it keeps its batches for later. */
    if (member->sitting_out)
        return position_set_add(&holdings->drawn, POSITIONS(batches, used));
    if (!position_set_add(&holdings->used, POSITIONS(batches, used)))
        return false;
    return position_set_add(&holdings->used, POSITIONS(batches, reduced));
}

static bool fail_for_memory(struct job *job)
{
    job_round_request_attempt(job, ATTEMPT_PLAN_FAILED);
    return false;
}

/* Fails for every member, since no one of them is the cause of a union that is too large. */
static bool check_union(struct job *job, struct position_set positions, const char *name)
{
    struct status status;
    if (position_set_check(positions, name, &status))
        return true;
    members_clear(job, &status);
    return false;
}

static bool collect_holdings(struct job *job, struct holdings *holdings)
{
    FOR_EACH_MEMBER (member, job) {
        uint64_t position;
        if (batches_overlap(batches_of(member), holdings->own, &position)) {
            remove_second_holder(job, member, position);
            return false;
        }
        if (!add_holdings(holdings, member))
            return fail_for_memory(job);
        if (!check_union(job, holdings->used, "members' used") ||
            !check_union(job, holdings->drawn, "members' drawn"))
            return false;
    }
    return true;
}

/* ---- The next Assignment */

/* Returns the most senior member that wants a share, or NULL. */
static const struct member *find_senior_sampler(const struct job *job)
{
    const struct member *senior = NULL;
    FOR_EACH_MEMBER (member, job)
        if (batches_of(member)->batch_size > 0 && (!senior || member_is_senior(member, senior)))
            senior = member;
    return senior;
}

/* Gives the cursor the most senior member's order, unless some position of the present order is
 * still in use. Then it removes the members that want another order than the cursor's. */
static bool agree_on_order(struct job *job, struct data_cursor *cursor, struct position_set drawn)
{
    const struct member *senior = find_senior_sampler(job);
    bool is_between_epochs = cursor->wire.n_used == 0 && drawn.bound_count == 0;
    if (senior && is_between_epochs)
        data_cursor_set_order(cursor, batches_of(senior)->order);

    bool agreed = true;
    FOR_EACH_MEMBER (member, job) {
        const Wire__Batches *batches = batches_of(member);
        if (batches->batch_size == 0 || data_order_equal(batches->order, &cursor->order))
            continue;
        struct status status;
        if (senior && is_between_epochs)
            status_set(&status, CODE_INVALID,
                       "the sampler of rank %u has %s, but that of rank %u has %s; they must agree",
                       member->rank, data_order_describe(batches->order).text, senior->rank,
                       data_order_describe(&cursor->order).text);
        else
            status_set(&status, CODE_PRECONDITION,
                       "the sampler of rank %u has %s, but the job is in epoch %" PRIu64
                       " of %s; finish that epoch with the same length, shuffle and seed, or use "
                       "another job",
                       member->rank, data_order_describe(batches->order).text,
                       cursor->wire.data_epoch, data_order_describe(&cursor->order).text);
        members_remove(job, member, &status);
        agreed = false;
    }
    return agreed;
}

/* Makes `cursor` the one that follows the round, or leaves it as none. */
static bool advance_cursor(struct job *job, const struct holdings *holdings,
                           struct data_cursor *cursor)
{
    const Wire__DataCursor *present = sampling_cursor(&job->sampling);
    if (!data_cursor_copy(cursor, present))
        return fail_for_memory(job);
    if (present && !data_cursor_advance(cursor, holdings->used))
        return fail_for_memory(job);
    if (!check_union(job, POSITIONS(&cursor->wire, used), "job's used"))
        return false;
    return agree_on_order(job, cursor, holdings->drawn);
}

static bool plan_assignment(struct job *job, const struct holdings *holdings)
{
    struct data_cursor cursor = {0};
    bool ok = advance_cursor(job, holdings, &cursor);
    if (ok && data_cursor_wire(&cursor)) {
        uint64_t batch_sizes[MAX_TRAINERS] = {0};
        FOR_EACH_MEMBER (member, job)
            batch_sizes[member->rank] = batches_of(member)->batch_size;
        Wire__Assignment assignment = WIRE__ASSIGNMENT__INIT;
        assignment.cursor = data_cursor_wire(&cursor);
        assignment.drawn = holdings->drawn.bounds;
        assignment.n_drawn = holdings->drawn.bound_count;
        assignment.batch_sizes = batch_sizes;
        assignment.n_batch_sizes = job->members.world_size;
        job->sampling.planned = message_clone(&assignment.base);
        if (!job->sampling.planned)
            ok = fail_for_memory(job);
    }
    data_cursor_free(&cursor);
    return ok;
}

static bool renews_assignment(Wire__Goal goal)
{
    return goal == WIRE__GOAL__GOAL_STEP || goal == WIRE__GOAL__GOAL_SIT_OUT;
}

bool sampling_plan(struct job *job, Wire__Goal goal)
{
    if (!renews_assignment(goal) && goal != WIRE__GOAL__GOAL_REDUCE)
        return true;
    struct sampling *sampling = &job->sampling;
    message_free(sampling->planned);
    sampling->planned = NULL;

    struct holdings holdings = {0};
    bool ok = collect_holdings(job, &holdings);
    if (ok && renews_assignment(goal))
        ok = plan_assignment(job, &holdings);
    else if (ok && !position_set_copy(&sampling->reduced, holdings.used))
        ok = fail_for_memory(job);
    free_holdings(&holdings);
    return ok;
}

void sampling_commit(struct job *job, Wire__Goal goal, Wire__Decision *decision)
{
    struct sampling *sampling = &job->sampling;
    if (goal == WIRE__GOAL__GOAL_REDUCE) {
        decision->reduced = sampling->reduced.bounds;
        decision->n_reduced = sampling->reduced.bound_count;
    } else if (renews_assignment(goal)) {
        sampling_replace(job, sampling->planned);
        sampling->planned = NULL;
        decision->assignment = message_assignment(sampling->assignment);
    }
}

/* ---- Loads */

struct message *sampling_new_assignment(const Wire__DataCursor *cursor)
{
    Wire__Assignment assignment = WIRE__ASSIGNMENT__INIT;
    assignment.cursor = (Wire__DataCursor *)cursor;
    return message_clone(&assignment.base);
}

void sampling_replace(struct job *job, struct message *assignment)
{
    message_free(job->sampling.assignment);
    job->sampling.assignment = assignment;
}
