#include "server/lead/job/vote_tally.h"

#include <math.h>
#include <string.h>

#include "common/base/bits.h"
#include "common/model/optimizer_state.h"
#include "server/shared/plan.h"

void vote_tally_clear(struct vote_tally *tally)
{
    message_free(tally->request);
    message_free(tally->optimizer_state);
    memset(tally, 0, sizeof *tally);
}

/* Returns the least scale above `floor` of any tensor that the plan measures, or infinity. */
static double next_scale(const Wire__Ready *plan, size_t tensor_count, double floor)
{
    double least = INFINITY;
    for (size_t i = 0; i < tensor_count; i++)
        if (bits_has(plan->selected.data, i) && bits_has(plan->present.data, i) &&
            plan_scale(plan, i) > floor)
            least = fmin(least, plan_scale(plan, i));
    return least;
}

void vote_tally_set_plan(struct vote_tally *tally, struct message *request, size_t tensor_count)
{
    tally->request = request;
    /* A norm of no tensors has a vote too, so that the pushes are in when the clip returns. */
    if (vote_tally_plan(tally)->goal == WIRE__GOAL__GOAL_MEASURE)
        tally->scale = fmin(1, next_scale(vote_tally_plan(tally), tensor_count, -1));
}

bool vote_tally_set_optimizer_state(struct vote_tally *tally, const Wire__OptimizerState *state)
{
    tally->optimizer_state = state ? message_clone(&state->base) : NULL;
    message_frame(tally->request)->ready->optimizer_state =
        message_optimizer_state(tally->optimizer_state);
    return !state || tally->optimizer_state;
}

struct message *vote_tally_take_optimizer_state(struct vote_tally *tally)
{
    struct message *state = tally->optimizer_state;
    tally->optimizer_state = NULL;
    return state;
}

void vote_tally_add_nonfinite(struct vote_tally *tally, uint32_t rank)
{
    bits_add(tally->nonfinite, rank);
}

void vote_tally_add_overflow(struct vote_tally *tally)
{
    tally->overflow = true;
}

Wire__Ready vote_tally_question(const struct vote_tally *tally, size_t tensor_count,
                                uint8_t *selected)
{
    const Wire__Ready *plan = vote_tally_plan(tally);
    Wire__Ready question = *plan;
    /* These are only one member's. */
    question.last_answer = NULL;
    question.weight = NULL;
    question.batches = NULL;
    if (plan->goal != WIRE__GOAL__GOAL_MEASURE)
        return question;
    memset(selected, 0, plan->selected.len);
    for (size_t i = 0; i < tensor_count; i++)
        if (bits_has(plan->selected.data, i) && plan_scale(plan, i) == tally->scale)
            bits_add(selected, i);
    question.selected.data = selected;
    question.n_scales = 0;
    return question;
}

static bool is_well_formed(const Wire__Vote *vote, const Wire__Ready *plan)
{
    if (vote->error)
        return true;
    for (size_t i = 0; i < vote->n_nonfinite_ranks; i++)
        if (vote->nonfinite_ranks[i] >= MAX_TRAINERS)
            return false;
    if (plan->goal != WIRE__GOAL__GOAL_MEASURE)
        return !vote->norm;
    return vote->norm && vote->norm->n_words == NORM_WORDS;
}

bool vote_tally_add_vote(struct vote_tally *tally, uint32_t shard, const Wire__Vote *vote,
                         struct status *status)
{
    const Wire__Ready *plan = vote_tally_plan(tally);
    bool is_asked_for = plan && plan->goal != WIRE__GOAL__GOAL_LOAD;
    if (!is_asked_for || !is_well_formed(vote, plan) || shard_set_has(&tally->votes, shard))
        return fail(status, CODE_INVALID, "its vote was malformed, repeated or not asked for");
    shard_set_add(&tally->votes, shard);
    if (vote->error) {
        if (tally->refusal.code == CODE_OK)
            status_from_shard(&tally->refusal, shard, vote->error);
        return true;
    }
    for (size_t i = 0; i < vote->n_nonfinite_ranks; i++)
        bits_add(tally->nonfinite, vote->nonfinite_ranks[i]);
    tally->overflow |= vote->overflow;
    if (vote->norm) {
        struct norm part;
        memcpy(part.words, vote->norm->words, sizeof part.words);
        norm_merge(&tally->part, &part, plan_norm_kind(plan));
    }
    return true;
}

/* Returns the norm of two disjoint parts together. */
static double join_norms(double a, double b, enum norm_kind kind)
{
    if (isnan(a) || isnan(b))
        return NAN;
    if (kind == NORM_1)
        return a + b;
    return kind == NORM_2 ? hypot(a, b) : fmax(a, b);
}

bool vote_tally_finish_part(struct vote_tally *tally, size_t tensor_count)
{
    const Wire__Ready *plan = vote_tally_plan(tally);
    enum norm_kind kind = plan_norm_kind(plan);
    double mean = 1.0 / tally->weights.divisor * norm_value(&tally->part, kind);
    tally->norm = join_norms(tally->norm, tally->scale * mean, kind);
    tally->scale = next_scale(plan, tensor_count, tally->scale);
    tally->part = (struct norm){0};
    tally->votes = (struct shard_set){0};
    return isinf(tally->scale);
}

Wire__Decision vote_tally_decide(const struct vote_tally *tally,
                                 uint32_t ranks[static MAX_TRAINERS])
{
    const Wire__Ready *plan = vote_tally_plan(tally);
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.goal = plan->goal;
    decision.present = plan->present;
    decision.nonfinite_ranks = ranks;
    for (uint32_t rank = 0; rank < MAX_TRAINERS; rank++)
        if (bits_has(tally->nonfinite, rank))
            ranks[decision.n_nonfinite_ranks++] = rank;

    bool finite = !tally->overflow && decision.n_nonfinite_ranks == 0;
    bool skips = plan->goal == WIRE__GOAL__GOAL_STEP && !finite;
    decision.verdict =
        skips ? WIRE__DECISION__VERDICT__VERDICT_SKIP : WIRE__DECISION__VERDICT__VERDICT_APPLY;
    return decision;
}
