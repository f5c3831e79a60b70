#include "server/lead/job/agreement.h"

#include "common/base/bits.h"
#include "server/lead/job/answers.h"

/* ---- Members that have just joined */

static bool is_newcomer(const struct member *member)
{
    return member->standing == WIRE__STANDING__STANDING_NEWCOMER;
}

/* Returns whether the member has certainly been in every round since the last outcome. A restarted
 * lead cannot know that of any member. */
static bool has_kept_up(const struct member *member)
{
    return member->standing == WIRE__STANDING__STANDING_ESTABLISHED && !member->returned;
}

/* Returns the member whose request decides whether a newcomer may replace the job's state. That is
 * the most senior member that is no newcomer. If none is left, it is a newcomer that was declined
 * earlier and now asks for an ordinary step. Returns NULL if there is none of those either. */
static const struct member *find_incumbent(const struct job *job)
{
    const struct member *senior = members_most_senior(job);
    if (!is_newcomer(senior))
        return senior;
    /* Any member that is no newcomer is sitting out, or it would have been the most senior. */
    FOR_EACH_MEMBER (member, job)
        if (!is_newcomer(member))
            return member;
    FOR_EACH_MEMBER (member, job)
        if (member->was_declined && !plan_replaces(member_request(member)))
            return member;
    return NULL;
}

static bool is_same_call(const struct job *job, const Wire__Ready *a, const Wire__Ready *b)
{
    struct status ignored;
    return plan_compare(a, 0, b, 0, &job->model, &ignored);
}

/* Returns whether a newcomer's request must give way because one of the two members would replace
 * the job's state. A restarted trainer runs its set-up again, which must not reset a job that has
 * gone on. And if the incumbent is replacing the weights, the newcomer's gradients are stale. */
static bool conflicts_over_state(const struct job *job, const struct member *newcomer,
                                 const struct member *incumbent)
{
    const Wire__Ready *newcomers = member_request(newcomer);
    const Wire__Ready *incumbents = member_request(incumbent);
    if (!plan_replaces(newcomers))
        return plan_replaces(incumbents);
    /* The newcomer may take part in the incumbent's call, unless it is the lowest rank, whose state
     * would be the one that is taken. */
    return !is_same_call(job, newcomers, incumbents) ||
           (job->residency.persistent && newcomer == members_lowest(job));
}

/* Returns whether a more senior member reduces other tensors. Only pushed tensors show that, and
 * the most senior member may push none. */
static bool reduces_unlike_seniors(const struct job *job, const struct member *junior)
{
    FOR_EACH_MEMBER (senior, job)
        if (member_request(senior)->goal == WIRE__GOAL__GOAL_REDUCE &&
            member_is_senior(senior, junior) &&
            !is_same_call(job, member_request(junior), member_request(senior)))
            return true;
    return false;
}

/* Returns whether the member is at another point of the step than the most senior one. A reduce and
 * an assignment of edits come in the middle of a step, so a member that has just joined may have
 * missed one, or may not have reached it yet. The same goes for a clip of the plain mean, in a
 * script that gives its weight only to the step. */
static bool is_out_of_step(const struct job *job, const struct member *member,
                           const struct member *senior)
{
    const Wire__Ready *own = member_request(member);
    const Wire__Ready *seniors = member_request(senior);
    if (has_kept_up(member))
        return false;
    if (own->goal == WIRE__GOAL__GOAL_MEASURE && plan_is_clipped(seniors)) {
        const struct member *other = gradient_weights_find_senior(job);
        struct status ignored;
        return other && !gradient_weights_compare(&job->model, member, other, &ignored);
    }
    if (own->goal == WIRE__GOAL__GOAL_REDUCE && reduces_unlike_seniors(job, member))
        return true;
    bool is_mid_step = own->goal == WIRE__GOAL__GOAL_REDUCE || plan_edits(own) ||
                       seniors->goal == WIRE__GOAL__GOAL_REDUCE || plan_edits(seniors);
    return is_mid_step && !is_same_call(job, own, seniors);
}

static void decline_late_joiners(struct job *job)
{
    const struct member *incumbent = find_incumbent(job);
    const struct member *senior = members_most_senior(job);
    FOR_EACH_MEMBER (member, job) {
        if (member->sitting_out)
            continue;
        if (incumbent && is_newcomer(member) && conflicts_over_state(job, member, incumbent)) {
            if (plan_replaces(member_request(member)))
                log_line(&job->cluster->setup.log, LOG_WARNING,
                         "job '%s': rank %u has just joined, so it may not replace what the others "
                         "are training",
                         job->name, member->rank);
            answers_decline(job, member, member_request(incumbent)->goal, NULL);
            member_note_declined(member);
        } else if (is_out_of_step(job, member, senior)) {
            answers_decline(job, member, member_request(senior)->goal, NULL);
        }
    }
}

/* ---- The plan */

/* Returns whether the norm that `a` asks for is measured before that of `b`. The earliest clip goes
 * first, so that the members reach each clip that they all make at the same time. */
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

/* Returns the member whose request becomes the plan. That is the most senior one, unless it would
 * step or clip while another asks for an earlier norm. A load takes the lowest rank's state, so it
 * is planned from that member's request. */
static struct member *find_proposer(const struct job *job)
{
    struct member *senior = members_most_senior(job);
    struct member *lowest = members_lowest(job);
    Wire__Goal goal = member_request(senior)->goal;
    if (goal == WIRE__GOAL__GOAL_LOAD && member_request(lowest)->goal == goal)
        return lowest;
    if (!plan_is_clipped(member_request(senior)))
        return senior;
    struct member *first = NULL;
    FOR_EACH_MEMBER (member, job)
        if (member_request(member)->goal == WIRE__GOAL__GOAL_MEASURE &&
            (!first || measures_first(member, first)))
            first = member;
    return first ? first : senior;
}

/* Returns whether two requests ask for the same norm. A script may leave out of its list the
 * parameters that have no gradient on its rank, so only a pushed tensor that is left out shows a
 * difference.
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

/* Returns whether a member with this request goes on waiting while the plan is carried out. */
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

/* Gives the plan the request's scales for the tensors that no member merged so far pushes, since
 * those members may have left such tensors out of their clips. With `keeps_plan_scales`, the plan
 * keeps any such scale that it has. Returns false if out of memory. */
static bool merge_scales(const struct job *job, struct message *proposal,
                         const Wire__Ready *request, bool keeps_plan_scales)
{
    Wire__Ready *plan = message_frame(proposal)->ready;
    if (plan->n_scales == 0 && request->n_scales == 0)
        return true;
    for (size_t i = 0; i < job->model.count; i++) {
        if (!bits_has(request->present.data, i) || bits_has(plan->present.data, i))
            continue;
        if (plan_scale(plan, i) == plan_scale(request, i) ||
            (keeps_plan_scales && plan_scale(plan, i) != 1))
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
    /* A member that has not kept up may have scales from a norm that was measured without the other
     * members, so it defers to theirs. */
    bool keeps_plan_scales = !has_kept_up(member);
    Wire__Ready compared = *request;
    if (keeps_plan_scales) {
        compared.scales = plan->scales;
        compared.n_scales = plan->n_scales;
    }
    if (!plan_compare(&compared, member->rank, plan, proposer->rank, &job->model, status))
        return false;
    if (!merge_scales(job, proposer->request, request, keeps_plan_scales))
        return fail_memory(status);
    if (plan->goal == WIRE__GOAL__GOAL_MEASURE)
        bits_add_all(plan->selected.data, request->selected.data, job->model.count);
    bits_add_all(plan->present.data, request->present.data, job->model.count);
    plan->overflow |= request->overflow && has_kept_up(member);
    return true;
}

/* Merges the planned requests of the members of one standing, and removes any that disagrees. */
static void merge_standing(struct job *job, const struct member *proposer, Wire__Standing standing)
{
    FOR_EACH_MEMBER (member, job) {
        if (member == proposer || member->standing != standing || member->state != MEMBER_PLANNED ||
            member->sitting_out)
            continue;
        struct status status;
        if (!merge(job, proposer, member, &status))
            members_remove(job, member, &status);
    }
}

bool agreement_make_plan(struct job *job)
{
    decline_late_joiners(job);
    if (job->round.attempt_reasons)
        return false;

    struct member *proposer = find_proposer(job);
    Wire__Ready *plan = message_frame(proposer->request)->ready;
    FOR_EACH_MEMBER (member, job)
        if (!waits_through(member_request(member), plan))
            member_plan_request(job, member);
    merge_standing(job, proposer, WIRE__STANDING__STANDING_ESTABLISHED);
    merge_standing(job, proposer, WIRE__STANDING__STANDING_REJOINED);
    merge_standing(job, proposer, WIRE__STANDING__STANDING_NEWCOMER);
    if (!job->round.attempt_reasons)
        gradient_weights_remove_misfits(job);
    if (job->round.attempt_reasons || !sampling_plan(job, plan->goal))
        return false;
    gradient_weights_collect(job, &job->round.tally.weights);

    /* The members that wait through a norm have pushed their gradients too. */
    FOR_EACH_MEMBER (member, job) {
        if (member->sitting_out)
            continue;
        bits_add_all(plan->present.data, member_request(member)->present.data, job->model.count);
        if (member_request(member)->nonfinite)
            vote_tally_add_nonfinite(&job->round.tally, member->rank);
    }
    if (plan->overflow)
        vote_tally_add_overflow(&job->round.tally);
    /* The lowest member need not be the proposer, so its description is copied into the plan. */
    const Wire__OptimizerState *state = member_request(members_lowest(job))->optimizer_state;
    vote_tally_set_plan(&job->round.tally, member_take_request(proposer), job->model.count);
    if (goal_pushes_optimizer_state(plan->goal) &&
        !vote_tally_set_optimizer_state(&job->round.tally, state)) {
        job_round_request_attempt(job, ATTEMPT_PLAN_FAILED);
        return false;
    }
    return true;
}
