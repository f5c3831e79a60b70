#include "tests/simulator/reference.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "tests/simulator/cast.h"

enum {
    MAX_STATES = 1024,
    /* Enough that a trainer which was put out cannot crowd out the pledge of its successor. */
    KEPT_PLEDGES = 8,
};

static struct {
    size_t now;
    uint64_t epoch;
    uint64_t load_checkpoint; /* these two are of the last Load */
    uint64_t load_nonce;
    struct {
        struct stamp stamp;
        struct pledge pledge;
    } pledges[RANKS][KEPT_PLEDGES];
    size_t pledge_counts[RANKS];
} ledger;

static struct state states[MAX_STATES];
static struct passage passages[MAX_STATES];

/* The trainers that are working in a round. */
struct crew {
    const struct pledge *pledges[RANKS];
    const struct pledge *lowest;
    uint32_t count;
};

void reference_begin(void)
{
    memset(&ledger, 0, sizeof ledger);
    state_clear(&states[0]);
    passages[0] = (struct passage){.parent = NO_STATE};
}

size_t reference_now(void)
{
    return ledger.now;
}

const struct state *reference_state(size_t index)
{
    return &states[index];
}

const struct passage *reference_passage(size_t index)
{
    return &passages[index];
}

size_t reference_find_weights(const struct state *state, bool buffer, size_t since)
{
    for (size_t i = ledger.now; i >= since && i > 0; i--)
        if (state_same_weights(state, &states[i], buffer))
            return i;
    return NO_STATE;
}

size_t reference_find(const struct state *state, size_t since)
{
    for (size_t i = ledger.now; i >= since && i > 0; i--)
        if (state_same(state, &states[i]))
            return i;
    return NO_STATE;
}

/* The new state starts as a copy of its parent. */
static struct state *add_state(size_t parent, struct stamp stamp)
{
    require(ledger.now + 1 < MAX_STATES, "no progress for some rank in %d rounds", MAX_STATES);
    ledger.now += ledger.now + 1 < MAX_STATES;
    passages[ledger.now] = (struct passage){.parent = parent, .stamp = stamp};
    state_copy(&states[ledger.now], &states[parent == NO_STATE ? 0 : parent]);
    ledger.epoch = stamp.epoch;
    return &states[ledger.now];
}

/* ---- Pledges */

/* A norm is exact on whole numbers. Elsewhere tenths make the order of the sum show. */
bool pledge_gradient(const struct pledge *pledge, size_t tensor, float *gradient)
{
    uint64_t bits = mix(pledge->nonce);
    if (tensor == BUFFER || (tensor == RARE && bits & 1))
        return false;
    nonce_fill(pledge->nonce, tensor, 1, gradient);
    for (size_t i = 0, count = tensor_elements(tensor); !pledge->max_norm && i < count; i++)
        gradient[i] *= 0.1F;
    if ((bits >> 8) % (16 * world.setting.variety) == tensor)
        gradient[0] = INFINITY;
    return true;
}

void reference_hear_pledge(uint32_t rank, struct stamp stamp, const struct pledge *pledge)
{
    size_t slot = ledger.pledge_counts[rank]++ % KEPT_PLEDGES;
    ledger.pledges[rank][slot].stamp = stamp;
    ledger.pledges[rank][slot].pledge = *pledge;
}

static const struct pledge *find_pledge(uint32_t rank, struct stamp stamp)
{
    for (size_t age = 1; age <= KEPT_PLEDGES && age <= ledger.pledge_counts[rank]; age++) {
        size_t slot = (ledger.pledge_counts[rank] - age) % KEPT_PLEDGES;
        if (stamp_equal(ledger.pledges[rank][slot].stamp, stamp))
            return &ledger.pledges[rank][slot].pledge;
    }
    return NULL;
}

static struct crew find_crew(struct stamp stamp)
{
    struct crew crew = {0};
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        const struct pledge *pledge = find_pledge(rank, stamp);
        if (!pledge || pledge->goal == WIRE__GOAL__GOAL_SIT_OUT)
            continue;
        crew.pledges[rank] = pledge;
        crew.lowest = crew.lowest ? crew.lowest : pledge;
        crew.count++;
    }
    return crew;
}

/* ---- Steps */

/* Leaves the sums as the weights of `sums`, whose `arrays` says which tensors have one. Returns
 * whether all are finite. */
static bool sum_gradients(const struct crew *crew, struct state *sums)
{
    bool finite = true;
    state_clear(sums);
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        for (size_t i = 0; crew->pledges[rank] && i < TENSORS; i++) {
            float *gradient = state_array(sums, i, 1);
            float *sum = state_array(sums, i, 0);
            if (!pledge_gradient(crew->pledges[rank], i, gradient))
                continue;
            sums->arrays[i] = 1;
            finite &= isfinite(gradient[0]) != 0;
            for (size_t k = 0, count = tensor_elements(i); k < count; k++)
                sum[k] += gradient[k];
        }
    }
    return finite;
}

static double mean_norm(const struct crew *crew, const struct state *sums)
{
    double type = crew->lowest->norm_type;
    double total = 0;
    for (const float *sum = sums->values; sum < state_array(sums, BUFFER, 0); sum++) {
        double size = fabsf(*sum);
        total = type == 1 ? total + size : type == 2 ? total + size * size : fmax(total, size);
    }
    return 1.0 / crew->count * (type == 2 ? sqrt(total) : total);
}

static void update(struct state *state, const struct crew *crew, const struct state *sums)
{
    double scale = 1.0 / crew->count;
    if (crew->lowest->max_norm)
        scale *= fmin(1, crew->lowest->max_norm / (mean_norm(crew, sums) + 1e-6));
    for (size_t i = 0; i < TENSORS; i++) {
        if (!sums->arrays[i])
            continue;
        const float *sum = state_array(sums, i, 0);
        float *weights = state_array(state, i, 0);
        float *moments = state_array(state, i, 1);
        bool started = state->arrays[i] & ARRAYS_MOMENTS;
        for (size_t k = 0, count = tensor_elements(i); k < count; k++) {
            float change = (float)scale * sum[k];
            if (world.setting.momentum)
                change = moments[k] = started ? 0.5F * moments[k] + change : change;
            weights[k] -= crew->lowest->rate * change;
        }
        state->steps[i]++;
        state->arrays[i] |= world.setting.momentum ? 2 : 0;
    }
    nonce_fill(crew->lowest->nonce, BUFFER, 0, state_array(state, BUFFER, 0));
}

static void check_gradient_is_fresh(uint32_t rank, const struct pledge *pledge)
{
    require(pledge->goal == WIRE__GOAL__GOAL_STEP, "rank %u did not ask for the step", rank);
    require(pledge->base != NO_STATE &&
                state_same_weights(&states[pledge->base], &states[ledger.now], false),
            "a step took a gradient that rank %u made from other weights", rank);
    for (size_t i = ledger.now; i != NO_STATE; i = passages[i].parent)
        require(passages[i].nonces[rank] != pledge->nonce,
                "a gradient of rank %u's was applied twice", rank);
}

static void step(const struct crew *crew, struct stamp stamp, bool skipped)
{
    static struct state sums;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (crew->pledges[rank])
            check_gradient_is_fresh(rank, crew->pledges[rank]);
    require(stamp.epoch == ledger.epoch && stamp.step == states[ledger.now].step,
            "step %" PRIu64 " was decided out of turn", stamp.step);
    require(sum_gradients(crew, &sums) != skipped, "step %" PRIu64 " has the wrong verdict",
            stamp.step);
    struct state *state = add_state(ledger.now, stamp);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        passages[ledger.now].nonces[rank] = crew->pledges[rank] ? crew->pledges[rank]->nonce : 0;
    passages[ledger.now].skipped = skipped;
    state->step++;
    if (!skipped)
        update(state, crew, &sums);
    note(skipped ? SEEN_SKIP : SEEN_STEP);
    if (crew->count < world.setting.world_size)
        note(SEEN_SHORT_HANDED);
}

static void measure(const struct crew *crew, double norm)
{
    static struct state sums;
    note(SEEN_CLIP);
    if (sum_gradients(crew, &sums))
        require(norm == mean_norm(crew, &sums), "a clip found a norm of %g, not %g", norm,
                mean_norm(crew, &sums));
}

/* ---- Replacing the state */

static void assign(const struct crew *crew, struct stamp stamp)
{
    bool anew = stamp.epoch != ledger.epoch;
    if (anew) {
        require(ledger.now == 0 || world.rough, "the job was silently made anew");
        require(!vault_newest() || states[vault_state(vault_newest())].step == 0,
                "the job was silently made anew, though it has a checkpoint");
    } else {
        require(crew->lowest->base != NO_STATE, "a trainer's join replaced the job's weights");
    }
    struct state *state = add_state(anew ? NO_STATE : ledger.now, stamp);
    passages[ledger.now].replaced = true;
    for (size_t i = 0; i < TENSORS; i++) {
        nonce_fill(crew->lowest->nonce, i, 0, state_array(state, i, 0));
        state->arrays[i] |= ARRAYS_WEIGHTS;
    }
    note(SEEN_ASSIGNMENT);
}

static void adopt_checkpoint(struct stamp start)
{
    size_t saved = vault_state(ledger.load_checkpoint);
    if (saved == NO_STATE) {
        violate("checkpoint %" PRIu64 " was adopted, and never committed", ledger.load_checkpoint);
        return;
    }
    bool same = state_same(&states[saved], &states[ledger.now]);
    require(same || faults_may_lose_steps(),
            "a planned restart lost steps: from %" PRIu64 " back to %" PRIu64,
            states[ledger.now].step, states[saved].step);
    require(ledger.load_checkpoint >= vault_newest() || world.events[FAULT_RESTORE_CHECKPOINT],
            "the job went back to a checkpoint that is not the newest");
    note(same ? SEEN_RELOAD : SEEN_ROLLBACK);
    add_state(saved, start);
    passages[ledger.now].replaced = passages[saved].replaced;
}

static void adopt(struct stamp round, uint64_t epoch)
{
    struct stamp start = {.epoch = epoch};
    if (ledger.load_checkpoint) {
        adopt_checkpoint(start);
        return;
    }
    const struct pledge *lowest = find_crew(round).lowest;
    note(lowest && lowest->nonce == ledger.load_nonce ? SEEN_LOAD : SEEN_RESTORE);
    require(world.rough || (lowest && lowest->nonce == ledger.load_nonce),
            "a load took a state that was not the lowest rank's");
    nonce_state(ledger.load_nonce, add_state(NO_STATE, start));
    passages[ledger.now].replaced = true;
}

/* ---- Hearing the lead. It says each thing to several peers, and some things again. */

static bool is_known(struct stamp stamp)
{
    for (size_t i = ledger.now; i > 0; i--)
        if (stamp_equal(passages[i].stamp, stamp))
            return true;
    return false;
}

static void hear_decision(struct stamp stamp, const Wire__Decision *decision)
{
    if (decision->verdict > WIRE__DECISION__VERDICT__VERDICT_SKIP || is_known(stamp))
        return;
    struct crew crew = find_crew(stamp);
    if (!crew.lowest)
        violate("a round was decided that nobody asked for");
    else if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_MEASURED)
        measure(&crew, decision->norm);
    else if (crew.lowest->goal == WIRE__GOAL__GOAL_ASSIGN)
        assign(&crew, stamp);
    else
        step(&crew, stamp, decision->verdict == WIRE__DECISION__VERDICT__VERDICT_SKIP);
}

void reference_hear_lead(const Wire__Frame *frame)
{
    size_t before = ledger.now;
    if (frame->body_case == WIRE__FRAME__BODY_DECISION) {
        hear_decision(frame_stamp(frame), frame->decision);
    } else if (frame->body_case == WIRE__FRAME__BODY_LOAD && frame->load->id) {
        ledger.load_checkpoint = frame->load->checkpoint;
        ledger.load_nonce = frame->load->record->steps[0];
    } else if (frame->body_case == WIRE__FRAME__BODY_ADOPT && frame->epoch &&
               frame->adopt->epoch != ledger.epoch) {
        adopt(frame_stamp(frame), frame->adopt->epoch);
    }
    if (ledger.now != before)
        trace("reference", "state %zu, of step %" PRIu64, ledger.now, states[ledger.now].step);
}
