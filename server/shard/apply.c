/* Applies a plan that the lead has decided on: the second phase of a round's commit.
 *
 * The work goes to the device in the order of the shard's ranges, a slice at a time, and a bucket's
 * weights may leave as soon as all of its ranges are finished. A slice may hold many tensors, and
 * one whole tensor may take many slices. */
#include "server/shard/round.h"

#include <string.h>

#include "common/model/payload_difference.h"

bool round_steps_whole(const struct round *round, const Wire__Ready *plan, size_t tensor)
{
    const struct param_store *params = round->params;
    return params->slots[tensor].elements > 0 && plan_options(plan, &params->model, tensor) &&
           rule_is_whole(plan_rule(plan, tensor));
}

void round_prepare_steps(struct round *round, const Wire__Ready *plan)
{
    const struct param_store *params = round->params;
    for (size_t i = 0; i < params->model.count; i++) {
        const double *options = plan_options(plan, &params->model, i);
        if (options && params->slots[i].elements > 0 && !round_steps_whole(round, plan, i))
            rule_prepare(plan_rule(plan, i), options, tensor_counters_history(&params->counters, i),
                         &round->steps[i]);
    }
}

void apply_begin(struct round *round)
{
    static const uint8_t no_tensors[MAX_TENSORS / 8];
    const Wire__Ready *plan = round_plan(round);
    bool reduces = plan->goal == WIRE__GOAL__GOAL_REDUCE;
    bool stores = plan->goal == WIRE__GOAL__GOAL_STORE;

    bool early_weights_stand = early_weights_match_plan(round, plan);
    early_weights_clear(round);
    round_prepare_steps(round, plan);
    optimizer_store_commit(round->optimizer, round->new_state);
    round->new_state = NULL;
    round->applying = (struct applying){0};
    round->applied_reduce = reduces;
    memcpy(round->applied_tensors, plan->present.data, plan->present.len);
    differences_begin(round, early_weights_stand);

    for (size_t i = 0; i < round->count; i++) {
        const struct contribution *contribution = &round->contributions[i];
        struct session *session = contribution->session;
        /* Only the sender of a store is answered, and only the members that pushed to a reduce. */
        if (session->absent || (reduces && session->sitting_out))
            continue;
        struct weight_cursor cursor = {
            .kind = reduces ? CURSOR_MEAN : CURSOR_NEW_WEIGHTS,
            .round_id = round->round_id,
            /* A store's answer has no tensors. It tells the sender that its push has been read. */
            .present = stores ? no_tensors : round->applied_tensors,
            .carried = contribution->carried,
        };
        size_t early_buckets = early_weights_stand ? contribution->early_buckets : 0;
        differences_prepare_cursor(round, i, &cursor, early_buckets);
        session_begin_sending(session, cursor, early_buckets);
    }
}

static bool collects_by_region(const struct round *round, size_t index,
                               const struct tensor_range *range)
{
    const struct contribution *contribution = &round->contributions[index];
    struct payload_layout collected = {.shard = round_layout(round),
                                       .carried = contribution->carried};
    return contribution->session->region && payload_layout_has(&collected, range);
}

/* Makes the batch's newest task also write the range's new weights to each member's region that
 * is to get them. */
static void add_region_sinks(struct round *round, const struct tensor_range *range)
{
    if (round_plan(round)->goal == WIRE__GOAL__GOAL_STORE)
        return;
    for (size_t i = 0; i < round->count; i++)
        if (collects_by_region(round, i, range))
            batch_sink(round->batch,
                       session_region_weights(round->contributions[i].session, range));
}

/* Queues a copy of what the members hold of the layout's ranges before `end`, as the base of their
 * differences. This must come before anything that changes those ranges. */
static void save_bases(struct round *round, size_t end)
{
    struct operand base;
    const struct tensor_range *range = differences_next_base(round, end, &base);
    if (!range)
        return;
    struct payload_layout layout = {round_layout(round), .dtype = round->differences.dtype};
    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (; range; range = differences_next_base(round, end, &base)) {
        /* A range with no base gets no source, and so becomes zeros. */
        batch_add(round->batch, range->count);
        if (payload_difference_has_base(&layout, range)) {
            /* Trainers that step a tensor themselves already hold what the lowest rank pushed. */
            if (plan_takes_weights(round_plan(round), layout.shard->model, range->tensor))
                round_add_sources(round, range, 0, round->count);
            else
                batch_source(round->batch, param_store_master(round->params, range));
        }
        batch_sink(round->batch, base);
    }
    batch_end(round->batch);
}

/* ---- Ranges that are applied element by element */

static void begin_updating(struct round *round, double scale)
{
    batch_begin(round->batch,
                (struct operation){OPERATION_UPDATE, .scale = round_mean_factor(round, scale)});
}

/* Queues the optimizer's updates of `ranges`. Each task sums, scales, updates and
 * writes the members' regions in one pass. */
static void update_slice(struct round *round, struct tensor_ranges ranges)
{
    const struct shard_layout *layout = round_layout(round);
    const Wire__Ready *plan = round_plan(round);
    double scale = 1;
    begin_updating(round, scale);
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!plan_options(plan, layout->model, range->tensor))
            continue;
        /* A call to the device has one scale, so a tensor with another scale starts a new call. */
        if (plan_scale(plan, range->tensor) != scale) {
            scale = plan_scale(plan, range->tensor);
            batch_end(round->batch);
            begin_updating(round, scale);
        }
        struct task *task = batch_add(round->batch, range->count);
        round_add_sources(round, range, 0, round->count);
        task->step = &round->steps[range->tensor];
        task->weights = param_store_master(round->params, range).data;
        for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++)
            task->moments[moment] = param_store_moment(round->params, range, moment).data;
        add_region_sinks(round, range);
    }
    batch_end(round->batch);
}

/* Queues the work on `ranges` that needs no optimizer: the means of a reduce, or
 * else the assignments of weights and buffers. */
static void combine_slice(struct round *round, struct tensor_ranges ranges)
{
    const struct shard_layout *layout = round_layout(round);
    float mean_factor = round_mean_factor(round, 1);
    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!bits_has(round->applied_tensors, range->tensor) ||
            plan_options(round_plan(round), layout->model, range->tensor))
            continue;
        struct task *task = batch_add(round->batch, range->count);
        round_add_sources(round, range, 0, round->count);
        if (round->applied_reduce) {
            task->scale = mean_factor;
            batch_sink(round->batch, param_store_sum(round->params, range));
        } else {
            batch_sink(round->batch, param_store_master(round->params, range));
            add_region_sinks(round, range);
        }
    }
    batch_end(round->batch);
}

/* Queues the next ranges, up to a whole tensor or to the end of the bucket that fills the slice.
 * `*work` is what the slice holds, in elements. */
static void queue_elementwise(struct round *round, uint64_t *work)
{
    const struct shard_layout *layout = round_layout(round);
    size_t first = round->applying.next_range;
    size_t end = first;
    for (; end < layout->range_count; end++) {
        const struct tensor_range *range = &layout->ranges[end];
        bool is_full = *work >= round->params->device->slice_elements;
        if ((is_full && end == layout->buckets[range->bucket]) ||
            round_steps_whole(round, round_plan(round), range->tensor))
            break;
        if (bits_has(round->applied_tensors, range->tensor))
            *work += range->count;
    }
    struct tensor_ranges ranges = {&layout->ranges[first], &layout->ranges[end]};
    save_bases(round, end);
    update_slice(round, ranges);
    combine_slice(round, ranges);
    round->applying.next_range = end;
}

/* ---- Whole tensors */

static void add_averaging(struct round *round, const struct tensor_range *range)
{
    struct task *task = batch_add(round->batch, range->count);
    task->scale = round_mean_factor(round, plan_scale(round_plan(round), range->tensor));
    /* To the device a scale of 0 means none. A task with no sources writes the zeros instead. */
    if (task_is_scaled(task))
        round_add_sources(round, range, 0, round->count);
    struct operand gradient = {round->params->workspace, DTYPE_F32, true};
    batch_sink(round->batch, operand_at(gradient, range->first));
}

static void add_publishing(struct round *round, const struct tensor_range *range)
{
    size_t member = 0;
    while (member < round->count && !collects_by_region(round, member, range))
        member++;
    if (member == round->count)
        return;
    batch_add(round->batch, range->count);
    batch_source(round->batch, param_store_master(round->params, range));
    add_region_sinks(round, range);
}

/* Queues the present stage's task for as many of the tensor's ranges as the slice has room for.
 * Returns whether the stage has got through them all. */
static bool queue_stage(struct round *round,
                        void (*add_task)(struct round *round, const struct tensor_range *range),
                        uint64_t *work)
{
    struct applying *applying = &round->applying;
    const struct tensor_range *ranges = &round_layout(round)->ranges[applying->next_range];
    uint64_t elements = round->params->slots[ranges->tensor].elements;
    bool is_last = false;
    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    while (!is_last && *work + round->batch->elements < round->params->device->slice_elements) {
        const struct tensor_range *range = &ranges[applying->stage_ranges++];
        add_task(round, range);
        is_last = range->first + range->count == elements;
    }
    *work += round->batch->elements;
    batch_end(round->batch);
    return is_last;
}

static void begin_whole_update(struct round *round, uint32_t tensor)
{
    const struct param_store *params = round->params;
    tensor_update_begin(
        &round->applying.update, params->device, plan_rule(round_plan(round), tensor),
        plan_options(round_plan(round), &params->model, tensor),
        tensor_counters_history(&params->counters, tensor),
        tensor_shape_of(params->model.tensors[tensor]), param_store_array(params, tensor, 0).data,
        params->slots[tensor].moments, params->workspace);
}

/* Queues more of the present stage of the whole tensor at the next range. */
static void queue_whole(struct round *round, uint64_t *work)
{
    struct applying *applying = &round->applying;
    switch (applying->stage) {
    case WHOLE_AVERAGING: {
        bool is_averaged = queue_stage(round, add_averaging, work);
        save_bases(round, applying->next_range + applying->stage_ranges);
        if (!is_averaged)
            return;
        begin_whole_update(round, round_layout(round)->ranges[applying->next_range].tensor);
        applying->stage = WHOLE_UPDATING;
        break;
    }
    case WHOLE_UPDATING:
        if (!tensor_update_advance(&applying->update, work))
            return;
        applying->stage = WHOLE_PUBLISHING;
        break;
    case WHOLE_PUBLISHING:
        if (!queue_stage(round, add_publishing, work))
            return;
        applying->next_range += applying->stage_ranges;
        applying->stage = WHOLE_AVERAGING;
        break;
    }
    applying->stage_ranges = 0;
}

/* ---- Slices */

static void queue_slice(struct round *round)
{
    const struct shard_layout *layout = round_layout(round);
    struct applying *applying = &round->applying;
    struct device *device = round->params->device;
    uint64_t work = 0;
    while (applying->next_range < layout->range_count && work < device->slice_elements) {
        uint32_t tensor = layout->ranges[applying->next_range].tensor;
        if (round_steps_whole(round, round_plan(round), tensor))
            queue_whole(round, &work);
        else
            queue_elementwise(round, &work);
    }
    round->queued = layout->bucket_count;
    if (applying->next_range < layout->range_count)
        round->queued = layout->ranges[applying->next_range].bucket;
    round->mark = device->ops->mark(device);
    applying->pending[applying->pending_count++] =
        (struct pending_slice){round->mark, round->queued};
}

bool apply_advance(struct round *round, bool *active, struct status *status)
{
    struct applying *applying = &round->applying;
    struct device *device = round->params->device;
    if (applying->pending_count > 0) {
        enum device_progress progress =
            device->ops->progress(device, applying->pending[0].mark, false, status);
        if (progress == DEVICE_BROKEN)
            return false;
        if (progress == DEVICE_REACHED) {
            *active = true;
            round->applied = applying->pending[0].buckets;
            applying->pending_count--;
            memmove(applying->pending, applying->pending + 1,
                    applying->pending_count * sizeof *applying->pending);
            return true;
        }
        if (applying->pending_count == MAX_PENDING_SLICES ||
            round->queued == round_layout(round)->bucket_count)
            return true;
    }
    *active = true;
    queue_slice(round);
    return true;
}
