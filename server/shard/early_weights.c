/* Sends early weights: the weights that a step will give if it goes as its members expect. They
 * leave while later gradients are still coming in, so that a gRPC link is used both ways at once.
 *
 * The real update makes them, on a scratch copy of the state. So they have the same bits as the
 * final weights, and there is nothing to undo if the lead decides on something else. */
#include "server/shard/round.h"

#include <string.h>

#include "common/model/payload_difference.h"

static Wire__Ready *expected_plan_of(const struct round *round)
{
    return (Wire__Ready *)round->early.expected_plan->body;
}

void early_weights_clear(struct round *round)
{
    for (size_t i = 0; i < KEPT_EARLY_MESSAGES; i++)
        pending_payload_cancel(&round->early.kept[i].pending, round->params->device);
    message_free(round->early.expected_plan);
    round->early = (struct early_weights){0};
}

/* Gives up early weights for this round, because the expected plan or a trial of differences does
 * not allow them, or memory is short. The members that asked for them must be told, since they pace
 * their pushes by them. */
static void call_off(struct round *round)
{
    early_weights_clear(round);
    round->early.called_off = true;
    Wire__Weights weights = WIRE__WEIGHTS__INIT;
    weights.kind = WIRE__WEIGHTS__KIND__KIND_CALLED_OFF;
    for (size_t i = 0; i < round->count; i++) {
        struct contribution *contribution = &round->contributions[i];
        if (contribution->wants_early_weights && contribution->session->link)
            frame_send(contribution->session->link, round->round_id, &weights.base, NULL);
        contribution->wants_early_weights = false;
    }
}

void early_weights_on_expected_plan(struct round *round, size_t index,
                                    const Wire__Ready *expected_plan)
{
    struct early_weights *early = &round->early;
    struct contribution *contribution = &round->contributions[index];
    /* A member with a region gains nothing: the update writes its weights there directly. */
    contribution->wants_early_weights = !contribution->session->region;
    if (!contribution->wants_early_weights || contribution->session->sitting_out ||
        early->expected_plan)
        return;
    if (!early->called_off && differences_allow_early_weights(round))
        early->expected_plan = message_clone(&expected_plan->base);
    if (!early->expected_plan)
        call_off(round);
}

/* Completes the expected plan with the union of the tensors that the members push, and prepares its
 * update. Every member must have begun its push. Returns false if no early weights can be made. */
static bool open_expected_plan(struct round *round)
{
    struct param_store *params = round->params;
    Wire__Ready *expected_plan = expected_plan_of(round);
    size_t set_bytes = round_tensor_set_bytes(round);
    uint8_t *present = message_allocate(round->early.expected_plan, set_bytes);
    if (!present)
        return false;
    memset(present, 0, set_bytes);
    expected_plan->present = (ProtobufCBinaryData){set_bytes, present};

    uint32_t working = 0;
    for (size_t i = 0; i < round->count; i++) {
        const struct contribution *contribution = &round->contributions[i];
        if (contribution->assign)
            return false;
        bits_add_all(present, contribution->present, params->model.count);
        working += !contribution->session->sitting_out;
    }

    struct status ignored;
    if (working == 0 || expected_plan->goal != WIRE__GOAL__GOAL_STEP)
        return false;
    if (!plan_check(expected_plan, &params->model, &params->counters, &ignored))
        return false;
    /* A whole tensor's update needs all of its gradient, and costs too much to be made twice. A
     * tensor that the trainers step has no update here at all. */
    for (size_t i = 0; i < params->model.count; i++)
        if (round_steps_whole(round, expected_plan, i) ||
            plan_takes_weights(expected_plan, &params->model, i))
            return false;
    if (!param_store_reserve_scratch(params, &ignored))
        return false;
    round_prepare_steps(round, expected_plan);
    round->early.open = true;
    return true;
}

/* Queues a copy of the weights and moments of `ranges` to the scratch. A moment that the param
 * store has yet to make room for has no source, and so becomes zero. */
static void copy_to_scratch(struct round *round, const struct payload_layout *layout,
                            struct tensor_ranges ranges)
{
    const struct param_store *params = round->params;
    uint64_t scratch_offset = 0;
    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!payload_layout_has(layout, range) || round_is_buffer(round, range->tensor))
            continue;
        for (uint32_t array = 0; array <= RULE_MAX_MOMENTS; array++) {
            if (array > 0 && !(round->steps[range->tensor].moments >> (array - 1) & 1))
                continue;
            struct operand source = array == 0 ? param_store_master(params, range)
                                               : param_store_moment(params, range, array - 1);
            batch_add(round->batch, range->count);
            if (source.data)
                batch_source(round->batch, source);
            batch_sink(round->batch, param_store_scratch(params, array, scratch_offset));
        }
        scratch_offset += chunk_round_up(range->count);
    }
    batch_end(round->batch);
}

/* The two calls to the device that fill a payload. A call has only one kind of operation. */
enum payload_pass {
    PASS_STEP_PARAMETERS, /* from their copy in the scratch */
    PASS_ASSIGN_BUFFERS,
};

/* Queues one pass over `ranges`, which writes its tensors' places in `payload`. Returns the mark
 * that the device reaches when the pass is done. */
static uint64_t fill_payload(struct round *round, enum payload_pass pass,
                             const struct payload_layout *layout, struct tensor_ranges ranges,
                             void *payload)
{
    uint64_t scratch_offset = 0;
    struct operation operation = {
        .kind = pass == PASS_STEP_PARAMETERS ? OPERATION_UPDATE : OPERATION_COMBINE,
        .scale = round_mean_factor(round, 1),
    };
    batch_begin(round->batch, operation);
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!payload_layout_has(layout, range))
            continue;
        struct operand sink = {payload, payload_layout_dtype(layout, range), false};
        payload = operand_at(sink, range->count).data;
        bool is_buffer = round_is_buffer(round, range->tensor);
        if (is_buffer != (pass == PASS_ASSIGN_BUFFERS))
            continue;
        struct task *task = batch_add(round->batch, range->count);
        round_add_sources(round, range, 0, round->count);
        batch_sink(round->batch, sink);
        if (is_buffer)
            continue;
        task->step = &round->steps[range->tensor];
        task->weights = param_store_scratch(round->params, 0, scratch_offset).data;
        for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++)
            task->moments[moment] =
                param_store_scratch(round->params, 1 + moment, scratch_offset).data;
        scratch_offset += chunk_round_up(range->count);
    }
    return batch_end(round->batch);
}

/* Has the device make the early weights of the buckets in [first, end). The result has no buffer if
 * memory is short. */
static struct pending_payload make_payload(struct round *round, const struct payload_layout *layout,
                                           size_t first, size_t end)
{
    uint64_t bytes = payload_layout_bytes(layout, first, end);
    struct pending_payload pending = {counted_buffer_new(bytes), bytes, 0};
    if (!pending.buffer)
        return pending;
    /* The buckets are counted from the model's last, and the payload is in the model's order. So
     * the payload is filled from the highest of these buckets down, a scratch's worth at a time. */
    unsigned char *next = pending.buffer->bytes;
    while (end > first) {
        size_t begin = end - first < SCRATCH_BUCKETS ? first : end - SCRATCH_BUCKETS;
        struct tensor_ranges ranges = payload_layout_ranges(layout, begin, end);
        copy_to_scratch(round, layout, ranges);
        fill_payload(round, PASS_STEP_PARAMETERS, layout, ranges, next);
        pending.mark = fill_payload(round, PASS_ASSIGN_BUFFERS, layout, ranges, next);
        next += payload_layout_bytes(layout, begin, end);
        end = begin;
    }
    return pending;
}

/* Replaces a message's payload with its differences from the weights as they stand. If memory is
 * short or the device has broken, the payload stays as it is. */
static void encode_message(struct round *round, const struct payload_layout *layout,
                           struct early_message *message)
{
    struct device *device = round->params->device;
    size_t first = message->first;
    size_t end = message->end;
    /* The device works in order, so the payload is finished once the base is. */
    struct pending_payload base = payload_difference_pack_base(
        round->batch, layout, param_store_master_origin(round->params), first, end);
    struct pending_payload encoded = {
        .buffer = counted_buffer_new(payload_difference_bound(layout, first, end))};
    if (base.buffer && encoded.buffer)
        encoded.bytes = payload_difference_encode(&round->context->codec, layout, first, end,
                                                  encoded.buffer->bytes, base.buffer->bytes,
                                                  message->pending.buffer->bytes);
    pending_payload_cancel(&base, device);
    if (encoded.bytes == 0) {
        pending_payload_cancel(&encoded, device);
        return;
    }
    pending_payload_cancel(&message->pending, device);
    message->pending = encoded;
    message->has_differences = true;
}

/* Returns a message of early weights that starts at bucket `first` and ends by `limit`, or NULL if
 * memory is short. A kept message is used again if it fits, as one does for most members. */
static const struct early_message *find_or_make_message(struct round *round,
                                                        const struct payload_layout *layout,
                                                        size_t first, size_t limit,
                                                        bool wants_differences)
{
    struct early_weights *early = &round->early;
    size_t end = payload_layout_message_end(layout, first, limit);
    for (size_t i = 0; i < KEPT_EARLY_MESSAGES; i++) {
        const struct early_message *kept = &early->kept[i];
        if (kept->pending.buffer && kept->first == first && kept->end <= end &&
            kept->dtype == layout->dtype && kept->carried == layout->carried &&
            kept->has_differences == wants_differences)
            return kept;
    }

    struct early_message *message = &early->kept[early->made++ % KEPT_EARLY_MESSAGES];
    pending_payload_cancel(&message->pending, round->params->device);
    *message = (struct early_message){.pending = make_payload(round, layout, first, end),
                                      .first = first,
                                      .end = end,
                                      .dtype = layout->dtype,
                                      .carried = layout->carried};
    if (!message->pending.buffer)
        return NULL;
    if (wants_differences)
        encode_message(round, layout, message);
    return message;
}

bool early_weights_send(struct round *round, size_t index, bool *sent, uint64_t *sent_bytes,
                        struct status *status)
{
    struct contribution *contribution = &round->contributions[index];
    const struct session *session = contribution->session;
    if (!round->early.expected_plan || !contribution->wants_early_weights ||
        !link_has_room(session->link))
        return true;
    size_t first = contribution->early_buckets;
    size_t summed = round_buckets_pushed(round, round->count);
    if (first == summed)
        return true;
    if (!round->early.open && !open_expected_plan(round)) {
        call_off(round);
        return true;
    }

    struct payload_layout layout = {
        .shard = round_layout(round),
        .present = expected_plan_of(round)->present.data,
        .dtype = session->dtypes.weight,
        .carried = contribution->carried,
        .backward = true,
        .fusion_bytes = session->fusion_bytes,
    };
    const struct early_message *message = find_or_make_message(
        round, &layout, first, summed, differences_suit_early_weights(round, session));
    if (!message) {
        call_off(round);
        return true;
    }

    Wire__Weights weights = WIRE__WEIGHTS__INIT;
    weights.kind = WIRE__WEIGHTS__KIND__KIND_EARLY;
    weights.first_bucket = first;
    weights.buckets = message->end - first;
    weights.differences = message->has_differences;
    contribution->has_early_differences |= message->has_differences;
    contribution->early_buckets = message->end;
    *sent = true;
    *sent_bytes += message->pending.bytes;
    /* Sending releases a reference, and the round keeps its own for the next member. */
    refcount_acquire(&message->pending.buffer->refcount);
    struct payload_sender sending = {.link = session->link, .round_id = round->round_id};
    return pending_payload_send(message->pending, round->params->device, &sending, &weights.base,
                                status);
}

bool early_weights_match_plan(const struct round *round, const Wire__Ready *plan)
{
    if (!round->early.open || plan->n_scales > 0 || plan->goal != WIRE__GOAL__GOAL_STEP)
        return false;
    const struct param_store *params = round->params;
    const Wire__Ready *expected_plan = expected_plan_of(round);
    for (size_t i = 0; i < params->model.count; i++) {
        if (bits_has(plan->present.data, i) != bits_has(expected_plan->present.data, i))
            return false;
        const double *options = plan_options(plan, &params->model, i);
        if (!options)
            continue;
        const struct rule *rule = plan_rule(plan, i);
        if (rule != plan_rule(expected_plan, i) ||
            memcmp(options, plan_options(expected_plan, &params->model, i),
                   rule->option_count * sizeof *options) != 0)
            return false;
    }
    return true;
}
