#include "tests/simulator/script.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum choice {
    CHOICE_CLIP,
    CHOICE_NORM,
    CHOICE_ASSIGN,
    CHOICE_LOAD,
    CHOICE_SIT_OUT, /* then one for each rank */
};

/* The same for every rank. */
static uint64_t choose(uint64_t step, uint32_t choice)
{
    return mix(mix(world.seed) + step * 16 + choice);
}

static bool is_chosen(uint64_t step, enum choice choice)
{
    return choose(step, choice) % world.setting.variety == 0;
}

/* ---- Making calls */

static struct arrays begin(struct script *script, Wire__Goal goal)
{
    trace(script->process->name, "calls for goal %d", goal);
    script->gave_way = script->has_gradients = false;
    script->used = 0;
    script->pledge.goal = goal;
    script->pledge.base = script->held;
    script->prior = script->since;
    script->since = reference_now();
    script->began_ms = world.now_ms;
    return (struct arrays){.weights = script->weights, .gradients = script->gradients};
}

static void make_weights(struct script *script)
{
    script->pledge = (struct pledge){.nonce = nonce_draw(0)};
    for (size_t i = 0; i < TENSORS; i++)
        nonce_fill(script->pledge.nonce, i, 0, script->weights[i]);
}

static void make_gradients(struct script *script, uint64_t step)
{
    static const double norm_types[] = {1, 2, INFINITY};
    struct pledge *pledge = &script->pledge;
    *pledge = (struct pledge){.nonce = nonce_draw(0), .rate = 0.25F / (float)(1 + step % 3)};
    if (is_chosen(step, CHOICE_CLIP)) {
        pledge->max_norm = 10;
        pledge->norm_type = norm_types[choose(step, CHOICE_NORM) % 3];
    }
    for (size_t i = 0; i < TENSORS; i++) {
        float *gradient = state_array(&script->memory, i, 1);
        script->gradients[i] = pledge_gradient(pledge, i, gradient) ? gradient : NULL;
    }
    nonce_fill(pledge->nonce, BUFFER, 0, script->weights[BUFFER]);
    script->own_buffer = true;
}

bool script_join(struct script *script)
{
    const struct setting *setting = &world.setting;
    struct process *process = script->process;
    struct trainer_setup setup = {.job = JOB,
                                  .address = LEAD_ADDRESS,
                                  .process = process->name,
                                  .token = draw_word() | 1,
                                  .rank = script->rank,
                                  .world_size = setting->world_size,
                                  .min_trainers = setting->min_trainers,
                                  .resume = script->resumes,
                                  .timeout_ms = setting->timeout_ms,
                                  .recipe = &script->recipe,
                                  .device = world.device,
                                  .log = process_log(process),
                                  .dialler = {dial_patiently, process},
                                  .hand_over =
                                      setting->regions && !one_in(3) ? server_hand_over : NULL};
    script->inquirer.process = process;
    script->held = NO_STATE;
    script->newcomer = true;
    script->leads = servers_leads();
    for (size_t i = 0; i < TENSORS; i++)
        script->weights[i] = state_array(&script->memory, i, 0);
    make_weights(script);
    struct arrays arrays = begin(script, WIRE__GOAL__GOAL_ASSIGN);
    struct status status;
    if (model_declare(&script->recipe, &status))
        script->trainer = trainer_join(&setup, &arrays, world.now_ms, &status);
    if (!script->trainer)
        check_error(process, &status);
    return script->trainer != NULL;
}

static bool step(struct script *script, struct status *status)
{
    struct arrays arrays = begin(script, WIRE__GOAL__GOAL_STEP);
    return recipe_set_option(&script->recipe, 0, "lr", script->pledge.rate, status) &&
           trainer_step(script->trainer, &arrays, world.now_ms, status);
}

static bool train(struct script *script, uint64_t step_count, struct status *status)
{
    bool edits = script->has_gradients && one_in(12);
    if (edits)
        note(SEEN_EDITED_GUESS);
    if (edits || !script->has_gradients)
        make_gradients(script, step_count);
    if (!script->pledge.max_norm)
        return step(script, status);
    struct arrays arrays = begin(script, WIRE__GOAL__GOAL_MEASURE);
    return trainer_clip(script->trainer, &arrays, script->pledge.max_norm, script->pledge.norm_type,
                        world.now_ms, status);
}

static bool assign(struct script *script, struct status *status)
{
    make_weights(script);
    struct arrays arrays = begin(script, WIRE__GOAL__GOAL_ASSIGN);
    return trainer_assign(script->trainer, &arrays, world.now_ms, status);
}

static bool load(struct script *script, uint64_t step_count, struct status *status)
{
    script->pledge = (struct pledge){.nonce = nonce_draw(step_count + draw(3))};
    nonce_state(script->pledge.nonce, &script->offer);
    state_view(&script->offer, false, &script->offer_view);
    struct arrays arrays = begin(script, WIRE__GOAL__GOAL_LOAD);
    return trainer_load(script->trainer, &arrays, &script->offer_view.holdings, world.now_ms,
                        status);
}

static bool sit_out(struct script *script, struct status *status)
{
    struct arrays arrays = begin(script, WIRE__GOAL__GOAL_SIT_OUT);
    return trainer_sit_out(script->trainer, &arrays, world.now_ms, status);
}

/* A script that is restarted may run its set-up again, and push weights that nobody wants. */
static bool intrudes(const struct script *script, uint64_t step_count)
{
    return script->newcomer && step_count > 0 && world.rough && world.setting.min_trainers &&
           faults_calm_ms() == NEVER && one_in(2);
}

static bool begin_round(struct script *script, struct status *status)
{
    uint64_t step_count = reference_state(script->held)->step;
    bool replaced = reference_passage(script->held)->replaced || script->overruled;
    if (script->pledge.goal == WIRE__GOAL__GOAL_MEASURE) {
        if (!one_in(8))
            return step(script, status);
        note(SEEN_DISCARD);
        trainer_discard(script->trainer);
        return train(script, step_count, status);
    }
    script->intruding = intrudes(script, step_count);
    if (script->intruding)
        return assign(script, status);
    if (is_chosen(step_count, CHOICE_SIT_OUT) && !script->all_out &&
        choose(step_count, CHOICE_SIT_OUT + 1 + script->rank) % 3 > 0)
        return sit_out(script, status);
    if (!replaced && is_chosen(step_count, CHOICE_ASSIGN))
        return assign(script, status);
    if (!replaced && is_chosen(step_count, CHOICE_LOAD))
        return load(script, step_count, status);
    return train(script, step_count, status);
}

/* ---- Between calls */

void script_compute(struct script *script)
{
    script->unoffered = 0;
    if (script->held == NO_STATE || script->pledge.goal == WIRE__GOAL__GOAL_MEASURE ||
        !trainer_takes_offers(script->trainer) || one_in(4))
        return;
    /* Most steps have the tensors of the one before. */
    bool had_rare = script->gradients[RARE] != NULL;
    do
        make_gradients(script, reference_state(script->held)->step);
    while (had_rare != (script->gradients[RARE] != NULL) && !one_in(12));
    struct status ignored; /* the step sets it again */
    if (!one_in(4))
        recipe_set_option(&script->recipe, 0, "lr", script->pledge.rate, &ignored);
    script->has_gradients = true;
    script->unoffered = TENSORS;
}

bool script_backward(struct script *script)
{
    bool offers = script->unoffered > 0;
    if (offers) {
        size_t tensor = --script->unoffered;
        const void *elements =
            tensor == BUFFER ? script->weights[BUFFER] : script->gradients[tensor];
        if (elements)
            trainer_offer(script->trainer, tensor, elements, world.now_ms);
    }
    return trainer_poll_quietly(script->trainer, world.now_ms) || offers;
}

void script_forward(struct script *script)
{
    for (; script->used < TENSORS && trainer_has_weights(script->trainer, script->used + 1);
         script->used++) {
        note(SEEN_EARLY_FORWARD);
        memcpy(state_array(&script->seen, script->used, 0), script->weights[script->used],
               tensor_elements(script->used) * sizeof(float));
    }
}

void script_call(struct script *script)
{
    struct status status;
    bool stepped = script->pledge.goal == WIRE__GOAL__GOAL_STEP;
    if (stepped && one_in(world.setting.variety)) {
        Wire__Progress progress = WIRE__PROGRESS__INIT;
        progress.batches = 2 * reference_state(script->held)->step;
        if (!trainer_set_progress(script->trainer, &progress, &status))
            check_error(script->process, &status);
    }
    if (one_in(4 * world.setting.variety)) {
        bool saves = world.setting.storage && one_in(2);
        inquirer_begin(&script->inquirer, saves ? NULL : &script->recipe.model,
                       trainer_activity(script->trainer));
    } else if (!begin_round(script, &status)) {
        check_error(script->process, &status);
        script->pledge.goal = WIRE__GOAL__GOAL_UNSPECIFIED;
    }
    script->newcomer = false;
}

/* ---- Checking them */

static void check_step(const struct script *script, const struct outcome *outcome)
{
    const char *name = script->process->name;
    for (size_t i = 0; i < script->used; i++)
        require(i == BUFFER || !memcmp(state_array(&script->seen, i, 0), script->weights[i],
                                       tensor_elements(i) * sizeof(float)),
                "%s's forward read '%s' before it had come", name, TENSOR_NAMES[i]);
    size_t index = reference_now();
    while (index > script->since &&
           reference_passage(index)->nonces[script->rank] != script->pledge.nonce)
        index--;
    const struct passage *passage = reference_passage(index);
    require(passage->nonces[script->rank] == script->pledge.nonce &&
                state_same_weights(reference_state(index), &script->memory, false),
            "%s's step returned weights that its gradient did not lead to", name);
    uint32_t count = 0;
    bool same = outcome->applied != passage->skipped;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (passage->nonces[rank])
            same &= count < outcome->rank_count && outcome->ranks[count++] == rank;
    require(same && count == outcome->rank_count, "%s's report of step %" PRIu64 " is wrong", name,
            outcome->step_count);
}

static void check_rejoined(const struct script *script, const struct status *refusal)
{
    note(SEEN_REJOINED);
    bool upheaved =
        script->pledge.base == NO_STATE || reference_passage(script->prior)->stamp.epoch !=
                                               reference_passage(reference_now())->stamp.epoch;
    require(world.rough && (script->put_out || script->gave_way || upheaved ||
                            script->leads != servers_leads()),
            "%s was not put out, yet got: %s", script->process->name, refusal->message);
}

/* Whether the call has written all the weights, the buffer's too. */
static bool has_refreshed(const struct script *script, const struct outcome *outcome)
{
    Wire__Goal goal = script->pledge.goal;
    if (outcome->refusal.code != CODE_OK)
        return outcome->refusal.code == CODE_REJOINED && !script->gave_way;
    return goal == WIRE__GOAL__GOAL_ASSIGN || goal == WIRE__GOAL__GOAL_LOAD ||
           (goal == WIRE__GOAL__GOAL_STEP && outcome->applied);
}

void script_check(struct script *script)
{
    const struct outcome *outcome = trainer_outcome(script->trainer);
    const struct status *refusal = &outcome->refusal;
    Wire__Goal goal = script->pledge.goal;
    script->memory.step = outcome->step_count;
    script->own_buffer &= !has_refreshed(script, outcome);
    script->held = reference_find_weights(&script->memory, !script->own_buffer, script->since);
    trace(script->process->name, "returns %d at step %" PRIu64 ", with state %zd", refusal->code,
          outcome->step_count, script->held);
    require(script->held != NO_STATE, "%s holds weights that are not the job's at step %" PRIu64,
            script->process->name, outcome->step_count);
    if (refusal->code == CODE_REJOINED)
        check_rejoined(script, refusal);
    else if (refusal->code != CODE_OK)
        check_error(script->process, refusal);
    else if (goal == WIRE__GOAL__GOAL_STEP)
        check_step(script, outcome);
    else if (goal == WIRE__GOAL__GOAL_SIT_OUT)
        note(outcome->all_out ? SEEN_ALL_OUT : SEEN_SAT_OUT);
    else if (outcome->declined)
        note(SEEN_DECLINED);
    else if (goal != WIRE__GOAL__GOAL_MEASURE && script->pledge.base != NO_STATE)
        require(script->held > script->since && reference_passage(script->held)->replaced,
                "%s's call succeeded, and replaced nothing", script->process->name);
    if (refusal->code != CODE_OK)
        script->pledge.goal = WIRE__GOAL__GOAL_UNSPECIFIED;
    script->all_out = outcome->all_out;
    script->overruled = outcome->declined && !script->intruding && refusal->code == CODE_OK;
}
