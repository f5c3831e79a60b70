#include "server/shard/round.h"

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
        free(round->tensor_norms);
        round->tensor_norms = NULL;
    }
}

static void restart(struct round *round, struct round_id round_id)
{
    enter(round, ROUND_GATHERING);
    round->round_id = round_id;
    round->overflow = false;
    early_weights_end(round);
    memset(round->summed, 0, round_layout(round)->range_count * sizeof *round->summed);
    for (size_t i = 0; i < round->count; i++) {
        bool absent = round->contributions[i].session->absent;
        round->contributions[i].buckets = absent ? round_layout(round)->bucket_count : 0;
        round->contributions[i].early = 0;
        round->contributions[i].bets = round->contributions[i].begun = false;
        round->contributions[i].nonfinite = false;
    }
}

bool round_init(struct round *round, struct param_store *params, struct batch *batch,
                struct status *status)
{
    *round = (struct round){.params = params, .batch = batch};
    round->summed = calloc(params->layout.range_count + 1, sizeof *round->summed);
    round->steps = calloc(params->model.count, sizeof *round->steps);
    round->changed = calloc(round_set_bytes(round), 1);
    return (round->summed && round->steps && round->changed) || fail_memory(status);
}

void round_free(struct round *round)
{
    early_weights_end(round);
    message_free(round->plan);
    free(round->tensor_norms);
    free(round->contributions);
    free(round->changed);
    free(round->steps);
    free(round->summed);
}

bool round_session(struct round *round, struct round_id round_id, struct session *const *sessions,
                   size_t count, struct status *status)
{
    struct contribution *contributions =
        calloc(count + 1, sizeof *contributions + round_set_bytes(round));
    if (!contributions)
        return fail_memory(status);
    uint8_t *sets = (uint8_t *)(contributions + count);
    for (size_t i = 0; i < count; i++)
        contributions[i] = (struct contribution){.session = sessions[i],
                                                 .present = sets + i * round_set_bytes(round)};
    free(round->contributions);
    round->contributions = contributions;
    round->count = count;
    restart(round, round_id);
    return true;
}

/* Whether any member has yet to get what an earlier round sent it. */
static bool is_sending(const struct round *round)
{
    for (size_t i = 0; i < round->count; i++)
        if (session_is_owed(round->contributions[i].session))
            return true;
    return param_store_is_lent(round->params);
}

bool round_is_sending_mean(const struct round *round)
{
    return round->sent_mean && is_sending(round);
}

float round_factor(const struct round *round, double scale)
{
    size_t working = 0;
    for (size_t i = 0; i < round->count; i++)
        working += !round->contributions[i].session->sitting_out;
    return (float)(1.0 / (double)working * scale);
}

/* ---- Voting */

bool round_set_plan(struct round *round, struct message *message, struct status *status)
{
    if (round->plan || round->count == 0)
        return fail_unexpected(status, message_frame(message), "out of turn");
    if (!plan_check(message_frame(message)->plan->ready, &round->params->model, round->params->rule,
                    status))
        return false;
    round->plan = message;
    /* With no memory for one, the vote simply has none. */
    if (message_frame(message)->plan->tensor_norms)
        round->tensor_norms = calloc(round->params->model.count, sizeof *round->tensor_norms);
    round->tensor_norms_measured = !round->tensor_norms;
    round->measured = plan_of(round)->goal != WIRE__GOAL__GOAL_MEASURE;
    round->norm = (struct norm){0};
    return true;
}

static bool is_pushed(const struct round *round, const struct tensor_range *range)
{
    for (size_t i = 0; i < round->count; i++) {
        struct payload_layout payload_layout = round_payload_layout(round, i);
        if (payload_layout_has(&payload_layout, range))
            return true;
    }
    return false;
}

/* Fails if the trainers told the lead one thing and this shard another. */
static bool check_pushes(const struct round *round, struct status *status)
{
    const Wire__Ready *plan = plan_of(round);
    const struct shard_layout *layout = round_layout(round);
    bool agree = true;
    for (const struct tensor_range *range = layout->ranges;
         range < layout->ranges + layout->range_count; range++)
        agree &= is_pushed(round, range) == bits_has(plan->present.data, range->tensor);
    for (size_t i = 0; i < round->count; i++)
        agree &= round->contributions[i].session->sitting_out ||
                 round->contributions[i].session->absent ||
                 round->contributions[i].assign == goal_assigns(plan->goal);
    if (agree || layout->bucket_count == 0)
        return true;
    return fail(
        status, CODE_INVALID,
        "the tensors pushed are not those announced to the lead; Push and Ready must agree");
}

static bool reserve(const struct round *round, struct status *status)
{
    struct param_store *params = round->params;
    if (plan_of(round)->goal == WIRE__GOAL__GOAL_REDUCE)
        return param_store_reserve_sums(params, status);
    uint8_t arrays[MAX_TENSORS];
    for (size_t i = 0; i < params->model.count; i++)
        arrays[i] = plan_arrays(plan_of(round), &params->model, params->rule, i);
    return param_store_reserve(params, arrays, status);
}

static void add_squares(const struct round *round, Wire__Vote *vote)
{
    size_t count = round->params->model.count;
    vote->squares = message_allocate(round->plan, count * sizeof *vote->squares);
    for (; vote->squares && vote->n_squares < count; vote->n_squares++) {
        double norm = norm_value(&round->tensor_norms[vote->n_squares], NORM_2);
        vote->squares[vote->n_squares] = norm * norm;
    }
}

static void vote(struct round *round, struct link *lead, const struct status *refusal)
{
    uint32_t ranks[MAX_TRAINERS];
    Wire__Norm norm = WIRE__NORM__INIT;
    Wire__Error error;
    Wire__Vote vote = WIRE__VOTE__INIT;
    vote.bytes = round->params->bytes;
    vote.nonfinite_ranks = ranks;
    vote.overflow = !refusal && round->overflow;
    if (refusal) {
        error = error_from_status(refusal);
        vote.error = &error;
    }
    for (size_t i = 0; !refusal && i < round->count; i++)
        if (round->contributions[i].nonfinite)
            ranks[vote.n_nonfinite_ranks++] = round->contributions[i].session->rank;
    if (!refusal && plan_of(round)->goal == WIRE__GOAL__GOAL_MEASURE) {
        norm.words = round->norm.words;
        norm.n_words = NORM_WORDS;
        vote.norm = &norm;
    }
    if (!refusal && round->tensor_norms)
        add_squares(round, &vote);
    frame_send(lead, round->round_id, &vote.base, NULL);
    bool binding = !refusal && plan_of(round)->goal != WIRE__GOAL__GOAL_MEASURE;
    enter(round, binding ? ROUND_VOTED : ROUND_GATHERING);
}

/* Where the next slice of device work on these tensors ends. */
static size_t slice_end(const struct round *round, const uint8_t *tensors)
{
    const struct shard_layout *layout = round_layout(round);
    size_t end = round->queued;
    for (uint64_t elements = 0;
         end < layout->bucket_count && elements < round->params->device->slice_elements; end++)
        for (size_t i = layout->buckets[end]; i < layout->buckets[end + 1]; i++)
            if (bits_has(tensors, layout->ranges[i].tensor))
                elements += layout->ranges[i].count;
    return end;
}

/* Into the round's norm or, `by_tensor`, into its survey. Returns whether it was the last. */
static bool measure_slice(struct round *round, const uint8_t *tensors, enum norm_kind kind,
                          bool by_tensor)
{
    const struct shard_layout *layout = round_layout(round);
    size_t end = slice_end(round, tensors);
    batch_begin(round->batch, (struct operation){OPERATION_MEASURE, kind, &round->norm, 0});
    for (size_t i = layout->buckets[round->queued]; i < layout->buckets[end]; i++) {
        const struct tensor_range *range = &layout->ranges[i];
        if (!bits_has(plan_of(round)->present.data, range->tensor) ||
            !bits_has(tensors, range->tensor) || round_is_buffer(round, range->tensor))
            continue;
        if (by_tensor && round->batch->operation.norm != &round->tensor_norms[range->tensor]) {
            batch_end(round->batch);
            batch_begin(round->batch, (struct operation){OPERATION_MEASURE, kind,
                                                         &round->tensor_norms[range->tensor], 0});
        }
        batch_add(round->batch, range->count);
        round_add_sources(round, range, 0, round->count);
    }
    round->mark = batch_end(round->batch);
    round->queued = end == layout->bucket_count ? 0 : end;
    return end == layout->bucket_count;
}

static void measure_or_vote(struct round *round, struct link *lead)
{
    const Wire__Ready *plan = plan_of(round);
    if (!round->measured)
        round->measured = measure_slice(round, plan->selected.data, plan_norm_kind(plan), false);
    else if (!round->tensor_norms_measured)
        round->tensor_norms_measured = measure_slice(round, plan->present.data, NORM_2, true);
    else
        vote(round, lead, NULL);
}

/* ---- Applying */

void round_prepare_steps(struct round *round, const Wire__Ready *plan)
{
    const struct param_store *params = round->params;
    for (size_t i = 0; i < params->model.count; i++) {
        const double *options = plan_options(plan, &params->model, i);
        if (options && params->slots[i].elements > 0)
            rule_prepare(params->rule, options, tensor_counters_history(&params->counters, i),
                         &round->steps[i]);
    }
}

/* A store is answered to its sender alone, and a reduce only to those that pushed. */
static bool is_answered(const struct round *round, const struct session *session)
{
    return !session->absent &&
           !(session->sitting_out && plan_of(round)->goal == WIRE__GOAL__GOAL_REDUCE);
}

static void begin_applying(struct round *round)
{
    /* A store's answer has no tensors. It tells the sender that its region has been read. */
    static const uint8_t none[MAX_TENSORS / 8];
    struct param_store *params = round->params;
    const Wire__Ready *plan = plan_of(round);
    bool won = early_weights_match_plan(round, plan);
    round->sent_mean = plan->goal == WIRE__GOAL__GOAL_REDUCE;
    early_weights_end(round);
    round_prepare_steps(round, plan);
    plan_record(plan, &params->model, params->rule, &params->counters);
    memcpy(round->changed, plan->present.data, plan->present.len);
    for (size_t i = 0; i < round->count; i++) {
        const struct contribution *contribution = &round->contributions[i];
        if (!is_answered(round, contribution->session))
            continue;
        session_owe(contribution->session,
                    (struct weight_cursor){
                        .round_id = round->round_id,
                        .present = plan->goal == WIRE__GOAL__GOAL_STORE ? none : round->changed,
                        .carried = contribution->carried,
                        .in_region = !round->sent_mean,
                        .mean = round->sent_mean},
                    won ? contribution->early : 0);
    }
    enter(round, ROUND_APPLYING);
}

bool round_decide(struct round *round, const Wire__Decision *decision, struct status *status)
{
    if (round->phase != ROUND_VOTED)
        return fail(status, CODE_INTERNAL, "the lead decided a round before this shard voted");
    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY)
        begin_applying(round);
    else
        restart(round, round_id_after(round->round_id, plan_of(round)->goal));
    return true;
}

/* Gives the batch's newest task each region that awaits the piece's new weights. */
static void add_sinks(struct round *round, const struct tensor_range *range)
{
    if (plan_of(round)->goal == WIRE__GOAL__GOAL_STORE)
        return;
    for (size_t i = 0; i < round->count; i++) {
        const struct session *session = round->contributions[i].session;
        struct payload_layout payload_layout = {.layout = round_layout(round),
                                                .carried = round->contributions[i].carried};
        if (session->region && payload_layout_has(&payload_layout, range))
            batch_sink(round->batch, session_weights(session, range));
    }
}

/* Queues the slice's updates. A call to the device has one scale, so a new scale starts another. */
static void update_slice(struct round *round, size_t end)
{
    const struct shard_layout *layout = round_layout(round);
    const Wire__Ready *plan = plan_of(round);
    double scale = 1;
    batch_begin(round->batch,
                (struct operation){OPERATION_UPDATE, .scale = round_factor(round, scale)});
    for (size_t i = layout->buckets[round->queued]; i < layout->buckets[end]; i++) {
        const struct tensor_range *range = &layout->ranges[i];
        if (!plan_options(plan, layout->model, range->tensor))
            continue;
        if (plan_scale(plan, range->tensor) != scale) {
            scale = plan_scale(plan, range->tensor);
            batch_end(round->batch);
            batch_begin(round->batch,
                        (struct operation){OPERATION_UPDATE, .scale = round_factor(round, scale)});
        }
        struct task *task = batch_add(round->batch, range->count);
        round_add_sources(round, range, 0, round->count);
        task->step = &round->steps[range->tensor];
        task->weights = param_store_master(round->params, range).data;
        for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++)
            task->moments[moment] = param_store_moment(round->params, range, moment).data;
        add_sinks(round, range);
    }
    round->mark = batch_end(round->batch);
}

/* Queues the slice's assignments or, for a reduce, its means. */
static void combine_slice(struct round *round, size_t end)
{
    const struct shard_layout *layout = round_layout(round);
    float mean = round_factor(round, 1);
    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (size_t i = layout->buckets[round->queued]; i < layout->buckets[end]; i++) {
        const struct tensor_range *range = &layout->ranges[i];
        if (!bits_has(round->changed, range->tensor) ||
            plan_options(plan_of(round), layout->model, range->tensor))
            continue;
        struct task *task = batch_add(round->batch, range->count);
        round_add_sources(round, range, 0, round->count);
        if (round->sent_mean) {
            task->scale = mean;
            batch_sink(round->batch, param_store_sum(round->params, range));
        } else {
            batch_sink(round->batch, param_store_master(round->params, range));
            add_sinks(round, range);
        }
    }
    round->mark = batch_end(round->batch);
}

static void apply_or_finish(struct round *round)
{
    /* Pausing after each slice lets its weights leave before the next is begun. */
    if (round->applied < round->queued) {
        round->applied = round->queued;
    } else {
        size_t end = slice_end(round, round->changed);
        update_slice(round, end);
        combine_slice(round, end);
        round->queued = end;
    }
    if (round->applied == round_layout(round)->bucket_count)
        restart(round, round_id_after(round->round_id, plan_of(round)->goal));
}

static bool has_gathered(const struct round *round)
{
    if (!round->plan || round_summed(round, round->count) < round_layout(round)->bucket_count)
        return false;
    /* In any other round, each member's push shows that it has all of the last round's weights. The
     * lead waits for those too, but not for a member that has left its step unfinished. */
    return plan_of(round)->goal != WIRE__GOAL__GOAL_STORE || !is_sending(round);
}

bool round_advance(struct round *round, struct link *lead, bool *active, struct status *status)
{
    if (round->phase == ROUND_GATHERING && has_gathered(round)) {
        struct status refusal;
        if (!check_pushes(round, &refusal) || !reserve(round, &refusal) ||
            !param_store_back_slice(round->params, &refusal))
            vote(round, lead, &refusal);
        else if (param_store_is_backed(round->params))
            enter(round, ROUND_MEASURING);
        *active = true;
    }
    if (!round_is_busy(round))
        return true;
    *active = true;
    struct device *device = round->params->device;
    enum device_progress progress = device->ops->progress(device, round->mark, false, status);
    if (progress == DEVICE_REACHED && round->phase == ROUND_MEASURING)
        measure_or_vote(round, lead);
    else if (progress == DEVICE_REACHED)
        apply_or_finish(round);
    return progress != DEVICE_BROKEN;
}
