/* Applies a plan that the lead has decided on: the second phase of a round's commit. */
#include "server/shard/round.h"

#include <string.h>

void round_prepare_steps(struct round *round, const Wire__Ready *plan)
{
    const struct param_store *params = round->params;
    for (size_t i = 0; i < params->model.count; i++) {
        const double *options = plan_options(plan, &params->model, i);
        if (options && params->slots[i].elements > 0)
            rule_prepare(plan_rule(plan, i), options, tensor_counters_history(&params->counters, i),
                         &round->steps[i]);
    }
}

void apply_begin(struct round *round)
{
    static const uint8_t no_tensors[MAX_TENSORS / 8];
    struct param_store *params = round->params;
    const Wire__Ready *plan = round_plan(round);
    bool reduces = plan->goal == WIRE__GOAL__GOAL_REDUCE;
    bool stores = plan->goal == WIRE__GOAL__GOAL_STORE;

    bool early_weights_stand = early_weights_match_plan(round, plan);
    early_weights_clear(round);
    round_prepare_steps(round, plan);
    plan_update_counters(plan, &params->model, &params->counters);
    round->applied_reduce = reduces;
    memcpy(round->applied_tensors, plan->present.data, plan->present.len);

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
        session_begin_sending(session, cursor,
                              early_weights_stand ? contribution->early_buckets : 0);
    }
}

/* Makes the batch's newest task also write the range's new weights to each member's region that
 * is to get them. */
static void add_region_sinks(struct round *round, const struct tensor_range *range)
{
    if (round_plan(round)->goal == WIRE__GOAL__GOAL_STORE)
        return;
    for (size_t i = 0; i < round->count; i++) {
        const struct contribution *contribution = &round->contributions[i];
        struct payload_layout collected = {.shard = round_layout(round),
                                           .carried = contribution->carried};
        if (contribution->session->region && payload_layout_has(&collected, range))
            batch_sink(round->batch, session_region_weights(contribution->session, range));
    }
}

static void begin_updating(struct round *round, double scale)
{
    batch_begin(round->batch,
                (struct operation){OPERATION_UPDATE, .scale = round_mean_factor(round, scale)});
}

/* Queues the optimizer's updates of the buckets up to `end`. Each task sums, scales, updates and
 * writes the members' regions in one pass. */
static void update_slice(struct round *round, size_t end)
{
    const struct shard_layout *layout = round_layout(round);
    const Wire__Ready *plan = round_plan(round);
    double scale = 1;
    begin_updating(round, scale);
    for (size_t i = layout->buckets[round->queued]; i < layout->buckets[end]; i++) {
        const struct tensor_range *range = &layout->ranges[i];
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
    round->mark = batch_end(round->batch);
}

/* Queues the work on the buckets up to `end` that needs no optimizer: the means of a reduce, or
 * else the assignments of weights and buffers. */
static void combine_slice(struct round *round, size_t end)
{
    const struct shard_layout *layout = round_layout(round);
    float mean_factor = round_mean_factor(round, 1);
    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (size_t i = layout->buckets[round->queued]; i < layout->buckets[end]; i++) {
        const struct tensor_range *range = &layout->ranges[i];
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
    round->mark = batch_end(round->batch);
}

void apply_slice(struct round *round, size_t end)
{
    update_slice(round, end);
    combine_slice(round, end);
    round->queued = end;
}
