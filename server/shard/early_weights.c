/* Early weights: those that a step would give if it went as forecast, sent while the gradients are
 * still coming in, so that a link is used both ways at once.
 *
 * They are made by the real update on a copy of the state, so they have the real one's bits, and
 * nothing is left to undo if the bet is lost. */
#include "server/shard/round.h"

#include <string.h>

static Wire__Ready *expected_plan_of(const struct round *round)
{
    return (Wire__Ready *)round->early.expected_plan->body;
}

void early_weights_end(struct round *round)
{
    pending_payload_cancel(&round->early.latest.pending, round->params->device);
    message_free(round->early.expected_plan);
    round->early = (struct early_weights){0};
}

/* For a forecast that is unsound, or for want of memory. */
static void call_off(struct round *round)
{
    early_weights_end(round);
    round->early.called_off = true;
    Wire__Weights weights = WIRE__WEIGHTS__INIT;
    weights.kind = WIRE__WEIGHTS__KIND__KIND_CALLED_OFF;
    for (size_t i = 0; i < round->count; i++) {
        struct contribution *contribution = &round->contributions[i];
        if (contribution->bets && contribution->session->link)
            frame_send(contribution->session->link, round->round_id, &weights.base, NULL);
        contribution->bets = false;
    }
}

void early_weights_on_expected_plan(struct round *round, size_t index,
                                    const Wire__Ready *expected_plan)
{
    struct early_weights *early = &round->early;
    const struct session *session = round->contributions[index].session;
    round->contributions[index].bets = !session->region;
    if (session->region || session->sitting_out || early->expected_plan)
        return;
    early->expected_plan = early->called_off ? NULL : message_clone(&expected_plan->base);
    if (!early->expected_plan)
        call_off(round);
}

/* Once every member has said which tensors it pushes. */
static bool open_early(struct round *round)
{
    struct param_store *params = round->params;
    Wire__Ready *expected_plan = expected_plan_of(round);
    uint8_t *present = message_allocate(round->early.expected_plan, round_set_bytes(round));
    if (!present)
        return false;
    memset(present, 0, round_set_bytes(round));
    expected_plan->present = (ProtobufCBinaryData){round_set_bytes(round), present};
    uint32_t working = 0;
    for (size_t i = 0; i < round->count; i++) {
        if (round->contributions[i].assign)
            return false;
        bits_add_all(present, round->contributions[i].present, params->model.count);
        working += !round->contributions[i].session->sitting_out;
    }
    struct status ignored;
    if (working == 0 || expected_plan->goal != WIRE__GOAL__GOAL_STEP ||
        !plan_check(expected_plan, &params->model, params->rule, &ignored) ||
        !param_store_reserve_scratch(params, &ignored))
        return false;
    round_prepare_steps(round, expected_plan);
    round->early.open = true;
    return true;
}

/* Copies the pieces' state to the scratch. A moment that the job has yet to need is zero there. */
static void copy_state(struct round *round, const struct payload_layout *payload_layout,
                       struct tensor_ranges ranges)
{
    const struct param_store *params = round->params;
    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    uint64_t place = 0;
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!payload_layout_has(payload_layout, range) || round_is_buffer(round, range->tensor))
            continue;
        for (uint32_t array = 0; array <= RULE_MAX_MOMENTS; array++) {
            if (array > 0 && !(round->steps[range->tensor].moments >> (array - 1) & 1))
                continue;
            struct operand source = array ? param_store_moment(params, range, array - 1)
                                          : param_store_master(params, range);
            batch_add(round->batch, range->count);
            if (source.data)
                batch_source(round->batch, source);
            batch_sink(round->batch, param_store_scratch(params, array, place));
        }
        place += chunk_round_up(range->count);
    }
    batch_end(round->batch);
}

/* Queues the updates of the copy or, as a call of their own, the buffers' assignments. The results
 * go to `to`, laid out as a payload. */
static uint64_t step_copy(struct round *round, const struct payload_layout *payload_layout,
                          struct tensor_ranges ranges, void *to, bool updates)
{
    batch_begin(round->batch, (struct operation){updates ? OPERATION_UPDATE : OPERATION_COMBINE,
                                                 .scale = round_factor(round, 1)});
    uint64_t place = 0;
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!payload_layout_has(payload_layout, range))
            continue;
        struct operand sink = {to, payload_layout_dtype(payload_layout, range), false};
        to = operand_at(sink, range->count).data;
        if (round_is_buffer(round, range->tensor) == updates)
            continue;
        struct task *task = batch_add(round->batch, range->count);
        round_add_sources(round, range, 0, round->count);
        batch_sink(round->batch, sink);
        if (!updates)
            continue;
        task->step = &round->steps[range->tensor];
        task->weights = param_store_scratch(round->params, 0, place).data;
        for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++)
            task->moments[moment] = param_store_scratch(round->params, 1 + moment, place).data;
        place += chunk_round_up(range->count);
    }
    return batch_end(round->batch);
}

static struct pending_payload make_weights(struct round *round,
                                           const struct payload_layout *payload_layout,
                                           size_t first, size_t end)
{
    uint64_t bytes = payload_layout_bytes(payload_layout, first, end);
    struct pending_payload pending = {counted_buffer_new(bytes), bytes, 0};
    unsigned char *to = pending.buffer ? pending.buffer->bytes : NULL;
    /* The payload is in the model's order, which is from the last of these buckets. */
    for (size_t count; to && end > first; end -= count) {
        count = end - first < SCRATCH_BUCKETS ? end - first : SCRATCH_BUCKETS;
        struct tensor_ranges ranges = payload_layout_ranges(payload_layout, end - count, end);
        copy_state(round, payload_layout, ranges);
        step_copy(round, payload_layout, ranges, to, true);
        pending.mark = step_copy(round, payload_layout, ranges, to, false);
        to += payload_layout_bytes(payload_layout, end - count, end);
    }
    return pending;
}

/* Those from bucket `first` on. NULL for want of memory. */
static const struct early_message *find_weights(struct round *round,
                                                const struct payload_layout *payload_layout,
                                                size_t first, size_t summed)
{
    struct early_message *latest = &round->early.latest;
    size_t end = payload_layout_message_end(payload_layout, first, summed);
    if (!latest->pending.buffer || latest->first != first || latest->end > end ||
        latest->dtype != payload_layout->dtype || latest->carried != payload_layout->carried) {
        pending_payload_cancel(&latest->pending, round->params->device);
        *latest = (struct early_message){make_weights(round, payload_layout, first, end), first,
                                         end, payload_layout->dtype, payload_layout->carried};
    }
    return latest->pending.buffer ? latest : NULL;
}

bool early_weights_send(struct round *round, size_t index, bool *fed, uint64_t *bytes,
                        struct status *status)
{
    struct contribution *contribution = &round->contributions[index];
    const struct session *session = contribution->session;
    if (!round->early.expected_plan || !contribution->bets || !link_has_room(session->link))
        return true;
    size_t first = contribution->early;
    size_t summed = round_summed(round, round->count);
    if (first == summed)
        return true;
    if (!round->early.open && !open_early(round)) {
        call_off(round);
        return true;
    }
    struct payload_layout payload_layout = {
        round_layout(round),    expected_plan_of(round)->present.data,
        session->dtypes.weight, contribution->carried,
        .backward = true,       session->fusion_bytes};
    const struct early_message *early = find_weights(round, &payload_layout, first, summed);
    if (!early) {
        call_off(round);
        return true;
    }
    Wire__Weights weights = WIRE__WEIGHTS__INIT;
    weights.kind = WIRE__WEIGHTS__KIND__KIND_EARLY;
    weights.first_bucket = first;
    weights.buckets = early->end - first;
    contribution->early = early->end;
    *fed = true;
    *bytes += early->pending.bytes;
    refcount_acquire(&early->pending.buffer->refcount);
    return pending_payload_send(
        early->pending, round->params->device,
        &(struct sending){.link = session->link, .round_id = round->round_id}, &weights.base,
        status);
}

bool early_weights_match_plan(const struct round *round, const Wire__Ready *plan)
{
    if (!round->early.open || plan->n_scales > 0 || plan->goal != WIRE__GOAL__GOAL_STEP)
        return false;
    const struct param_store *params = round->params;
    const Wire__Ready *expected_plan = expected_plan_of(round);
    for (size_t i = 0; i < params->model.count; i++) {
        const double *options = plan_options(plan, &params->model, i);
        if (bits_has(plan->present.data, i) != bits_has(expected_plan->present.data, i) ||
            (options && memcmp(options, plan_options(expected_plan, &params->model, i),
                               params->rule->option_count * sizeof *options) != 0))
            return false;
    }
    return true;
}
