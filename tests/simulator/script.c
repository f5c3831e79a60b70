#include "tests/simulator/script.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/text.h"
#include "tests/simulator/answers.h"
#include "tests/simulator/gradients.h"

/* ---- Making calls */

/* Clears what the last call pledged, but for the gradient. */
static struct pledge *prepare(struct script *script, Wire__Goal goal)
{
    struct pledge *pledge = &script->pledge;
    *pledge = (struct pledge){.goal = goal,
                              .call = draw_word() | 1,
                              .base = script->held,
                              .standing = pledge->standing,
                              .gradient = pledge->gradient};
    return pledge;
}

/* The weights must be as the call is to find them. */
static struct arrays begin(struct script *script)
{
    script->goal = script->pledge.goal;
    trace(script->process->name, "calls for goal %d", script->goal);
    script->attached = false;
    script->used = 0;
    script->prior = script->since;
    script->since = reference_now();
    script->began_ms = world.now_ms;
    state_copy(&script->before, &script->memory);
    return (struct arrays){.weights = script->weights,
                           .gradients = script->gradients,
                           .overflowed = script->pledge.gradient.overflowed};
}

static const bool *to_flags(unsigned tensors, bool flags[static TENSORS])
{
    for (size_t i = 0; i < TENSORS; i++)
        flags[i] = tensors >> i & 1;
    return flags;
}

static void make_weights(struct script *script, unsigned tensors, uint64_t nonce)
{
    script->pledge.selected = tensors;
    script->pledge.nonce = nonce;
    nonce_assign(nonce, tensors, &script->memory);
}

static void fill_gradients(struct script *script)
{
    for (size_t i = 0; i < TENSORS; i++) {
        float *elements = state_array(&script->memory, i, 1);
        script->gradients[i] =
            gradient_fill(&script->pledge.gradient, i, elements) ? elements : NULL;
    }
    nonce_assign(script->pledge.gradient.nonce, 1U << BUFFER, &script->memory);
}

static void make_gradient(struct script *script)
{
    uint64_t step = reference_state(script->held)->step;
    script->pledge.gradient = (struct gradient){.nonce = nonce_draw(0),
                                                .rate = 0.25F / (float)(1 + step % 3),
                                                .whole = script->schedule.measures,
                                                .overflowed = one_in(16 * world.setting.variety)};
    fill_gradients(script);
    script->has_gradient = true;
}

/* Readies the gradient, and the buffer that goes with it, for a call that reads them. */
static void lend_gradient(struct script *script)
{
    bool edits = script->has_gradient && !script->has_lent && one_in(12);
    if (edits)
        note(SEEN_EDITED_EARLY_PUSH);
    if (edits || !script->has_gradient)
        make_gradient(script);
    nonce_assign(script->pledge.gradient.nonce, 1U << BUFFER, &script->memory);
    script->has_lent = true;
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
                                  .spec = &script->spec,
                                  .device = world.device,
                                  .log = process_log(process),
                                  .dialler = {dial_patiently, process},
                                  .pass_fd =
                                      setting->regions && !one_in(3) ? server_hand_over : NULL};
    script->inquirer.process = process;
    script->held = NO_STATE;
    script->newcomer = true;
    script->leads = servers_leads();
    for (size_t i = 0; i < TENSORS; i++)
        script->weights[i] = state_array(&script->memory, i, 0);
    prepare(script, WIRE__GOAL__GOAL_ASSIGN);
    make_weights(script, ALL_TENSORS, nonce_draw(0));
    struct arrays arrays = begin(script);
    struct status status;
    if (model_declare(&script->spec, &status))
        script->trainer = trainer_join(&setup, &arrays, world.now_ms, &status);
    if (!script->trainer)
        check_error(process, &status);
    return script->trainer != NULL;
}

static bool step(struct script *script, struct status *status)
{
    prepare(script, WIRE__GOAL__GOAL_STEP);
    lend_gradient(script);
    if (script->pledge.gradient.overflowed)
        note(SEEN_OVERFLOWED);
    struct arrays arrays = begin(script);
    return optimizer_spec_set_option(&script->spec, 0, "lr", script->pledge.gradient.rate,
                                     status) &&
           trainer_step(script->trainer, &arrays, world.now_ms, status);
}

/* A newcomer's factor stands for one from a norm that the others were not in. */
static double choose_factor(struct script *script, double usual)
{
    if (script->may_have_worked || script->schedule.own_lists || isnan(usual))
        return usual;
    note(SEEN_NEWCOMER_FACTOR);
    script->pledge.gradient.has_own_factor = true;
    return one_in(8) ? NAN : 0.75 / (1 + script->rank);
}

static bool clip(struct script *script, const struct entry *entry, struct status *status)
{
    struct gradient *gradient = &prepare(script, WIRE__GOAL__GOAL_MEASURE)->gradient;
    lend_gradient(script);
    struct pledged_clip clip = {entry->tensors, entry->max_norm, entry->norm_type};
    bool omits = script->schedule.own_lists && !script->gradients[RARE] && !isinf(clip.max_norm);
    bool flags[TENSORS];
    to_flags(omits ? clip.tensors & ~(1U << RARE) : clip.tensors, flags);
    bool made;
    if (clip.norm_type == 0) {
        clip.max_norm = choose_factor(script, clip.max_norm);
        struct arrays arrays = {script->weights, script->gradients, .selected = flags};
        made = trainer_scale(script->trainer, &arrays, clip.max_norm, status);
        note(SEEN_GIVEN_FACTOR);
    } else {
        struct arrays arrays = begin(script);
        arrays.selected = clip.tensors == TRAINED_TENSORS && !omits ? NULL : flags;
        made = trainer_clip(script->trainer, &arrays, clip.max_norm, clip.norm_type, world.now_ms,
                            status);
        if (isinf(clip.max_norm))
            note(SEEN_LOGGED_NORM);
        else if (gradient->clip_count > 0)
            note(SEEN_LATER_CLIP);
    }
    if (made)
        gradient->clips[gradient->clip_count++] = clip;
    return made;
}

static bool reduce(struct script *script, unsigned tensors, struct status *status)
{
    prepare(script, WIRE__GOAL__GOAL_REDUCE)->selected = tensors;
    lend_gradient(script);
    for (size_t i = 0; i < TENSORS; i++)
        script->means[i] = tensors >> i & 1 ? state_array(&script->offer, i, 0) : NULL;
    struct arrays arrays = begin(script);
    return trainer_reduce(script->trainer, &arrays, script->means, world.now_ms, status);
}

static bool compare(struct script *script, const struct entry *entry, struct status *status)
{
    struct pledge *pledge = prepare(script, WIRE__GOAL__GOAL_COMPARE);
    pledge->topic = entry->topic;
    pledge->askers = entry->ranks;
    pledge->value = (uint8_t)(one_in(2) ? 1 : draw(RANKS));
    pledge->objects = entry->action == ACTION_OBJECT;
    char objection[64] = "";
    if (pledge->objects)
        text_format(objection, sizeof objection, OBJECTION " in call %" PRIx64, pledge->call);
    Wire__ComparedValue claim = WIRE__COMPARED_VALUE__INIT;
    claim.topic = pledge->topic;
    claim.value = (ProtobufCBinaryData){pledge->value > 0, &pledge->value};
    claim.objection = objection;
    struct arrays arrays = begin(script);
    return trainer_compare(script->trainer, &arrays, &claim, world.now_ms, status);
}

static bool store(struct script *script, const struct entry *entry, struct status *status)
{
    struct pledge *pledge = prepare(script, WIRE__GOAL__GOAL_STORE);
    make_weights(script, entry->tensors, entry->shared_nonce ? entry->shared_nonce : nonce_draw(0));
    uint64_t bits = mix(pledge->nonce);
    pledge->digest = entry->shared_nonce || !one_in(8) ? bits : 0;
    pledge->unanimous = entry->unanimous;
    pledge->dropped =
        (unsigned)(bits & bits >> 8) & ALL_TENSORS & ~(TRAINED_TENSORS | entry->tensors);
    bool selected[TENSORS];
    bool dropped[TENSORS];
    struct store_request request = {pledge->digest, pledge->unanimous,
                                    to_flags(pledge->dropped, dropped)};
    struct arrays arrays = begin(script);
    arrays.selected = to_flags(pledge->selected, selected);
    return trainer_store(script->trainer, &arrays, &request, world.now_ms, status);
}

/* With no `edited` tensors, it is of all the weights. */
static bool assign(struct script *script, unsigned edited, struct status *status)
{
    prepare(script, WIRE__GOAL__GOAL_ASSIGN)->edits = edited != 0;
    make_weights(script, edited ? edited : ALL_TENSORS, nonce_draw(0));
    bool flags[TENSORS];
    struct arrays arrays = begin(script);
    arrays.selected = edited ? to_flags(edited, flags) : NULL;
    return trainer_assign(script->trainer, &arrays, world.now_ms, status);
}

static bool load(struct script *script, uint64_t step_count, struct status *status)
{
    prepare(script, WIRE__GOAL__GOAL_LOAD)->nonce = nonce_draw(step_count + draw(3));
    nonce_state(script->pledge.nonce, &script->offer);
    state_view(&script->offer, false, &script->offer_view);
    struct arrays arrays = begin(script);
    return trainer_load(script->trainer, &arrays, &script->offer_view.state_buffers, world.now_ms,
                        status);
}

static bool sit_out(struct script *script, struct status *status)
{
    prepare(script, WIRE__GOAL__GOAL_SIT_OUT);
    struct arrays arrays = begin(script);
    return trainer_sit_out(script->trainer, &arrays, world.now_ms, status);
}

/* ---- Following the schedule */

/* A script that is restarted may run its set-up again, and push weights that nobody wants. */
static bool intrudes(const struct script *script, uint64_t step_count)
{
    return script->newcomer && step_count > 0 && world.rough && world.setting.min_trainers &&
           faults_calm_ms() == NEVER && one_in(2);
}

/* Makes the call that is due before the step's own, if there is one. */
static bool open_step(struct script *script, struct status *status)
{
    const struct schedule *schedule = &script->schedule;
    uint64_t step_count = reference_state(script->held)->step;
    bool replaced = reference_passage(script->held)->replaced || script->was_declined;
    if (schedule->sitting_out >> script->rank & 1 && !script->all_out)
        return sit_out(script, status);
    if (!replaced && schedule->assigns)
        return assign(script, 0, status);
    if (!replaced && schedule->loads)
        return load(script, step_count, status);
    return true;
}

/* After a reduce the gradient is the mean, which one rank cannot make again. */
static void repeat_clips(struct script *script)
{
    note(SEEN_DISCARD);
    trainer_discard(script->trainer);
    script->pledge.gradient.clip_count = 0;
    script->next = script->schedule.first_clip;
    if (!script->pledge.gradient.means[0])
        script->has_gradient = script->has_lent = false;
}

/* Returns false if the entry's call is refused. It may need no call, or one that is over at once.
 */
static bool make_call(struct script *script, const struct entry *entry, struct status *status)
{
    if (!(entry->ranks >> script->rank & 1))
        return true;
    switch (entry->action) {
    case ACTION_STORE:
        return store(script, entry, status);
    case ACTION_OPEN:
        return open_step(script, status);
    case ACTION_COMPARE:
    case ACTION_OBJECT:
        return compare(script, entry, status);
    case ACTION_REDUCE:
        return reduce(script, entry->tensors, status);
    case ACTION_CLIP:
        return clip(script, entry, status);
    case ACTION_EDIT:
        return assign(script, entry->tensors, status);
    case ACTION_STEP:
        return step(script, status);
    case ACTION_LEAVE:
        script->finished = true;
        return true;
    }
    return true;
}

static bool begin_next_call(struct script *script, struct status *status)
{
    script->intruding = intrudes(script, reference_state(script->held)->step);
    if (script->intruding)
        return assign(script, 0, status);
    if (script->pledge.gradient.clip_count > 0 && script->schedule.may_repeat && one_in(12))
        repeat_clips(script);
    for (; !script->finished; script->next++) {
        if (!make_call(script, &script->schedule.entries[script->next], status))
            return false;
        if (trainer_is_busy(script->trainer))
            break;
    }
    return true;
}

static void begin_step(struct script *script)
{
    schedule_make(&script->schedule, reference_state(script->held)->step);
    script->next = 0;
    script->has_gradient = script->has_lent = script->all_out = false;
    script->pledge.gradient = (struct gradient){0};
}

static void take_mean(struct script *script, size_t reduction)
{
    for (size_t i = 0; i < TENSORS; i++)
        if (script->pledge.selected >> i & 1)
            script->pledge.gradient.means[i] = reduction;
    fill_gradients(script);
}

void script_finish_call(struct script *script)
{
    const struct outcome *outcome = trainer_outcome(script->trainer);
    struct gradient *gradient = &script->pledge.gradient;
    size_t before = script->held;
    size_t reduction = returns_check(script);
    if (script->held == NO_STATE)
        return;
    bool failed = outcome->refusal.code != CODE_OK;
    if (script->goal == WIRE__GOAL__GOAL_MEASURE &&
        (failed || isinf(gradient->clips[gradient->clip_count - 1].max_norm)))
        gradient->clip_count--;
    if (before == NO_STATE || outcome->refusal.code == CODE_REJOINED ||
        !reference_same_origin(before, script->held)) {
        if (gradient->clip_count > 0 && script->pledge.edits)
            trainer_discard(script->trainer);
        begin_step(script);
        script->was_declined = false;
    } else if (reduction) {
        take_mean(script, reduction);
        script->next++;
    } else if (!script_replaces(script) && script->goal != WIRE__GOAL__GOAL_SIT_OUT) {
        /* A call that another member's objection has failed is made again. */
        script->next += !failed || script->pledge.objects;
    }
    if (script_replaces(script))
        script->was_declined = outcome->declined && !script->intruding && !failed;
    script->all_out |= outcome->all_out;
    script->wants_inquiry = script->goal == WIRE__GOAL__GOAL_STORE && one_in(4);
}

/* ---- Between calls */

void script_compute(struct script *script)
{
    script->unoffered = 0;
    if (script->held == NO_STATE || script->has_gradient ||
        !trainer_takes_offers(script->trainer) || one_in(4))
        return;
    /* Most steps have the tensors of the one before. */
    bool had_rare = script->gradients[RARE] != NULL;
    do
        make_gradient(script);
    while (had_rare != (script->gradients[RARE] != NULL) && !one_in(12));
    struct status ignored; /* the step sets it again */
    if (!one_in(4))
        optimizer_spec_set_option(&script->spec, 0, "lr", script->pledge.gradient.rate, &ignored);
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
    bool stepped = script->goal == WIRE__GOAL__GOAL_STEP;
    if (stepped && one_in(world.setting.variety)) {
        Wire__Progress progress = WIRE__PROGRESS__INIT;
        progress.batches = 2 * reference_state(script->held)->step;
        if (!trainer_set_progress(script->trainer, &progress, &status))
            check_error(script->process, &status);
    }
    if (script->wants_inquiry || one_in(4 * world.setting.variety)) {
        bool saves = world.setting.storage && one_in(2);
        inquirer_begin(&script->inquirer, saves ? NULL : &script->spec.model,
                       trainer_activity(script->trainer));
    } else if (!begin_next_call(script, &status)) {
        check_error(script->process, &status);
    }
    script->newcomer = script->wants_inquiry = false;
}
