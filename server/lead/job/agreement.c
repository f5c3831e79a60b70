/* Turns the members' requests into the plan of a round.
 *
 * The oldest member's request is the plan, and any member that disagrees with it is put out. There
 * are two exceptions. A norm is measured for whoever asks, while those that would step wait, since
 * a script may log it on one rank and a newcomer may have a clip to catch up on. And a member that
 * has just joined, and is out of step with the others, is declined and not put out. */
#include "server/lead/job/job.h"

#include "common/base/bits.h"

/* ---- Members that have just joined */

static bool is_newcomer(const struct member *member)
{
    return member->standing == WIRE__STANDING__STANDING_NEWCOMER;
}

/* Whether the member has certainly been in every round since the last outcome. A restarted lead
 * cannot know that of any. */
static bool has_kept_up(const struct member *member)
{
    return member->standing == WIRE__STANDING__STANDING_ESTABLISHED && !member->returned;
}

/* Returns the member whose request decides whether a newcomer may replace the job's state. That is
 * the oldest member that is no newcomer. If none is left, it is a newcomer that was declined
 * earlier and now asks for an ordinary step. NULL if there is none. */
static const struct member *find_incumbent(const struct job *job)
{
    if (!is_newcomer(members_oldest(job)))
        return members_oldest(job);
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && !is_newcomer(job->members[rank]))
            return job->members[rank];
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->was_declined &&
            !plan_replaces(member_request(job->members[rank])))
            return job->members[rank];
    return NULL;
}

static bool is_same_call(const struct job *job, const Wire__Ready *a, const Wire__Ready *b)
{
    struct status ignored;
    return plan_compare(a, 0, b, 0, &job->model, job->rule, &ignored);
}

/* A trainer that is restarted runs its set-up again, which must not reset a job that has gone on.
 * Nor can it know that the others are about to replace the weights that its gradients are of. */
static bool conflicts_over_state(const struct job *job, const struct member *newcomer,
                                 const struct member *incumbent)
{
    const Wire__Ready *its = member_request(newcomer);
    const Wire__Ready *theirs = member_request(incumbent);
    if (!plan_replaces(its))
        return plan_replaces(theirs);
    /* It may join in a call that replaces the state, unless its own would be the one taken. */
    return !is_same_call(job, its, theirs) || (job->persistent && newcomer == members_lowest(job));
}

/* A reduce and an assignment of edits come in the middle of a step, so a member that has just
 * joined may have missed one, or may not have reached it yet. */
static bool is_out_of_step(const struct job *job, const struct member *member,
                           const struct member *oldest)
{
    const Wire__Ready *its = member_request(member);
    const Wire__Ready *theirs = member_request(oldest);
    bool is_mid_step = its->goal == WIRE__GOAL__GOAL_REDUCE || plan_edits(its) ||
                       theirs->goal == WIRE__GOAL__GOAL_REDUCE || plan_edits(theirs);
    return is_mid_step && !has_kept_up(member) && !is_same_call(job, its, theirs);
}

static void decline_latecomers(struct job *job)
{
    const struct member *incumbent = find_incumbent(job);
    const struct member *oldest = members_oldest(job);
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (!member || member->sitting_out)
            continue;
        if (incumbent && is_newcomer(member) && conflicts_over_state(job, member, incumbent)) {
            if (plan_replaces(member_request(member)))
                log_line(&job->cluster->setup.log, LOG_WARNING,
                         "job '%s': rank %u has just joined, so it may not replace what the others "
                         "are training",
                         job->name, rank);
            job_decline(job, member, member_request(incumbent)->goal, NULL);
            member->was_declined = true;
        } else if (is_out_of_step(job, member, oldest)) {
            job_decline(job, member, member_request(oldest)->goal, NULL);
        }
    }
}

/* ---- The plan */

/* Whether the norm that `a` asks for is measured before that of `b`. The earliest goes first, so
 * that the members reach each clip that they all make at the same time. */
static bool measures_first(const struct member *a, const struct member *b)
{
    const Wire__Clip *ours = member_request(a)->clip;
    const Wire__Clip *theirs = member_request(b)->clip;
    if (ours->index != theirs->index)
        return ours->index < theirs->index;
    if (ours->only_measures != theirs->only_measures)
        return ours->only_measures;
    return member_is_senior(a, b);
}

/* The oldest member, unless it would step or clip while another asks for an earlier norm. A load is
 * the lowest rank's. */
static struct member *find_proposer(const struct job *job)
{
    struct member *oldest = members_oldest(job);
    Wire__Goal goal = member_request(oldest)->goal;
    if (goal == WIRE__GOAL__GOAL_LOAD && member_request(members_lowest(job))->goal == goal)
        return members_lowest(job);
    if (!plan_is_clipped(member_request(oldest)))
        return oldest;
    struct member *first = NULL;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (member && member_request(member)->goal == WIRE__GOAL__GOAL_MEASURE &&
            (!first || measures_first(member, first)))
            first = member;
    }
    return first ? first : oldest;
}

/* Whether two requests ask for the same norm. A script may leave out of its list the parameters
 * that have no gradient on its rank, so only a pushed tensor that is left out shows a difference.
 */
static bool is_same_norm(const Wire__Ready *a, const Wire__Ready *b)
{
    if (a->norm_type != b->norm_type || a->clip->index != b->clip->index ||
        a->clip->only_measures != b->clip->only_measures)
        return false;
    for (size_t i = 0; i < a->present.len; i++) {
        unsigned left_out_by_a = a->present.data[i] & ~a->selected.data[i] & b->selected.data[i];
        unsigned left_out_by_b = b->present.data[i] & ~b->selected.data[i] & a->selected.data[i];
        if (left_out_by_a || left_out_by_b)
            return false;
    }
    return true;
}

/* Whether a member with this request goes on waiting while the plan is carried out. */
static bool waits_through(const Wire__Ready *request, const Wire__Ready *plan)
{
    bool sits_out = request->goal == WIRE__GOAL__GOAL_SIT_OUT;
    if (plan->goal == WIRE__GOAL__GOAL_REDUCE)
        return sits_out;
    if (plan->goal != WIRE__GOAL__GOAL_MEASURE)
        return false;
    return sits_out || request->goal == WIRE__GOAL__GOAL_STEP ||
           (request->goal == WIRE__GOAL__GOAL_MEASURE && !is_same_norm(request, plan));
}

/* Gives the plan the member's scales for the tensors that no earlier member pushes, since their
 * lists may have left those out. With `defers`, the plan keeps any such scale that it has. */
static bool merge_scales(const struct job *job, struct message *proposal,
                         const Wire__Ready *request, bool defers)
{
    Wire__Ready *plan = message_frame(proposal)->ready;
    for (size_t i = 0; (plan->n_scales > 0 || request->n_scales > 0) && i < job->model.count; i++) {
        if (!bits_has(request->present.data, i) || bits_has(plan->present.data, i) ||
            plan_scale(plan, i) == plan_scale(request, i) || (defers && plan_scale(plan, i) != 1))
            continue;
        if (plan->n_scales == 0)
            plan->scales = message_allocate(proposal, job->model.count * sizeof *plan->scales);
        if (!plan->scales)
            return false;
        while (plan->n_scales < job->model.count)
            plan->scales[plan->n_scales++] = 1;
        plan->scales[i] = plan_scale(request, i);
    }
    return true;
}

/* Adds a member's request to the proposer's, or says why the two cannot both be met. */
static bool merge(struct job *job, const struct member *proposer, const struct member *member,
                  struct status *status)
{
    Wire__Ready *plan = message_frame(proposer->request)->ready;
    const Wire__Ready *request = member_request(member);
    /* A factor that the member was given may be of a norm that was measured without the others. */
    bool defers = !has_kept_up(member);
    Wire__Ready compared = *request;
    if (defers) {
        compared.scales = plan->scales;
        compared.n_scales = plan->n_scales;
    }
    if (!plan_compare(&compared, member->rank, plan, proposer->rank, &job->model, job->rule,
                      status))
        return false;
    if (!merge_scales(job, proposer->request, request, defers))
        return fail_memory(status);
    if (plan->goal == WIRE__GOAL__GOAL_MEASURE)
        bits_add_all(plan->selected.data, request->selected.data, job->model.count);
    bits_add_all(plan->present.data, request->present.data, job->model.count);
    plan->overflow |= request->overflow && !defers;
    return true;
}

/* Merges the requests of the members that have this standing, and puts out any that disagrees. */
static void merge_all(struct job *job, const struct member *proposer, Wire__Standing standing)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        struct status status;
        if (member && member != proposer && member->standing == standing && member->planned &&
            !member->sitting_out && !merge(job, proposer, member, &status))
            members_remove(job, member, &status);
    }
}

void agreement_make_plan(struct job *job)
{
    decline_latecomers(job);
    if (job->needs_new_attempt)
        return;
    struct member *proposer = find_proposer(job);
    Wire__Ready *plan = message_frame(proposer->request)->ready;
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank])
            job->members[rank]->planned = !waits_through(member_request(job->members[rank]), plan);
    merge_all(job, proposer, WIRE__STANDING__STANDING_ESTABLISHED);
    merge_all(job, proposer, WIRE__STANDING__STANDING_REJOINED);
    merge_all(job, proposer, WIRE__STANDING__STANDING_NEWCOMER);
    if (job->needs_new_attempt)
        return;
    /* The members that wait through a norm have pushed their gradients too. */
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        const struct member *member = job->members[rank];
        if (!member || member->sitting_out)
            continue;
        bits_add_all(plan->present.data, member_request(member)->present.data, job->model.count);
        if (member_request(member)->nonfinite)
            bits_add(job->tally.nonfinite, rank);
    }
    job->tally.overflow = plan->overflow;
    vote_tally_set_plan(&job->tally, proposer->request, job->model.count);
    proposer->request = NULL;
}
