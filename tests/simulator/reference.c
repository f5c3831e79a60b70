#include "tests/simulator/reference.h"

#include <inttypes.h>
#include <string.h>

#include "tests/simulator/answers.h"
#include "tests/simulator/cast.h"
#include "tests/simulator/gradients.h"

enum {
    MAX_STATES = 2048
};

static struct {
    size_t now;
    size_t answers; /* the Decisions that the lead has sent */
    uint64_t epoch;
    uint64_t load_checkpoint; /* these two are of the last Load */
    uint64_t load_nonce;
    struct round_id planned; /* the last round whose plan was a step */
    double scales[TENSORS];  /* of that plan */
    uint64_t edits_until;    /* edits are expected after each step before this */
    bool is_empty;           /* the last Open had no members */
    bool was_dropped_empty;  /* the shards were then told to drop the latest state */
} ledger;

static struct state states[MAX_STATES];
static struct passage passages[MAX_STATES];

void reference_begin(void)
{
    memset(&ledger, 0, sizeof ledger);
    state_clear(&states[0]);
    passages[0] = (struct passage){.parent = NO_STATE};
    pledges_begin();
    gradients_begin();
    answers_begin();
}

size_t reference_now(void)
{
    return ledger.now;
}

size_t reference_decisions(void)
{
    return ledger.answers + ledger.now;
}

const struct state *reference_state(size_t index)
{
    return &states[index];
}

const struct passage *reference_passage(size_t index)
{
    return &passages[index];
}

size_t reference_find(const struct state *state, size_t since)
{
    for (size_t i = ledger.now; i >= since && i > 0; i--)
        if (state_same(state, &states[i]))
            return i;
    return NO_STATE;
}

bool reference_descends(size_t later, size_t earlier)
{
    for (size_t i = later; i != NO_STATE && i > 0;) {
        if (state_same(&states[i], &states[earlier]))
            return true;
        bool loaded_over = passages[i].replaces && states[earlier].step <= states[i].step;
        i = loaded_over ? passages[i].replaces : passages[i].parent;
    }
    return false;
}

bool reference_same_outcome(size_t a, size_t b)
{
    return state_same_weights(&states[passages[a].outcome], &states[passages[b].outcome]);
}

bool reference_same_origin(size_t a, size_t b)
{
    return state_same_weights(&states[passages[a].origin], &states[passages[b].origin]);
}

/* The new state starts as a copy of its parent, and is made by no round. */
static struct passage *add_state(size_t parent, struct round_id round_id)
{
    size_t round = reference_round();
    size_t source = parent == NO_STATE ? 0 : parent;
    require(ledger.now + 1 < MAX_STATES, "no progress for some rank in %d rounds", MAX_STATES);
    ledger.now += ledger.now + 1 < MAX_STATES;
    passages[ledger.now] = (struct passage){.parent = parent,
                                            .round_id = round_id,
                                            .round = round,
                                            .outcome = passages[source].outcome,
                                            .origin = passages[source].origin,
                                            .ranks = passages[source].ranks,
                                            .stored = passages[source].stored,
                                            .replaced = passages[source].replaced};
    state_copy(&states[ledger.now], &states[source]);
    ledger.epoch = round_id.epoch;
    ledger.was_dropped_empty = false;
    return &passages[ledger.now];
}

/* The same, for the outcome of this crew's round. */
static struct passage *add_outcome(size_t parent, struct round_id round_id, const struct crew *crew)
{
    struct passage *passage = add_state(parent, round_id);
    passage->outcome = ledger.now;
    passage->stored = false;
    passage->ranks = 0;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        passage->calls[rank] = crew->pledges[rank] ? crew->pledges[rank]->call : 0;
        passage->ranks |= crew->pledges[rank] ? 1U << rank : 0;
    }
    return passage;
}

static void make_origin(struct passage *passage, bool replaced)
{
    passage->origin = ledger.now;
    passage->replaced = replaced;
    passage->round++;
}

/* ---- Steps */

static void update(struct state *state, const struct crew *crew, const struct state *sums)
{
    for (size_t i = 0; i < TENSORS; i++) {
        if (!sums->arrays[i])
            continue;
        float factor = (float)(1.0 / crew->count * ledger.scales[i]);
        const float *sum = state_array(sums, i, 0);
        float *weights = state_array(state, i, 0);
        float *moments = state_array(state, i, 1);
        bool started = state->arrays[i] & ARRAYS_MOMENTS;
        for (size_t k = 0, count = tensor_elements(i); k < count; k++) {
            float change = factor * sum[k];
            if (world.setting.momentum)
                change = moments[k] = (started ? 0.5F * moments[k] : 0.0F) + change;
            weights[k] -= crew->lowest->gradient.rate * change;
        }
        state->steps[i]++;
        state->arrays[i] |= world.setting.momentum ? 2 : 0;
    }
    nonce_assign(crew->lowest->gradient.nonce, 1U << BUFFER, state);
}

static void check_gradient_is_fresh(uint32_t rank, const struct pledge *pledge)
{
    require(pledge->goal == WIRE__GOAL__GOAL_STEP, "rank %u did not ask for the step", rank);
    require(pledge->base != NO_STATE && reference_same_origin(pledge->base, ledger.now),
            "a step took a gradient that rank %u made from other weights", rank);
    for (size_t i = ledger.now; i != NO_STATE; i = passages[i].parent)
        require(passages[i].nonces[rank] != pledge->gradient.nonce,
                "a gradient of rank %u's was applied twice", rank);
}

/* Whether the clips of some member of the highest standing, measured on this crew's gradients, give
 * the verdict and the plan's scales. Only newcomers' factors differ, and which of those the lead
 * takes depends on the order in which they joined. */
static bool is_clipped_rightly(const struct crew *crew, const struct state *sums, bool skipped)
{
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        const struct pledge *pledge = crew->pledges[rank];
        if (!pledge || pledge->standing < crew->standing)
            continue;
        double scales[TENSORS];
        bool same = skipped != gradients_clip(&pledge->gradient, pledge->gradient.clip_count, sums,
                                              crew->count, scales);
        for (size_t i = 0; !skipped && i < TENSORS; i++)
            same &= !sums->arrays[i] || scales[i] == ledger.scales[i];
        if (same)
            return true;
    }
    return false;
}

static void step(const struct crew *crew, struct round_id round_id, bool skipped)
{
    static struct state sums;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (crew->pledges[rank])
            check_gradient_is_fresh(rank, crew->pledges[rank]);
    require(round_id.epoch == ledger.epoch && round_id.step == states[ledger.now].step,
            "step %" PRIu64 " was decided out of turn", round_id.step);
    bool finite = gradients_sum(crew, TRAINED_TENSORS, &sums);
    require(finite ? is_clipped_rightly(crew, &sums, skipped) : skipped,
            "step %" PRIu64 " has the wrong verdict or the wrong scales", round_id.step);
    struct passage *passage = add_outcome(ledger.now, round_id, crew);
    make_origin(passage, false);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        passage->nonces[rank] = crew->pledges[rank] ? crew->pledges[rank]->gradient.nonce : 0;
    passage->skipped = skipped;
    states[ledger.now].step++;
    if (!skipped) {
        passage->written = state_assigned(&sums) | 1U << BUFFER;
        update(&states[ledger.now], crew, &sums);
    }
    note(skipped ? SEEN_SKIP : SEEN_STEP);
    if (crew->count < world.setting.world_size)
        note(SEEN_SHORT_HANDED);
}

/* ---- Replacing weights */

static void assign(const struct crew *crew, struct round_id round_id)
{
    const struct pledge *lowest = crew->lowest;
    bool anew = round_id.epoch != ledger.epoch;
    if (anew) {
        require(ledger.now == 0 || world.rough, "the job was silently made anew");
        require(!vault_newest() || states[vault_state(vault_newest())].step == 0,
                "the job was silently made anew, though it has a checkpoint");
    } else {
        require(lowest->base != NO_STATE, "a trainer's join replaced the job's weights");
    }
    struct passage *passage = add_outcome(anew ? NO_STATE : ledger.now, round_id, crew);
    passage->written = lowest->selected;
    nonce_assign(lowest->nonce, lowest->selected, &states[ledger.now]);
    if (lowest->edits)
        ledger.edits_until = round_id.step + 2;
    else
        make_origin(passage, true);
    note(lowest->edits ? SEEN_EDIT : SEEN_ASSIGNMENT);
}

static void store(const struct crew *crew, struct round_id round_id)
{
    const struct pledge *pledge = crew->lowest;
    const struct passage *last = &passages[ledger.now];
    require(crew->count == 1 && round_id.epoch == ledger.epoch, "a store was decided out of turn");
    require(!pledge->digest || pledge->digest != last->digest, "a store was repeated");
    for (uint32_t rank = 0; pledge->unanimous && rank < world.setting.world_size; rank++)
        require(!(last->ranks >> rank & 1) || pledges_have_proposed(rank, pledge->digest),
                "a unanimous store was made without rank %u", rank);
    struct passage *passage = add_state(ledger.now, round_id);
    passage->stored = true;
    passage->digest = pledge->digest;
    struct state *state = &states[ledger.now];
    nonce_assign(pledge->nonce, pledge->selected, state);
    for (size_t i = 0; i < TENSORS; i++)
        if (pledge->dropped >> i & 1)
            state->arrays[i] &= ARRAYS_MOMENTS;
    ledger.edits_until = round_id.step + 2;
    note(pledge->unanimous ? SEEN_UNANIMOUS_STORE : SEEN_STORE);
    if (pledge->dropped)
        note(SEEN_DROP);
}

/* A tensor that the checkpoint lacks keeps the job's weights, if the shards still have those. */
static void keep_unsaved_weights(const struct state *before, struct state *state)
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

static void adopt_checkpoint(struct round_id round, struct round_id start)
{
    size_t saved = vault_state(ledger.load_checkpoint);
    if (saved == NO_STATE) {
        violate("checkpoint %" PRIu64 " was adopted, and never committed", ledger.load_checkpoint);
        return;
    }
    size_t before = ledger.now;
    bool is_held = round.epoch == ledger.epoch;
    bool same = state_same(&states[saved], &states[before]);
    /* A job that has not stepped goes with its trainers, though a save may yet get through. */
    bool was_abandoned = states[before].step == 0 && ledger.was_dropped_empty;
    require(same || was_abandoned || faults_may_lose_steps(),
            "a planned restart lost steps or stores: from %" PRIu64 " back to %" PRIu64,
            states[before].step, states[saved].step);
    vault_check_choice(ledger.load_checkpoint);
    note(same ? SEEN_RELOAD : SEEN_ROLLBACK);
    add_state(saved, start)->round++;
    if (is_held)
        keep_unsaved_weights(&states[before], &states[ledger.now]);
}

static void adopt(struct round_id round, uint64_t epoch)
{
    struct round_id start = {.epoch = epoch};
    if (ledger.load_checkpoint) {
        adopt_checkpoint(round, start);
        return;
    }
    struct crew crew = pledges_find_crew(round);
    bool by_member = crew.lowest && crew.lowest->nonce == ledger.load_nonce;
    note(by_member ? SEEN_LOAD : SEEN_RESTORE);
    require(world.rough || by_member, "a load took a state that was not the lowest rank's");
    make_origin(add_outcome(NO_STATE, start, by_member ? &crew : &(struct crew){0}), true);
    passages[ledger.now].replaces = by_member ? ledger.now - 1 : 0;
    nonce_state(ledger.load_nonce, &states[ledger.now]);
}

/* ---- Hearing the lead. It says each thing to several peers, and some things again. */

static bool is_known(struct round_id round_id)
{
    for (size_t i = ledger.now; i > 0; i--)
        if (round_id_equal(passages[i].round_id, round_id))
            return true;
    return false;
}

static void on_final(const struct crew *crew, struct round_id round_id,
                     const Wire__Decision *decision)
{
    if (!crew->lowest) {
        violate("a round was decided that nobody asked for");
    } else if (crew->lowest->goal == WIRE__GOAL__GOAL_ASSIGN) {
        assign(crew, round_id);
    } else if (crew->lowest->goal == WIRE__GOAL__GOAL_STORE) {
        store(crew, round_id);
    } else if (crew->lowest->goal == WIRE__GOAL__GOAL_REDUCE) {
        gradients_reduce(crew, round_id);
        size_t latest = gradients_latest_reduction();
        answers_add(gradients_reduction(latest)->calls, latest);
    } else {
        step(crew, round_id, decision->verdict == WIRE__DECISION__VERDICT__VERDICT_SKIP);
    }
}

static void on_decision(struct round_id round_id, const Wire__Decision *decision)
{
    bool is_final = decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY ||
                    decision->verdict == WIRE__DECISION__VERDICT__VERDICT_SKIP;
    size_t latest = gradients_latest_reduction();
    if (decision->passed_on) {
        note(decision->comparison ? SEEN_COMPARISON_PASSED_ON
             : decision->error    ? SEEN_ERROR_PASSED_ON
                                  : SEEN_NORM_PASSED_ON);
    } else if (decision->goal == WIRE__GOAL__GOAL_STORE && decision->present.len == 0) {
        note(is_final ? SEEN_STORE_SPARED : SEEN_STORE_DECLINED);
    } else if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_ALL_OUT) {
        if (is_known(round_id))
            return;
        struct passage *passage = add_state(ledger.now, round_id);
        passage->ranks = 0;
        passage->stored = false;
    } else if (!is_final) {
        struct crew crew = pledges_find_crew(round_id);
        answers_on(&crew, decision);
    } else if (!is_known(round_id) &&
               !(latest > 0 && round_id_equal(gradients_reduction(latest)->round_id, round_id))) {
        struct crew crew = pledges_find_crew(round_id);
        on_final(&crew, round_id, decision);
    }
}

static void on_plan(struct round_id round_id, const Wire__Ready *plan)
{
    if (plan->goal != WIRE__GOAL__GOAL_STEP)
        return;
    ledger.planned = round_id;
    for (size_t i = 0; i < TENSORS; i++)
        ledger.scales[i] = plan->n_scales > 0 ? plan->scales[i] : 1;
}

/* While edits are expected, a checkpoint that is due must wait until the next step is planned. */
static void on_save_begin(uint64_t step)
{
    const uint64_t *events = world.events;
    bool is_periodic = !events[SEEN_SAVE_CALL] && !events[FAULT_STOP] && !events[FAULT_STOP_ALL];
    if (world.rough || world.last_step || !is_periodic || step >= ledger.edits_until)
        return;
    note(SEEN_SAVE_AFTER_EDITS);
    require(ledger.planned.epoch == ledger.epoch && ledger.planned.step == step,
            "the checkpoint of step %" PRIu64 " did not wait for that step's edits", step);
}

void reference_on_lead(const Wire__Frame *frame)
{
    size_t before = ledger.now;
    if (frame->body_case == WIRE__FRAME__BODY_DECISION) {
        ledger.answers++;
        on_decision(frame_round_id(frame), frame->decision);
    } else if (frame->body_case == WIRE__FRAME__BODY_OPEN) {
        ledger.is_empty = frame->open->n_members == 0;
    } else if (frame->body_case == WIRE__FRAME__BODY_DROP && frame->epoch == ledger.epoch) {
        ledger.was_dropped_empty |= ledger.is_empty;
    } else if (frame->body_case == WIRE__FRAME__BODY_PLAN) {
        on_plan(frame_round_id(frame), frame->plan->ready);
    } else if (frame->body_case == WIRE__FRAME__BODY_STORAGE_REQUEST &&
               frame->storage_request->kind == WIRE__STORAGE_REQUEST__KIND__KIND_BEGIN) {
        on_save_begin(frame->storage_request->step);
    } else if (frame->body_case == WIRE__FRAME__BODY_LOAD && frame->load->id) {
        ledger.load_checkpoint = frame->load->checkpoint ? frame->load->checkpoint->id : 0;
        ledger.load_nonce = frame->load->record->steps[0];
    } else if (frame->body_case == WIRE__FRAME__BODY_COMMIT_LOAD && frame->epoch &&
               frame->commit_load->epoch != ledger.epoch) {
        adopt(frame_round_id(frame), frame->commit_load->epoch);
    }
    if (ledger.now != before)
        trace("reference", "state %zu, of step %" PRIu64, ledger.now, states[ledger.now].step);
}
