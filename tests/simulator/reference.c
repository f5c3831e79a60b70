#include "tests/simulator/reference.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "tests/simulator/answers.h"
#include "tests/simulator/checkpoints.h"
#include "tests/simulator/gradients.h"
#include "tests/simulator/samples.h"

enum {
    MAX_STATES = 2048
};

static struct {
    size_t now;     /* the index of the latest state */
    size_t answers; /* how many Decisions the lead has sent */
    uint64_t epoch;
    uint64_t load_checkpoint; /* of the last Load; 0 if that was not from a checkpoint */
    uint64_t load_nonce;      /* of the last Load's state */
    struct round_id planned;  /* the last round whose plan was a step */
    double scales[TENSORS];   /* of that plan */
    uint64_t edits_until;     /* edits are expected after each step before this one */
    bool is_empty;            /* the last Open had no members */
    bool was_dropped_empty;   /* the shards were then told to drop the latest state */
} reference;

static struct model_state states[MAX_STATES];
static struct transition transitions[MAX_STATES];

void reference_begin(void)
{
    memset(&reference, 0, sizeof reference);
    state_clear(&states[0]);
    transitions[0] = (struct transition){.parent = NO_STATE};
    intents_begin();
    gradients_begin();
    answers_begin();
}

size_t reference_now(void)
{
    return reference.now;
}

size_t reference_decisions(void)
{
    return reference.answers + reference.now;
}

const struct model_state *reference_state(size_t index)
{
    return &states[index];
}

const struct transition *reference_transition(size_t index)
{
    return &transitions[index];
}

size_t reference_find(const struct model_state *state, size_t since)
{
    for (size_t i = reference.now; i >= since && i > 0; i--)
        if (state_same(state, &states[i]))
            return i;
    return NO_STATE;
}

bool reference_descends(size_t descendant, size_t ancestor)
{
    for (size_t i = descendant; i != NO_STATE && i > 0;) {
        if (state_same(&states[i], &states[ancestor]))
            return true;
        bool loaded_over = transitions[i].replaces && states[ancestor].step <= states[i].step;
        i = loaded_over ? transitions[i].replaces : transitions[i].parent;
    }
    return false;
}

bool reference_same_outcome(size_t a, size_t b)
{
    return state_same_weights(&states[transitions[a].outcome], &states[transitions[b].outcome]);
}

bool reference_same_origin(size_t a, size_t b)
{
    return state_same_weights(&states[transitions[a].origin], &states[transitions[b].origin]);
}

/* Appends a state that starts as a copy of its parent, and that no trainer's call has made. */
static struct transition *add_state(size_t parent, struct round_id round_id)
{
    size_t round = reference_round();
    size_t source = parent == NO_STATE ? 0 : parent;
    require(reference.now + 1 < MAX_STATES, "no progress for some rank in %d rounds", MAX_STATES);
    if (reference.now + 1 < MAX_STATES)
        reference.now++;
    transitions[reference.now] = (struct transition){.parent = parent,
                                                     .round_id = round_id,
                                                     .round = round,
                                                     .outcome = transitions[source].outcome,
                                                     .origin = transitions[source].origin,
                                                     .ranks = transitions[source].ranks,
                                                     .stored = transitions[source].stored,
                                                     .replaced = transitions[source].replaced};
    state_copy(&states[reference.now], &states[source]);
    reference.epoch = round_id.epoch;
    reference.was_dropped_empty = false;
    return &transitions[reference.now];
}

/* Appends a state as the outcome of the round that these participants worked in. */
static struct transition *add_outcome(size_t parent, struct round_id round_id,
                                      const struct participants *participants)
{
    struct transition *transition = add_state(parent, round_id);
    transition->outcome = reference.now;
    transition->stored = false;
    transition->ranks = 0;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        if (!participants->intents[rank])
            continue;
        transition->calls[rank] = participants->intents[rank]->call;
        transition->ranks |= 1U << rank;
    }
    return transition;
}

/* Marks the latest state as one that gradients of earlier states cannot be applied to. */
static void make_origin(struct transition *transition, bool replaced)
{
    transition->origin = reference.now;
    transition->replaced = replaced;
    transition->round++;
}

/* ---- Steps */

/* The two rules use the same float32 operations as the shards. The gradient is `factor` times
 * `sum`.
 */
static void apply_sgd(struct model_state *state, size_t tensor, float rate, float factor,
                      const float *sum)
{
    float *weights = state_array(state, tensor, 0);
    float *moments = state_array(state, tensor, 1);
    bool started = state->arrays[tensor] & ARRAYS_MOMENTS;
    for (size_t k = 0, count = tensor_elements(tensor); k < count; k++) {
        float change = factor * sum[k];
        if (world.scenario.momentum) {
            moments[k] = (started ? 0.5F * moments[k] : 0.0F) + change;
            change = moments[k];
        }
        weights[k] -= rate * change;
    }
    state->arrays[tensor] |= world.scenario.momentum ? 2 : 0;
}

/* Adds in the order that kernels/stages.c lays down for at most 4,096 terms. */
static double sum_of_squares(const float *values, size_t count)
{
    size_t lanes = count <= 64 ? 1 : (count + 1023) / 1024 * 16;
    double total = 0;
    for (size_t lane = 0; lane < lanes; lane++) {
        double part = 0;
        for (size_t k = lane; k < count; k += lanes)
            part += (double)values[k] * (double)values[k];
        total += part;
    }
    return total;
}

static void apply_muon(struct model_state *state, size_t tensor, float rate, float factor,
                       const float *sum)
{
    float *weights = state_array(state, tensor, 0);
    float *moments = state_array(state, tensor, 1);
    bool started = state->arrays[tensor] & ARRAYS_MOMENTS;
    size_t count = tensor_elements(tensor);
    for (size_t k = 0; k < count; k++) {
        float gradient = factor * sum[k];
        moments[k] = gradient - 0.5F * (gradient - (started ? moments[k] : 0.0F));
    }
    double scale = 1 / fmax(sqrt(sum_of_squares(moments, count)), 1e-7);
    for (size_t k = 0; k < count; k++)
        weights[k] -= rate * (float)((double)moments[k] * scale);
    state->arrays[tensor] |= 2;
    count_event(SEEN_WHOLE_TENSOR);
}

static void update(struct model_state *state, const struct participants *participants,
                   const struct model_state *sums)
{
    float rate = participants->lowest->gradient.rate;
    for (size_t i = 0; i < TENSORS; i++) {
        if (!sums->arrays[i])
            continue;
        float factor = (float)(1.0 / gradients_total_weight(participants) * reference.scales[i]);
        if (world.scenario.whole_tensors >> i & 1)
            apply_muon(state, i, rate, factor, state_array(sums, i, 0));
        else
            apply_sgd(state, i, rate, factor, state_array(sums, i, 0));
        state->steps[i]++;
    }
    nonce_assign(participants->lowest->gradient.nonce, 1U << BUFFER, state);
}

/* Takes what the lowest member's own optimizer has made. Returns the tensors that it has stepped.
 */
static unsigned take_trainers_step(struct model_state *state, const struct intent *lowest)
{
    unsigned tensors = world.scenario.trainer_tensors;
    nonce_assign(lowest->gradient.nonce, tensors, state);
    for (size_t i = 0; i < TENSORS; i++)
        state->steps[i] += tensors >> i & 1;
    if (tensors)
        count_event(SEEN_TRAINER_TENSOR);
    if (world.scenario.optimizer_state && !lowest->keeps_optimizer_state) {
        nonce_assign_optimizer(lowest->gradient.nonce, state);
        count_event(SEEN_OPTIMIZER_STATE);
    }
    return tensors;
}

static void check_gradient_is_fresh(uint32_t rank, const struct intent *intent)
{
    require(intent->goal == WIRE__GOAL__GOAL_STEP, "rank %u did not ask for the step", rank);
    require(intent->base_state != NO_STATE &&
                reference_same_origin(intent->base_state, reference.now),
            "a step took a gradient that rank %u made from other weights", rank);
    for (size_t i = reference.now; i != NO_STATE; i = transitions[i].parent)
        require(transitions[i].nonces[rank] != intent->gradient.nonce,
                "a gradient of rank %u's was applied twice", rank);
}

/* Returns whether the clips of some member of the highest standing, measured on the participants'
 * gradients, give the verdict and the plan's scales. Only newcomers' factors differ, and which of
 * those the lead takes depends on the order in which they joined. */
static bool is_clipped_correctly(const struct participants *participants,
                                 const struct model_state *sums, bool skipped)
{
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        const struct intent *intent = participants->intents[rank];
        if (!intent || intent->standing < participants->standing)
            continue;
        double scales[TENSORS];
        bool sound = gradients_clip(&intent->gradient, intent->gradient.clip_count, sums,
                                    gradients_total_weight(participants), scales);
        bool same = skipped != sound;
        for (size_t i = 0; !skipped && i < TENSORS; i++)
            same &= !sums->arrays[i] || scales[i] == reference.scales[i];
        if (same)
            return true;
    }
    return false;
}

/* A step uses up its samples whether it is applied or skipped. */
static void take_samples(struct model_state *state, const struct participants *participants)
{
    uint64_t samples = gradients_samples(participants);
    require(!(state->samples & samples), "step %" PRIu64 " repeats the samples 0x%" PRIx64,
            state->step, state->samples & samples);
    if (samples_complete_epochs(state->samples | samples) > samples_complete_epochs(state->samples))
        count_event(SEEN_DATA_EPOCH);
    state->samples |= samples;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (participants->intents[rank])
            samples &= ~participants->intents[rank]->gradient.samples;
    if (samples)
        count_event(SEEN_SAMPLES_BY_MEAN);
}

static void step(const struct participants *participants, struct round_id round_id, bool skipped)
{
    static struct model_state sums;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (participants->intents[rank])
            check_gradient_is_fresh(rank, participants->intents[rank]);
    require(round_id.epoch == reference.epoch && round_id.step == states[reference.now].step,
            "step %" PRIu64 " was decided out of turn", round_id.step);
    bool finite =
        gradients_sum(participants, TRAINED_TENSORS & ~world.scenario.trainer_tensors, &sums);
    require(finite ? is_clipped_correctly(participants, &sums, skipped) : skipped,
            "step %" PRIu64 " has the wrong verdict or the wrong scales", round_id.step);
    struct transition *transition = add_outcome(reference.now, round_id, participants);
    make_origin(transition, false);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        transition->nonces[rank] =
            participants->intents[rank] ? participants->intents[rank]->gradient.nonce : 0;
    transition->skipped = skipped;
    take_samples(&states[reference.now], participants);
    states[reference.now].step++;
    if (!skipped) {
        transition->written = state_assigned(&sums) | 1U << BUFFER;
        update(&states[reference.now], participants, &sums);
        transition->written |= take_trainers_step(&states[reference.now], participants->lowest);
    }
    count_event(skipped ? SEEN_SKIP : SEEN_STEP);
    if (participants->lowest->gradient.weighted)
        count_event(gradients_total_weight(participants) > 0 ? SEEN_WEIGHTED_STEP
                                                             : SEEN_WEIGHTLESS_STEP);
    if (participants->count < world.scenario.world_size)
        count_event(SEEN_STEP_WITHOUT_RANK);
}

/* ---- Replacing weights */

static void assign(const struct participants *participants, struct round_id round_id)
{
    const struct intent *lowest = participants->lowest;
    bool anew = round_id.epoch != reference.epoch;
    if (anew) {
        require(reference.now == 0 || world.disrupted, "the job was silently made anew");
        require(!checkpoints_newest() || states[checkpoints_state(checkpoints_newest())].step == 0,
                "the job was silently made anew, though it has a checkpoint");
    } else {
        require(lowest->base_state != NO_STATE, "a trainer's join replaced the job's weights");
    }
    struct transition *transition =
        add_outcome(anew ? NO_STATE : reference.now, round_id, participants);
    transition->written = lowest->selected;
    nonce_assign(lowest->nonce, lowest->selected, &states[reference.now]);
    if (lowest->base_state != NO_STATE) /* A join brings no optimizer state. */
        nonce_assign_optimizer(lowest->nonce, &states[reference.now]);
    if (lowest->edits)
        reference.edits_until = round_id.step + 2;
    else
        make_origin(transition, true);
    count_event(lowest->edits ? SEEN_EDIT : SEEN_ASSIGNMENT);
}

static void store(const struct participants *participants, struct round_id round_id)
{
    const struct intent *intent = participants->lowest;
    const struct transition *last = &transitions[reference.now];
    require(participants->count == 1 && round_id.epoch == reference.epoch,
            "a store was decided out of turn");
    require(!intent->digest || intent->digest != last->digest, "a store was repeated");
    for (uint32_t rank = 0; intent->unanimous && rank < world.scenario.world_size; rank++)
        require(!(last->ranks >> rank & 1) || intents_have_proposed(rank, intent->digest),
                "a unanimous store was made without rank %u", rank);
    struct transition *transition = add_state(reference.now, round_id);
    transition->stored = true;
    transition->digest = intent->digest;
    struct model_state *state = &states[reference.now];
    nonce_assign(intent->nonce, intent->selected, state);
    nonce_assign_optimizer(intent->nonce, state);
    for (size_t i = 0; i < TENSORS; i++)
        if (intent->dropped >> i & 1)
            state->arrays[i] &= ARRAYS_MOMENTS;
    reference.edits_until = round_id.step + 2;
    count_event(intent->unanimous ? SEEN_UNANIMOUS_STORE : SEEN_STORE);
    if (intent->dropped)
        count_event(SEEN_DROP);
}

/* A tensor that the checkpoint lacks keeps the job's weights, if the shards still have those. */
static void keep_unsaved_weights(const struct model_state *before, struct model_state *state)
{
    unsigned kept = state_assigned(before) & ~state_assigned(state);
    for (size_t i = 0; i < TENSORS; i++) {
        if (!(kept >> i & 1))
            continue;
        memcpy(state_array(state, i, 0), state_array(before, i, 0),
               tensor_elements(i) * sizeof(float));
        state->arrays[i] |= ARRAYS_WEIGHTS;
    }
}

/* Returns whether anything has happened that may send the job back to an earlier state. A shard
 * that is told to stop waits only so long for the lead, the other shards and the storage, though
 * longer than any one outage of the storage lasts. */
static bool may_lose_steps(void)
{
    const uint64_t *events = world.events;
    bool outage = events[FAULT_PARTITION] || events[FAULT_FREEZE_SERVER] ||
                  (events[FAULT_BREAK] && world.disrupted);
    bool unsaved =
        outage || events[FAULT_OUTAGE] > 1 || events[FAULT_DAMAGE] || events[FAULT_STALE_LEAD];
    return events[FAULT_KILL_SHARD] || events[FAULT_KILL_LEAD] ||
           events[FAULT_RESTORE_CHECKPOINT] || world.short_of_memory ||
           ((events[FAULT_STOP] || events[FAULT_STOP_ALL]) && unsaved);
}

static void on_checkpoint_loaded(struct round_id round, struct round_id start)
{
    size_t saved = checkpoints_state(reference.load_checkpoint);
    if (saved == NO_STATE) {
        report_violation("checkpoint %" PRIu64 " was loaded, and never committed",
                         reference.load_checkpoint);
        return;
    }
    size_t before = reference.now;
    bool shards_have_state = round.epoch == reference.epoch;
    bool same = state_same(&states[saved], &states[before]);
    /* A job that has not stepped goes with its trainers, though a save may yet get through. */
    bool was_abandoned = states[before].step == 0 && reference.was_dropped_empty;
    require(same || was_abandoned || may_lose_steps(),
            "a planned restart lost steps or stores: from %" PRIu64 " back to %" PRIu64,
            states[before].step, states[saved].step);
    checkpoints_check_choice(reference.load_checkpoint);
    count_event(same ? SEEN_RELOAD : SEEN_ROLLBACK);
    if (states[before].samples & ~states[saved].samples)
        count_event(SEEN_SAMPLES_ROLLED_BACK);
    add_state(saved, start)->round++;
    if (shards_have_state)
        keep_unsaved_weights(&states[before], &states[reference.now]);
}

static void on_commit_load(struct round_id round, uint64_t epoch)
{
    struct round_id start = {.epoch = epoch};
    if (reference.load_checkpoint) {
        on_checkpoint_loaded(round, start);
        return;
    }
    struct participants participants = intents_find_participants(round);
    bool by_member = participants.lowest && participants.lowest->nonce == reference.load_nonce;
    count_event(by_member ? SEEN_LOAD : SEEN_RESTORE);
    require(world.disrupted || by_member, "a load took a state that was not the lowest rank's");
    uint64_t kept_samples = by_member ? states[reference.now].samples : 0;
    make_origin(add_outcome(NO_STATE, start, by_member ? &participants : &(struct participants){0}),
                true);
    transitions[reference.now].replaces = by_member ? reference.now - 1 : 0;
    nonce_state(reference.load_nonce, &states[reference.now]);
    states[reference.now].samples = kept_samples;
    if (nonce_has_cursor(reference.load_nonce)) {
        struct sim_cursor cursor;
        states[reference.now].samples =
            samples_of_cursor(cursor_make(&cursor, reference.load_nonce));
        transitions[reference.now].loads_cursor = true;
        count_event(SEEN_CURSOR_LOADED);
    }
}

/* ---- The lead's frames. The lead sends each to several peers, and sends some again later. */

static bool is_known(struct round_id round_id)
{
    for (size_t i = reference.now; i > 0; i--)
        if (round_id_equal(transitions[i].round_id, round_id))
            return true;
    return false;
}

/* Handles the first sight of a decision to apply or to skip. */
static void on_final(const struct participants *participants, struct round_id round_id,
                     const Wire__Decision *decision)
{
    if (!participants->lowest) {
        report_violation("a round was decided that nobody asked for");
    } else if (participants->lowest->goal == WIRE__GOAL__GOAL_ASSIGN) {
        assign(participants, round_id);
    } else if (participants->lowest->goal == WIRE__GOAL__GOAL_STORE) {
        store(participants, round_id);
    } else if (participants->lowest->goal == WIRE__GOAL__GOAL_REDUCE) {
        gradients_reduce(participants, round_id);
        size_t latest = gradients_latest_reduction();
        answers_add(gradients_reduction(latest)->calls, latest);
    } else {
        step(participants, round_id, decision->verdict == WIRE__DECISION__VERDICT__VERDICT_SKIP);
    }
}

static void on_decision(struct round_id round_id, const Wire__Decision *decision)
{
    bool is_final = decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY ||
                    decision->verdict == WIRE__DECISION__VERDICT__VERDICT_SKIP;
    size_t latest = gradients_latest_reduction();
    if (decision->passed_on) {
        if (decision->comparison)
            count_event(SEEN_COMPARISON_PASSED_ON);
        else if (decision->error)
            count_event(SEEN_ERROR_PASSED_ON);
        else
            count_event(SEEN_NORM_PASSED_ON);
    } else if (decision->goal == WIRE__GOAL__GOAL_STORE && decision->present.len == 0) {
        count_event(is_final ? SEEN_STORE_SKIPPED : SEEN_STORE_DECLINED);
    } else if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_ALL_OUT) {
        if (is_known(round_id))
            return;
        struct transition *transition = add_state(reference.now, round_id);
        transition->ranks = 0;
        transition->stored = false;
    } else if (!is_final) {
        struct participants participants = intents_find_participants(round_id);
        answers_on_decision(&participants, decision);
    } else if (!is_known(round_id) &&
               !(latest > 0 && round_id_equal(gradients_reduction(latest)->round_id, round_id))) {
        struct participants participants = intents_find_participants(round_id);
        on_final(&participants, round_id, decision);
    }
}

static void on_plan(struct round_id round_id, const Wire__Ready *plan)
{
    if (plan->goal != WIRE__GOAL__GOAL_STEP)
        return;
    reference.planned = round_id;
    for (size_t i = 0; i < TENSORS; i++)
        reference.scales[i] = plan->n_scales > 0 ? plan->scales[i] : 1;
}

/* While edits are expected, a checkpoint that is due must wait until the next step is planned. */
static void on_save_begin(uint64_t step)
{
    const uint64_t *events = world.events;
    bool is_periodic = !events[SEEN_SAVE_CALL] && !events[FAULT_STOP] && !events[FAULT_STOP_ALL];
    if (world.disrupted || world.last_step || !is_periodic || step >= reference.edits_until)
        return;
    count_event(SEEN_SAVE_AFTER_EDITS);
    require(reference.planned.epoch == reference.epoch && reference.planned.step == step,
            "the checkpoint of step %" PRIu64 " did not wait for that step's edits", step);
}

void reference_on_lead_frame(const Wire__Frame *frame)
{
    size_t before = reference.now;
    if (frame->body_case == WIRE__FRAME__BODY_DECISION) {
        reference.answers++;
        on_decision(frame_round_id(frame), frame->decision);
    } else if (frame->body_case == WIRE__FRAME__BODY_OPEN) {
        reference.is_empty = frame->open->n_members == 0;
    } else if (frame->body_case == WIRE__FRAME__BODY_DROP && frame->epoch == reference.epoch) {
        reference.was_dropped_empty |= reference.is_empty;
    } else if (frame->body_case == WIRE__FRAME__BODY_PLAN) {
        on_plan(frame_round_id(frame), frame->plan->ready);
    } else if (frame->body_case == WIRE__FRAME__BODY_STORAGE_REQUEST &&
               frame->storage_request->kind == WIRE__STORAGE_REQUEST__KIND__KIND_BEGIN) {
        on_save_begin(frame->storage_request->step);
    } else if (frame->body_case == WIRE__FRAME__BODY_LOAD && frame->load->id) {
        reference.load_checkpoint = frame->load->checkpoint ? frame->load->checkpoint->id : 0;
        reference.load_nonce = frame->load->record->steps[0];
    } else if (frame->body_case == WIRE__FRAME__BODY_COMMIT_LOAD && frame->epoch &&
               frame->commit_load->epoch != reference.epoch) {
        on_commit_load(frame_round_id(frame), frame->commit_load->epoch);
    }
    if (reference.now != before)
        trace("reference", "state %zu, of step %" PRIu64, reference.now,
              states[reference.now].step);
}
