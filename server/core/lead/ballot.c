#include "server/core/lead/ballot.h"

#include <math.h>
#include <string.h>

#include "common/bits.h"
#include "server/core/plan.h"

void ballot_clear(struct ballot *ballot)
{
    message_free(ballot->request);
    memset(ballot, 0, sizeof *ballot);
}

/* The least scale above `floor` of any tensor that the plan measures; infinity if there is none. */
static double next_scale(const Wire__Ready *plan, size_t tensor_count, double floor)
{
    double least = INFINITY;
    for (size_t i = 0; i < tensor_count; i++)
        if (bits_has(plan->selected.data, i) && bits_has(plan->present.data, i) &&
            plan_scale(plan, i) > floor)
            least = fmin(least, plan_scale(plan, i));
    return least;
}

void ballot_set_plan(struct ballot *ballot, struct message *request, size_t tensor_count)
{
    ballot->request = request;
    /* A norm of no tensors has a vote too, so that the pushes are in when the clip returns. */
    if (ballot_plan(ballot)->goal == WIRE__GOAL__GOAL_MEASURE)
        ballot->scale = fmin(1, next_scale(ballot_plan(ballot), tensor_count, -1));
}

Wire__Ready ballot_question(const struct ballot *ballot, size_t tensor_count, uint8_t *selected)
{
    const Wire__Ready *plan = ballot_plan(ballot);
    Wire__Ready question = *plan;
    question.last_answer = NULL;
    if (plan->goal != WIRE__GOAL__GOAL_MEASURE)
        return question;
    memset(selected, 0, plan->selected.len);
    for (size_t i = 0; i < tensor_count; i++)
        if (bits_has(plan->selected.data, i) && plan_scale(plan, i) == ballot->scale)
            bits_add(selected, i);
    question.selected.data = selected;
    question.n_scales = 0;
    return question;
}

static bool is_well_formed(const Wire__Vote *vote, const Wire__Ready *plan)
{
    bool ok = plan->goal == WIRE__GOAL__GOAL_MEASURE
                  ? vote->norm && vote->norm->n_words == NORM_WORDS
                  : !vote->norm;
    for (size_t i = 0; i < vote->n_nonfinite_ranks; i++)
        ok &= vote->nonfinite_ranks[i] < MAX_TRAINERS;
    return ok;
}

bool ballot_add_vote(struct ballot *ballot, uint32_t shard, const Wire__Vote *vote,
                     struct status *status)
{
    const Wire__Ready *plan = ballot_plan(ballot);
    if (!plan || !(vote->error || is_well_formed(vote, plan)) || !roll_add(&ballot->votes, shard))
        return fail(status, CODE_INVALID, "its vote was malformed, repeated or not asked for");
    if (vote->error) {
        if (ballot->refusal.code == CODE_OK)
            status_from_shard(&ballot->refusal, shard, vote->error);
        return true;
    }
    for (size_t i = 0; i < vote->n_nonfinite_ranks; i++)
        bits_add(ballot->nonfinite, vote->nonfinite_ranks[i]);
    ballot->overflow |= vote->overflow;
    if (vote->norm) {
        struct norm part;
        memcpy(part.words, vote->norm->words, sizeof part.words);
        norm_merge(&ballot->part, &part, plan_norm_kind(plan));
    }
    return true;
}

/* The norm of two disjoint parts together. */
static double join_norms(double a, double b, enum norm_kind kind)
{
    if (isnan(a) || isnan(b))
        return NAN;
    if (kind == NORM_1)
        return a + b;
    return kind == NORM_2 ? hypot(a, b) : fmax(a, b);
}

bool ballot_add_part(struct ballot *ballot, size_t tensor_count, uint32_t members)
{
    const Wire__Ready *plan = ballot_plan(ballot);
    enum norm_kind kind = plan_norm_kind(plan);
    double mean = 1.0 / members * norm_value(&ballot->part, kind);
    ballot->norm = join_norms(ballot->norm, ballot->scale * mean, kind);
    ballot->scale = next_scale(plan, tensor_count, ballot->scale);
    ballot->part = (struct norm){0};
    ballot->votes = (struct roll){0};
    return isinf(ballot->scale);
}

Wire__Decision ballot_decide(const struct ballot *ballot, uint32_t ranks[static MAX_TRAINERS])
{
    const Wire__Ready *plan = ballot_plan(ballot);
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.goal = plan->goal;
    decision.present = plan->present;
    decision.nonfinite_ranks = ranks;
    for (uint32_t rank = 0; rank < MAX_TRAINERS; rank++)
        if (bits_has(ballot->nonfinite, rank))
            ranks[decision.n_nonfinite_ranks++] = rank;

    bool finite = !ballot->overflow && decision.n_nonfinite_ranks == 0;
    bool skips = plan->goal == WIRE__GOAL__GOAL_STEP && !finite;
    decision.verdict =
        skips ? WIRE__DECISION__VERDICT__VERDICT_SKIP : WIRE__DECISION__VERDICT__VERDICT_APPLY;
    return decision;
}
