/* Checks what a script's call has returned against the reference. */
#include <inttypes.h>
#include <string.h>

#include "tests/simulator/answers.h"
#include "tests/simulator/gradients.h"
#include "tests/simulator/script.h"

static bool gave_way(const struct script *script)
{
    return script->pledge.goal != script->goal;
}

/* The state that the call's round made, or NO_STATE if it worked in none. */
static size_t find_own_round(const struct script *script)
{
    for (size_t i = reference_now(); i > script->since; i--)
        if (reference_passage(i)->calls[script->rank] == script->pledge.call)
            return i;
    return NO_STATE;
}

/* ---- Weights */

static bool must_have_pulled(const struct script *script, const struct outcome *outcome)
{
    if (outcome->refusal.code != CODE_OK)
        return outcome->refusal.code == CODE_REJOINED && !gave_way(script);
    return script->goal == WIRE__GOAL__GOAL_LOAD ||
           (script->goal == WIRE__GOAL__GOAL_ASSIGN && outcome->declined);
}

/* A member may get another's stored values only if it joins, or if the store gave up on it. An
 * earlier pull of the same call may have written a tensor that the job has lost since. */
static bool has_pulled(const struct script *script, size_t index)
{
    const struct state *state = reference_state(index);
    unsigned assigned = state_assigned(state);
    bool joins = script->pledge.base == NO_STATE;
    if (reference_passage(index)->stored && !joins && !world.rough)
        return false;
    return state_same_values(&script->memory, state, assigned) &&
           (world.rough || state_same_values(&script->memory, &script->before, ~assigned));
}

/* Whether the call has written just what one round sent it, or has written nothing while the job
 * has had no outcome. */
static bool has_followed(const struct script *script, size_t index)
{
    size_t base = script->pledge.base;
    size_t last = reference_passage(index)->outcome;
    const struct passage *passage = reference_passage(last);
    /* A call that failed may have been in a round that the job has since gone back on. */
    bool has_outcome = trainer_outcome(script->trainer)->refusal.code == CODE_OK &&
                       find_own_round(script) != NO_STATE;
    if (base != NO_STATE && !has_outcome && reference_same_outcome(base, index) &&
        state_same_values(&script->memory, &script->before, ALL_TENSORS))
        return true;
    bool is_next = passage->calls[script->rank] == script->pledge.call;
    if (base != NO_STATE)
        is_next = passage->parent != NO_STATE && reference_same_outcome(base, passage->parent);
    return is_next && last > script->since &&
           state_same_values(&script->memory, reference_state(last), passage->written) &&
           state_same_values(&script->memory, &script->before, ~passage->written);
}

static size_t find_held(const struct script *script, const struct outcome *outcome)
{
    bool must_pull = must_have_pulled(script, outcome);
    for (size_t i = reference_now(); i >= script->since && i > 0; i--) {
        if (reference_state(i)->step != outcome->step_count)
            continue;
        if ((must_pull || script->attached) && has_pulled(script, i))
            return i;
        if (!must_pull && has_followed(script, i))
            return i;
    }
    return NO_STATE;
}

/* ---- Each kind of call */

static void check_step(const struct script *script, const struct outcome *outcome)
{
    const char *name = script->process->name;
    size_t index = find_own_round(script);
    if (index == NO_STATE || !reference_same_outcome(index, script->held)) {
        violate("%s's step returned weights that its gradient did not lead to", name);
        return;
    }
    const struct passage *passage = reference_passage(index);
    for (size_t i = 0; i < script->used; i++)
        require(i == BUFFER || state_same_values(&script->seen, reference_state(index),
                                                 passage->written & 1U << i),
                "%s's forward read '%s' before it had come", name, TENSOR_NAMES[i]);
    uint32_t count = 0;
    bool same = outcome->applied != passage->skipped;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (passage->calls[rank])
            same &= count < outcome->rank_count && outcome->ranks[count++] == rank;
    require(same && count == outcome->rank_count, "%s's report of step %" PRIu64 " is wrong", name,
            outcome->step_count);
}

static bool has_mean(const struct script *script, const struct outcome *outcome,
                     const struct reduction *reduction)
{
    unsigned received = 0;
    for (size_t i = 0; i < TENSORS; i++)
        received |= script->means[i] ? 1U << i : 0;
    return reduction->calls[script->rank] == script->pledge.call &&
           reduction->finite == outcome->finite && received == state_assigned(&reduction->mean) &&
           state_same_values(&script->offer, &reduction->mean, received);
}

/* Returns the reduction, or 0. */
static size_t check_reduce(const struct script *script, const struct outcome *outcome)
{
    size_t index = gradients_latest_reduction();
    while (index > 0 && !has_mean(script, outcome, gradients_reduction(index)))
        index--;
    require(index > 0, "%s's reduce returned what is not the mean of one set of members",
            script->process->name);
    return index;
}

static void check_store(const struct script *script, const struct outcome *outcome)
{
    const struct pledge *pledge = &script->pledge;
    const char *name = script->process->name;
    if (outcome->declined) {
        require(pledge->unanimous || (world.setting.world_size > 1 &&
                                      pledge->standing != WIRE__STANDING__STANDING_ESTABLISHED),
                "%s's store was declined for no reason", name);
        return;
    }
    bool made = false;
    for (size_t i = script->since; i <= reference_now(); i++) {
        unsigned assigned = state_assigned(reference_state(i));
        made |= !(pledge->selected & ~assigned) && !(pledge->dropped & assigned) &&
                state_same_values(reference_state(i), &script->before, pledge->selected);
    }
    require(made, "%s's store succeeded, and the job never had its values", name);
}

static void check_assignment(const struct script *script, const struct outcome *outcome)
{
    if (outcome->declined) {
        note(script->pledge.edits ? SEEN_EDIT_DECLINED : SEEN_DECLINED);
        require(world.rough, "%s's call was declined for no reason", script->process->name);
    } else if (script->pledge.base != NO_STATE) {
        size_t index = find_own_round(script);
        require(index != NO_STATE && reference_same_outcome(index, script->held),
                "%s's call succeeded, and replaced nothing", script->process->name);
    }
}

static void check_rejoined(const struct script *script, const struct status *refusal)
{
    note(SEEN_REJOINED);
    if (script->goal == WIRE__GOAL__GOAL_REDUCE && gave_way(script))
        note(SEEN_REDUCE_DECLINED);
    bool upheaved =
        script->pledge.base == NO_STATE || reference_passage(script->prior)->round_id.epoch !=
                                               reference_passage(reference_now())->round_id.epoch;
    require(world.rough && (script->put_out || gave_way(script) || upheaved ||
                            script->leads != servers_leads()),
            "%s was not put out, yet got: %s", script->process->name, refusal->message);
}

/* Returns the fingerprint of the answer that the call got, or 0 if it is of a kind that gets none.
 */
static uint64_t check_result(const struct script *script, const struct outcome *outcome)
{
    const struct status *refusal = &outcome->refusal;
    if (refusal->code == CODE_INVALID && strstr(refusal->message, OBJECTION))
        return fingerprint_error(refusal->message);
    if (refusal->code == CODE_REJOINED) {
        check_rejoined(script, refusal);
        return 0;
    }
    if (refusal->code != CODE_OK) {
        check_error(script->process, refusal);
        return 0;
    }
    switch (script->goal) {
    case WIRE__GOAL__GOAL_MEASURE:
        return fingerprint_norm(outcome->norm);
    case WIRE__GOAL__GOAL_COMPARE:
        return fingerprint_comparison(trainer_comparison(script->trainer));
    case WIRE__GOAL__GOAL_REDUCE:
        return check_reduce(script, outcome);
    case WIRE__GOAL__GOAL_STEP:
        check_step(script, outcome);
        return 0;
    case WIRE__GOAL__GOAL_STORE:
        check_store(script, outcome);
        return 0;
    case WIRE__GOAL__GOAL_SIT_OUT:
        note(outcome->all_out ? SEEN_ALL_OUT : SEEN_SAT_OUT);
        return 0;
    default:
        check_assignment(script, outcome);
        return 0;
    }
}

/* ---- Standing */

static void note_standing(struct script *script, const struct outcome *outcome)
{
    size_t index = script->pledge.edits ? NO_STATE : find_own_round(script);
    script->may_have_worked |= index != NO_STATE;
    /* A join succeeds whatever has become of its round. */
    bool is_sure = script->pledge.base != NO_STATE || !world.rough;
    if (index != NO_STATE && outcome->refusal.code == CODE_OK) {
        script->has_worked |= is_sure;
        script->fell_behind = false;
    }
    script->fell_behind |= outcome->refusal.code == CODE_REJOINED && !gave_way(script);
}

void returns_check_standing(const struct script *script)
{
    Wire__Standing standing = script->pledge.standing;
    bool right;
    if (standing == WIRE__STANDING__STANDING_NEWCOMER)
        right = !script->has_worked || world.setting.world_size == 1;
    else if (standing == WIRE__STANDING__STANDING_REJOINED)
        right = script->may_have_worked && world.rough;
    else
        right = script->may_have_worked && !script->fell_behind;
    /* A join may have to assign the weights again, if the job was lost in its first round. */
    require(right || script->held == NO_STATE, "%s claims the wrong standing, %d",
            script->process->name, standing);
}

size_t returns_check(struct script *script)
{
    const struct outcome *outcome = trainer_outcome(script->trainer);
    const char *name = script->process->name;
    script->held = find_held(script, outcome);
    trace(name, "returns %d at step %" PRIu64 ", with state %zd", outcome->refusal.code,
          outcome->step_count, script->held);
    if (script->held == NO_STATE) {
        violate("%s holds weights that are not the job's at step %" PRIu64, name,
                outcome->step_count);
        return 0;
    }
    uint64_t fingerprint = check_result(script, outcome);
    answers_check_return(name, script->rank, script->pledge.call, fingerprint);
    note_standing(script, outcome);
    bool has_reduced = script->goal == WIRE__GOAL__GOAL_REDUCE && outcome->refusal.code == CODE_OK;
    return has_reduced ? (size_t)fingerprint : 0;
}
