#include "server/core/shard/round.h"

#include <stdlib.h>
#include <string.h>

static const Wire__Ready *plan_of(const struct round *round)
{
    return message_frame(round->plan)->plan->ready;
}

static void enter(struct round *round, enum round_phase phase)
{
    round->phase = phase;
    round->queued = 0;
    round->applied = 0;
    if (phase == ROUND_GATHERING) {
        message_free(round->plan);
        round->plan = NULL;
        free(round->survey);
        round->survey = NULL;
    }
}

static void restart(struct round *round, struct stamp stamp)
{
    enter(round, ROUND_GATHERING);
    round->stamp = stamp;
    round->overflow = false;
    bet_end(round);
    memset(round->summed, 0, round_share(round)->piece_count * sizeof *round->summed);
    memset(round->norms, 0, sizeof round->norms);
    memset(round->measured, 0, sizeof round->measured);
    for (size_t i = 0; i < round->count; i++) {
        round->contributions[i].buckets = 0;
        round->contributions[i].early = 0;
        round->contributions[i].bets = round->contributions[i].begun = false;
        round->contributions[i].nonfinite = false;
    }
}

bool round_init(struct round *round, struct store *store, struct batch *batch,
                struct status *status)
{
    *round = (struct round){.store = store, .batch = batch};
    round->summed = calloc(store->share.piece_count + 1, sizeof *round->summed);
    round->steps = calloc(store->model.count, sizeof *round->steps);
    round->changed = calloc(round_set_bytes(round), 1);
    return (round->summed && round->steps && round->changed) || fail_memory(status);
}

void round_free(struct round *round)
{
    bet_end(round);
    message_free(round->plan);
    free(round->survey);
    free(round->contributions);
    free(round->changed);
    free(round->steps);
    free(round->summed);
}

bool round_seat(struct round *round, struct stamp stamp, struct seat *const *seats, size_t count,
                struct status *status)
{
    struct contribution *contributions =
        calloc(count + 1, sizeof *contributions + round_set_bytes(round));
    if (!contributions)
        return fail_memory(status);
    uint8_t *sets = (uint8_t *)(contributions + count);
    for (size_t i = 0; i < count; i++)
        contributions[i] =
            (struct contribution){.seat = seats[i], .present = sets + i * round_set_bytes(round)};
    free(round->contributions);
    round->contributions = contributions;
    round->count = count;
    restart(round, stamp);
    return true;
}

/* ---- Voting */

bool round_set_plan(struct round *round, struct message *message, struct status *status)
{
    if (round->plan || round->count == 0)
        return fail_unexpected(status, message_frame(message), "out of turn");
    if (!plan_check(message_frame(message)->plan->ready, &round->store->model, round->store->rule,
                    status))
        return false;
    round->plan = message;
    /* With no memory for one, the vote simply has none. */
    if (message_frame(message)->plan->survey)
        round->survey = calloc(round->store->model.count, sizeof *round->survey);
    round->surveyed = !round->survey;
    return true;
}

static bool is_pushed(const struct round *round, const struct piece *piece)
{
    for (size_t i = 0; i < round->count; i++) {
        struct cargo cargo = round_cargo(round, i);
        if (cargo_has(&cargo, piece))
            return true;
    }
    return false;
}

/* Fails if the trainers told the lead one thing and this shard another. */
static bool check_pushes(const struct round *round, struct status *status)
{
    const Wire__Ready *plan = plan_of(round);
    const struct share *share = round_share(round);
    bool agree = true;
    for (const struct piece *piece = share->pieces; piece < share->pieces + share->piece_count;
         piece++)
        agree &= is_pushed(round, piece) == bits_has(plan->present.data, piece->tensor);
    for (size_t i = 0; i < round->count; i++)
        agree &= round->contributions[i].seat->sitting_out ||
                 round->contributions[i].assign == (plan->goal == WIRE__GOAL__GOAL_ASSIGN);
    if (agree || share->bucket_count == 0)
        return true;
    return fail(
        status, CODE_INVALID,
        "the tensors pushed are not those announced to the lead; Push and Ready must agree");
}

static bool reserve(const struct round *round, struct status *status)
{
    struct store *store = round->store;
    uint8_t arrays[MAX_TENSORS];
    for (size_t i = 0; i < store->model.count; i++)
        arrays[i] = plan_arrays(plan_of(round), &store->model, store->rule, i);
    return store_reserve(store, arrays, status);
}

static void add_squares(const struct round *round, Wire__Vote *vote)
{
    size_t count = round->store->model.count;
    vote->squares = message_allocate(round->plan, count * sizeof *vote->squares);
    for (; vote->squares && vote->n_squares < count; vote->n_squares++) {
        double norm = norm_value(&round->survey[vote->n_squares], NORM_2);
        vote->squares[vote->n_squares] = norm * norm;
    }
}

static void vote(struct round *round, struct link *lead, const struct status *refusal)
{
    uint32_t ranks[MAX_TRAINERS];
    Wire__Norm norms[MAX_CLIPS];
    Wire__Norm *list[MAX_CLIPS];
    Wire__Error error;
    Wire__Vote vote = WIRE__VOTE__INIT;
    vote.bytes = round->store->bytes;
    vote.nonfinite_ranks = ranks;
    vote.norms = list;
    vote.overflow = !refusal && round->overflow;
    if (refusal) {
        error = error_from_status(refusal);
        vote.error = &error;
    }
    for (size_t i = 0; !refusal && i < round->count; i++)
        if (round->contributions[i].nonfinite)
            ranks[vote.n_nonfinite_ranks++] = round->contributions[i].seat->rank;
    for (size_t i = 0; !refusal && i < plan_of(round)->n_clips; i++) {
        norms[i] = (Wire__Norm)WIRE__NORM__INIT;
        norms[i].words = round->norms[plan_norm_kind(plan_of(round), i)].words;
        norms[i].n_words = NORM_WORDS;
        list[vote.n_norms++] = &norms[i];
    }
    if (!refusal && round->survey)
        add_squares(round, &vote);
    frame_send(lead, round->stamp, &vote.base, NULL);
    bool binding = !refusal && plan_of(round)->goal != WIRE__GOAL__GOAL_MEASURE;
    enter(round, binding ? ROUND_VOTED : ROUND_GATHERING);
}

/* Where the next slice of device work ends. */
static size_t slice_end(const struct round *round)
{
    const struct share *share = round_share(round);
    size_t end = round->queued;
    for (uint64_t elements = 0;
         end < share->bucket_count && elements < round->store->device->slice_elements; end++)
        for (size_t i = share->buckets[end]; i < share->buckets[end + 1]; i++)
            if (bits_has(plan_of(round)->present.data, share->pieces[i].tensor))
                elements += share->pieces[i].count;
    return end;
}

/* Into one of the round's norms or, `by_tensor`, into its survey. Returns whether it was the last.
 */
static bool measure_slice(struct round *round, enum norm_kind kind, bool by_tensor)
{
    const struct share *share = round_share(round);
    size_t end = slice_end(round);
    batch_begin(round->batch, (struct operation){OPERATION_MEASURE, kind, &round->norms[kind], 0});
    for (size_t i = share->buckets[round->queued]; i < share->buckets[end]; i++) {
        const struct piece *piece = &share->pieces[i];
        if (!bits_has(plan_of(round)->present.data, piece->tensor) ||
            round_is_buffer(round, piece->tensor))
            continue;
        if (by_tensor && round->batch->operation.norm != &round->survey[piece->tensor]) {
            batch_end(round->batch);
            batch_begin(round->batch, (struct operation){OPERATION_MEASURE, kind,
                                                         &round->survey[piece->tensor], 0});
        }
        batch_add(round->batch, piece->count);
        round_add_sources(round, piece, 0, round->count);
    }
    round->mark = batch_end(round->batch);
    round->queued = end == share->bucket_count ? 0 : end;
    return end == share->bucket_count;
}

static void measure_or_vote(struct round *round, struct link *lead)
{
    for (size_t i = 0; i < plan_of(round)->n_clips; i++) {
        enum norm_kind kind = plan_norm_kind(plan_of(round), i);
        if (!round->measured[kind]) {
            round->measured[kind] = measure_slice(round, kind, false);
            return;
        }
    }
    if (round->surveyed)
        vote(round, lead, NULL);
    else
        round->surveyed = measure_slice(round, NORM_2, true);
}

/* ---- Applying */

void round_prepare_steps(struct round *round, const Wire__Ready *plan)
{
    const struct store *store = round->store;
    for (size_t i = 0; i < store->model.count; i++) {
        const double *options = plan_options(plan, &store->model, i);
        if (options && store->slots[i].elements > 0)
            rule_prepare(store->rule, options, tallies_history(&store->tallies, i),
                         &round->steps[i]);
    }
}

static void begin_applying(struct round *round, float scale)
{
    struct store *store = round->store;
    const Wire__Ready *plan = plan_of(round);
    bool won = bet_is_won(round, plan, scale);
    bet_end(round);
    round_prepare_steps(round, plan);
    plan_record(plan, &store->model, store->rule, &store->tallies);
    memcpy(round->changed, plan->present.data, plan->present.len);
    for (size_t i = 0; i < round->count; i++) {
        const struct contribution *contribution = &round->contributions[i];
        seat_owe(contribution->seat,
                 (struct feed){.stamp = round->stamp,
                               .present = round->changed,
                               .carried = contribution->carried,
                               .in_region = true},
                 won ? contribution->early : 0);
    }
    round->scale = scale;
    enter(round, ROUND_APPLYING);
}

bool round_decide(struct round *round, const Wire__Decision *decision, struct status *status)
{
    if (round->phase != ROUND_VOTED)
        return fail(status, CODE_INTERNAL, "the lead decided a round before this shard voted");
    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY)
        begin_applying(round, decision->scale);
    else
        restart(round, stamp_after(round->stamp, plan_of(round)->goal));
    return true;
}

/* Gives the batch's newest task each region that awaits the piece's new weights. */
static void add_sinks(struct round *round, const struct piece *piece)
{
    for (size_t i = 0; i < round->count; i++) {
        const struct seat *seat = round->contributions[i].seat;
        struct cargo cargo = {.share = round_share(round),
                              .carried = round->contributions[i].carried};
        if (seat->region && cargo_has(&cargo, piece))
            batch_sink(round->batch, seat_weights(seat, piece));
    }
}

/* Queues the slice's updates or, as a call of their own, its assignments. */
static void apply_slice(struct round *round, size_t end, bool updates)
{
    const struct share *share = round_share(round);
    batch_begin(round->batch, (struct operation){updates ? OPERATION_UPDATE : OPERATION_COMBINE,
                                                 .scale = round->scale});
    for (size_t i = share->buckets[round->queued]; i < share->buckets[end]; i++) {
        const struct piece *piece = &share->pieces[i];
        bool stepped = plan_options(plan_of(round), share->model, piece->tensor) != NULL;
        if (!bits_has(round->changed, piece->tensor) || stepped != updates)
            continue;
        struct task *task = batch_add(round->batch, piece->count);
        round_add_sources(round, piece, 0, round->count);
        if (updates) {
            task->step = &round->steps[piece->tensor];
            task->weights = store_master(round->store, piece).data;
            for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++)
                task->moments[moment] = store_moment(round->store, piece, moment).data;
        } else {
            batch_sink(round->batch, store_master(round->store, piece));
        }
        add_sinks(round, piece);
    }
    round->mark = batch_end(round->batch);
}

static void apply_or_finish(struct round *round)
{
    /* Pausing after each slice lets its weights leave before the next is begun. */
    if (round->applied < round->queued) {
        round->applied = round->queued;
    } else {
        size_t end = slice_end(round);
        apply_slice(round, end, true);
        apply_slice(round, end, false);
        round->queued = end;
    }
    if (round->applied == round_share(round)->bucket_count)
        restart(round, stamp_after(round->stamp, plan_of(round)->goal));
}

bool round_advance(struct round *round, struct link *lead, bool *active, struct status *status)
{
    if (round->phase == ROUND_GATHERING && round->plan &&
        round_summed(round, round->count) == round_share(round)->bucket_count) {
        struct status refusal;
        if (check_pushes(round, &refusal) && reserve(round, &refusal))
            enter(round, ROUND_MEASURING);
        else
            vote(round, lead, &refusal);
        *active = true;
    }
    if (!round_is_busy(round))
        return true;
    *active = true;
    struct device *device = round->store->device;
    enum device_progress progress = device->ops->progress(device, round->mark, false, status);
    if (progress == DEVICE_REACHED && round->phase == ROUND_MEASURING)
        measure_or_vote(round, lead);
    else if (progress == DEVICE_REACHED)
        apply_or_finish(round);
    return progress != DEVICE_BROKEN;
}
