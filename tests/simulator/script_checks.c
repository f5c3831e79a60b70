/* Checks what a script's call has returned against the reference. script.h declares these checks.
 */
#include <inttypes.h>
#include <string.h>

#include "tests/simulator/answers.h"
#include "tests/simulator/call_checks.h"
#include "tests/simulator/gradients.h"
#include "tests/simulator/script.h"
#include "tests/simulator/servers.h"

/* Returns whether the call gave way to a different call of the other members. */
static bool sat_out_instead(const struct script *script)
{
    return script->intent.goal != script->goal;
}

/* Returns the state that the call's round made, or NO_STATE if the call worked in no round. */
static size_t find_own_round(const struct script *script)
{
    for (size_t i = reference_now(); i > script->start_state; i--)
        if (reference_transition(i)->calls[script->rank] == script->intent.call)
            return i;
    return NO_STATE;
}

/* ---- Weights */

static bool must_have_pulled(const struct script *script, const struct call_result *result)
{
    if (result->refusal.code != CODE_OK)
        return result->refusal.code == CODE_REJOINED &&
               (!sat_out_instead(script) || result->declined || world.scenario.trainer_tensors);
    return script->goal == WIRE__GOAL__GOAL_LOAD ||
           (script->goal == WIRE__GOAL__GOAL_ASSIGN && result->declined);
}

/* Returns whether the trainer has pulled the weights of state `index`. A member may get another's
 * stored values only if it joins, or if the store gave up on it. An earlier pull of the same call
 * may have written a tensor that the job has lost since. */
static bool has_pulled(const struct script *script, size_t index)
{
    const struct model_state *state = reference_state(index);
    unsigned assigned = state_assigned(state);
    bool joins = script->intent.base_state == NO_STATE;
    if (reference_transition(index)->stored && !joins && !world.disrupted)
        return false;
    return state_same_values(&script->memory, state, assigned) &&
           (world.disrupted || state_same_values(&script->memory, &script->before, ~assigned));
}

/* Returns whether the call has written nothing, and the job has had no outcome since it began. */
static bool wrote_nothing(const struct script *script, size_t index)
{
    size_t base = script->intent.base_state;
    /* A call that failed may have been in a round that the job has since gone back on. */
    bool has_outcome =
        trainer_result(script->core)->refusal.code == CODE_OK && find_own_round(script) != NO_STATE;
    return base != NO_STATE && !has_outcome && reference_same_outcome(base, index) &&
           state_same_values(&script->memory, &script->before, ALL_TENSORS);
}

/* Returns whether the call has written just what the job's next outcome sent it. */
static bool wrote_next_outcome(const struct script *script, size_t index)
{
    size_t base = script->intent.base_state;
    size_t last = reference_transition(index)->outcome;
    const struct transition *transition = reference_transition(last);
    bool is_next = transition->calls[script->rank] == script->intent.call;
    if (base != NO_STATE)
        is_next =
            transition->parent != NO_STATE && reference_same_outcome(base, transition->parent);
    return is_next && last > script->start_state &&
           state_same_values(&script->memory, reference_state(last), transition->written) &&
           state_same_values(&script->memory, &script->before, ~transition->written);
}

static bool has_followed(const struct script *script, size_t index)
{
    return wrote_nothing(script, index) || wrote_next_outcome(script, index);
}

/* Returns the state that explains the trainer's weights after the call, or NO_STATE. */
static size_t find_current_state(const struct script *script, const struct call_result *result)
{
    bool must_pull = must_have_pulled(script, result);
    for (size_t i = reference_now(); i >= script->start_state && i > 0; i--) {
        if (reference_state(i)->step != result->step_count)
            continue;
        if ((must_pull || script->attached) && has_pulled(script, i))
            return i;
        if (!must_pull && has_followed(script, i))
            return i;
    }
    return NO_STATE;
}

/* ---- Each kind of call */

static void check_step(const struct script *script, const struct call_result *result)
{
    const char *name = script->process->name;
    size_t index = find_own_round(script);
    if (index == NO_STATE || !reference_same_outcome(index, script->current_state)) {
        report_violation("%s's step returned weights that its gradient did not lead to", name);
        return;
    }
    const struct transition *transition = reference_transition(index);
    for (size_t i = 0; i < script->forward_count; i++)
        require(i == BUFFER || state_same_values(&script->forward_weights, reference_state(index),
                                                 transition->written & 1U << i),
                "%s's forward read '%s' before it had come", name, TENSOR_NAMES[i]);
    uint32_t count = 0;
    bool same = result->applied != transition->skipped;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        if (!transition->calls[rank])
            continue;
        same &= count < result->rank_count && result->ranks[count] == rank;
        count++;
    }
    require(same && count == result->rank_count, "%s's report of step %" PRIu64 " is wrong", name,
            result->step_count);
}

static bool has_mean(const struct script *script, const struct call_result *result,
                     const struct reduce_round *reduction)
{
    unsigned received = 0;
    for (size_t i = 0; i < TENSORS; i++)
        received |= script->means[i] ? 1U << i : 0;
    return reduction->calls[script->rank] == script->intent.call &&
           reduction->finite == result->finite && received == state_assigned(&reduction->mean) &&
           state_same_values(&script->scratch, &reduction->mean, received);
}

/* Returns the reduction whose mean the call got, or 0 if there is none. */
static size_t check_reduce(const struct script *script, const struct call_result *result)
{
    size_t index = gradients_latest_reduction();
    while (index > 0 && !has_mean(script, result, gradients_reduction(index)))
        index--;
    require(index > 0, "%s's reduce returned what is not the mean of one set of members",
            script->process->name);
    return index;
}

static void check_store(const struct script *script, const struct call_result *result)
{
    const struct intent *intent = &script->intent;
    const char *name = script->process->name;
    if (result->declined) {
        require(intent->unanimous || (world.scenario.world_size > 1 &&
                                      intent->standing != WIRE__STANDING__STANDING_ESTABLISHED),
                "%s's store was declined for no reason", name);
        return;
    }
    bool made = false;
    for (size_t i = script->start_state; i <= reference_now(); i++) {
        unsigned assigned = state_assigned(reference_state(i));
        made |= !(intent->selected & ~assigned) && !(intent->dropped & assigned) &&
                state_same_values(reference_state(i), &script->before, intent->selected);
    }
    require(made, "%s's store succeeded, and the job never had its values", name);
}

static void check_assignment(const struct script *script, const struct call_result *result)
{
    if (result->declined) {
        count_event(script->intent.edits ? SEEN_EDIT_DECLINED : SEEN_DECLINED);
        require(world.disrupted, "%s's call was declined for no reason", script->process->name);
    } else if (script->intent.base_state != NO_STATE) {
        size_t index = find_own_round(script);
        require(index != NO_STATE && reference_same_outcome(index, script->current_state),
                "%s's call succeeded, and replaced nothing", script->process->name);
    }
}

/* Returns whether the other members have loaded a cursor while the trainer sat out with batches. */
static bool has_lost_batches_to_load(const struct script *script)
{
    bool loaded = false;
    for (size_t i = script->start_state + 1; i <= reference_now(); i++)
        loaded |= reference_transition(i)->loads_cursor;
    return loaded && script->goal == WIRE__GOAL__GOAL_SIT_OUT &&
           loader_held_samples(&script->loader);
}

static void check_rejoined(const struct script *script, const struct status *refusal)
{
    count_event(SEEN_REJOINED);
    if (has_lost_batches_to_load(script)) {
        world.disrupted = true;
        return;
    }
    if (script->goal == WIRE__GOAL__GOAL_REDUCE && sat_out_instead(script))
        count_event(SEEN_REDUCE_DECLINED);
    bool epoch_changed = script->intent.base_state == NO_STATE ||
                         reference_transition(script->previous_start_state)->round_id.epoch !=
                             reference_transition(reference_now())->round_id.epoch;
    require(world.disrupted && (script->was_expelled || sat_out_instead(script) || epoch_changed ||
                                script->lead_starts != servers_lead_starts()),
            "%s was not expelled, yet got: %s", script->process->name, refusal->message);
}

/* Returns the fingerprint of the answer that the call got, or 0 if it is of a kind that gets none.
 */
static uint64_t check_result(const struct script *script, const struct call_result *result)
{
    const struct status *refusal = &result->refusal;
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
        return fingerprint_norm(result->norm);
    case WIRE__GOAL__GOAL_COMPARE:
        return fingerprint_comparison(trainer_comparison(script->core));
    case WIRE__GOAL__GOAL_REDUCE:
        return check_reduce(script, result);
    case WIRE__GOAL__GOAL_STEP:
        check_step(script, result);
        return 0;
    case WIRE__GOAL__GOAL_STORE:
        check_store(script, result);
        return 0;
    case WIRE__GOAL__GOAL_SIT_OUT:
        count_event(result->all_out ? SEEN_ALL_OUT : SEEN_SAT_OUT);
        return 0;
    default:
        check_assignment(script, result);
        return 0;
    }
}

static void check_cursor(const struct script *script)
{
    struct data_cursor *cursor = &trainer_sampler(script->core)->cursor;
    uint64_t samples = reference_state(script->current_state)->samples;
    uint64_t used = cursor->wire.order ? data_cursor_samples_used(&cursor->wire) : 0;
    require(samples_of_cursor(data_cursor_wire(cursor)) == samples &&
                used == samples_in_current_epoch(samples),
            "%s's cursor does not have the samples of the job's steps, 0x%" PRIx64,
            script->process->name, samples);
}

/* ---- Standing */

static void track_standing(struct script *script, const struct call_result *result)
{
    size_t index = script->intent.edits ? NO_STATE : find_own_round(script);
    script->may_have_worked |= index != NO_STATE;
    /* A join succeeds whatever has become of its round. */
    bool is_sure = script->intent.base_state != NO_STATE || !world.disrupted;
    if (index != NO_STATE && result->refusal.code == CODE_OK) {
        script->has_worked |= is_sure;
        script->fell_behind = false;
    }
    script->fell_behind |= result->refusal.code == CODE_REJOINED && !sat_out_instead(script);
}

void script_check_standing(const struct script *script)
{
    Wire__Standing standing = script->intent.standing;
    bool right;
    if (standing == WIRE__STANDING__STANDING_NEWCOMER)
        right = !script->has_worked || world.scenario.world_size == 1;
    else if (standing == WIRE__STANDING__STANDING_REJOINED)
        right = script->may_have_worked && world.disrupted;
    else
        right = script->may_have_worked && !script->fell_behind;
    /* A join may have to assign the weights again, if the job was lost in its first round. */
    require(right || script->current_state == NO_STATE, "%s claims the wrong standing, %d",
            script->process->name, standing);
}

size_t script_check_return(struct script *script)
{
    const struct call_result *result = trainer_result(script->core);
    const char *name = script->process->name;
    script->current_state = find_current_state(script, result);
    trace(name, "returns %d at step %" PRIu64 ", with state %zd", result->refusal.code,
          result->step_count, script->current_state);
    if (script->current_state == NO_STATE) {
        report_violation("%s holds weights that are not the job's at step %" PRIu64, name,
                         result->step_count);
        return 0;
    }
    uint64_t fingerprint = check_result(script, result);
    answers_check_return(name, script->rank, script->intent.call, fingerprint);
    check_cursor(script);
    track_standing(script, result);
    bool has_reduced = script->goal == WIRE__GOAL__GOAL_REDUCE && result->refusal.code == CODE_OK;
    return has_reduced ? (size_t)fingerprint : 0;
}
