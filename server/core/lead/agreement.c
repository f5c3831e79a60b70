/* Turns the members' requests into the plan of a round.
 *
 * The oldest member's request is the plan, and any member that disagrees with it is put out. There
 * are two exceptions. A norm is measured for whoever asks, while those that would step wait, since
 * a script may log it on one rank and a newcomer may have a clip to catch up on. And a newcomer
 * that is out of step with the others is declined, not put out. */
#include "server/core/lead/job.h"

#include "common/bits.h"

/* Returns the member whose request decides whether a newcomer may replace the job's state. That is
 * the oldest member that has worked in a round. If none is left, it is a newcomer that was declined
 * earlier and now asks for an ordinary step. NULL if there is none. */
static const struct member *find_veteran(const struct job *job)
{
    if (roster_oldest(job)->veteran)
        return roster_oldest(job);
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->veteran)
            return job->members[rank];
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->overruled &&
            !plan_replaces(member_request(job->members[rank])))
            return job->members[rank];
    return NULL;
}

/* A trainer that is restarted runs its set-up again, which must not reset a job that has gone on.
 * Nor can it know that the others are about to replace the weights that its gradients are of, or
 * that they have reduced theirs already. */
static void decline_newcomers(struct job *job)
{
    const struct member *veteran = find_veteran(job);
    for (uint32_t rank = 0; veteran && rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (!member || member->veteran || member->sitting_out)
            continue;
        const Wire__Ready *its = member_request(member);
        const Wire__Ready *theirs = member_request(veteran);
        /* It may join in a call that replaces the state, unless its own would be the one taken. */
        bool prevails = job->lasting && member == roster_lowest(job) && plan_replaces(its);
        if (its->goal == theirs->goal && !prevails)
            continue;
        bool one_reduces =
            its->goal == WIRE__GOAL__GOAL_REDUCE || theirs->goal == WIRE__GOAL__GOAL_REDUCE;
        if (plan_replaces(its))
            log_line(&job->cluster->setup.log, LOG_WARNING,
                     "job '%s': rank %u has just joined, so it may not replace what the others are "
                     "training",
                     job->name, rank);
        else if (!plan_replaces(theirs) && !(one_reduces && !veteran->sitting_out))
            continue;
        job_decline(job, member, theirs->goal, NULL);
        member->overruled = job->unsettled = true;
    }
}

/* The oldest member, unless it would step while another asks for a norm. A load is the lowest
 * rank's. */
static struct member *find_proposer(const struct job *job)
{
    struct member *oldest = roster_oldest(job);
    Wire__Goal goal = member_request(oldest)->goal;
    if (goal == WIRE__GOAL__GOAL_LOAD && member_request(roster_lowest(job))->goal == goal)
        return roster_lowest(job);
    for (uint32_t rank = 0; goal == WIRE__GOAL__GOAL_STEP && rank < job->world_size; rank++)
        if (job->members[rank] &&
            member_request(job->members[rank])->goal == WIRE__GOAL__GOAL_MEASURE)
            return job->members[rank];
    return oldest;
}

/* Whether two requests ask for the same norm. A script may leave out of its list the parameters
 * that have no gradient on its rank, so only a pushed tensor that is left out shows a difference.
 */
static bool is_same_norm(const Wire__Ready *a, const Wire__Ready *b)
{
    if (a->goal != b->goal || a->norm_type != b->norm_type)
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

/* Gives the plan the member's scales for the tensors that no earlier member pushes. */
static bool merge_scales(const struct job *job, struct message *proposal,
                         const Wire__Ready *request)
{
    Wire__Ready *plan = message_frame(proposal)->ready;
    if (plan->n_scales == 0 && request->n_scales > 0) {
        plan->scales = message_allocate(proposal, job->model.count * sizeof *plan->scales);
        if (!plan->scales)
            return false;
        while (plan->n_scales < job->model.count)
            plan->scales[plan->n_scales++] = 1;
    }
    for (size_t i = 0; i < plan->n_scales; i++)
        if (bits_has(request->present.data, i) && !bits_has(plan->present.data, i))
            plan->scales[i] = plan_scale(request, i);
    return true;
}

/* Adds a working member's request to the proposer's, or says why the two cannot both be met. */
static bool merge(struct job *job, const struct member *proposer, const struct member *member,
                  struct status *status)
{
    Wire__Ready *plan = message_frame(proposer->request)->ready;
    Wire__Ready request = *member_request(member);
    /* A newcomer's factor may be of a norm that was measured before it joined. */
    if (proposer->veteran && !member->veteran) {
        request.scales = plan->scales;
        request.n_scales = plan->n_scales;
    }
    if (member->planned) {
        if (!plan_compare(&request, member->rank, plan, proposer->rank, &job->model, job->rule,
                          status))
            return false;
        if (plan->goal == WIRE__GOAL__GOAL_MEASURE)
            bits_add_all(plan->selected.data, request.selected.data, job->model.count);
        if (!merge_scales(job, proposer->request, &request))
            return fail_memory(status);
    }
    bits_add_all(plan->present.data, request.present.data, job->model.count);
    return true;
}

void agreement_make_plan(struct job *job)
{
    decline_newcomers(job);
    if (job->unsettled)
        return;
    struct member *proposer = find_proposer(job);
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (member)
            member->planned = !waits_through(member_request(member), member_request(proposer));
    }
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (!member || member->sitting_out)
            continue;
        if (member_request(member)->nonfinite)
            bits_add(job->ballot.nonfinite, rank);
        job->ballot.overflow |= member_request(member)->overflow;
        struct status status;
        if (member != proposer && !merge(job, proposer, member, &status))
            roster_remove(job, member, &status);
    }
    if (job->unsettled)
        return;
    job->ballot.request = proposer->request;
    proposer->request = NULL;
}
