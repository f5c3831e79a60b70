/* Takes the members' pushes into a round, and adds them in rank order. */
#include "server/shard/round.h"

#include <string.h>

#include "kernels/convert.h"

_Static_assert(MAX_TRAINERS <= 1U << SUM_HEADROOM_BITS, "no sum of gradients may overflow");

struct payload_layout round_payload_layout(const struct round *round, size_t index)
{
    const struct contribution *contribution = &round->contributions[index];
    return (struct payload_layout){
        .layout = round_layout(round),
        .present = contribution->present,
        .dtype = contribution->assign ? DTYPE_NONE : contribution->session->dtypes.gradient,
        .carried = contribution->carried,
        .backward = true,
    };
}

size_t round_summed(const struct round *round, size_t count)
{
    size_t buckets = round_layout(round)->bucket_count;
    for (size_t i = 0; i < count; i++)
        if (buckets > round->contributions[i].buckets)
            buckets = round->contributions[i].buckets;
    return buckets;
}

void round_add_sources(struct round *round, const struct tensor_range *range, uint64_t offset,
                       size_t count)
{
    size_t summed = round->summed[range - round_layout(round)->ranges];
    if (summed > 0)
        batch_source(round->batch, operand_at(param_store_sum(round->params, range), offset));
    for (size_t i = summed; i < count; i++) {
        const struct region *region = round->contributions[i].session->region;
        struct payload_layout payload_layout = round_payload_layout(round, i);
        if (!region || !payload_layout_has(&payload_layout, range))
            continue;
        struct operand source =
            region_range(region, REGION_PUSH, range, payload_layout_dtype(&payload_layout, range));
        batch_source(round->batch, operand_at(source, offset));
    }
}

/* Adds the member's buckets up to `end`, of those in a message. */
static void add_payload(struct round *round, size_t index, size_t end,
                        const struct message *message)
{
    const Wire__Push *push = message_frame(message)->push;
    struct contribution *contribution = &round->contributions[index];
    struct payload_layout payload_layout = round_payload_layout(round, index);
    struct tensor_ranges ranges =
        payload_layout_ranges(&payload_layout, contribution->buckets, end);
    struct payload_reader reader = {.payload = &message->payload};
    payload_copy(&reader, NULL,
                 payload_layout_bytes(&payload_layout, end, push->first_bucket + push->buckets));
    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!payload_layout_has(&payload_layout, range))
            continue;
        for (uint64_t offset = 0; offset < range->count;) {
            struct task *task = batch_add(round->batch, range->count - offset);
            round_add_sources(round, range, offset, index);
            batch_source_payload(round->batch, &reader,
                                 payload_layout_dtype(&payload_layout, range));
            batch_sink(round->batch, operand_at(param_store_sum(round->params, range), offset));
            if (!contribution->assign && !round_is_buffer(round, range->tensor))
                task->nonfinite =
                    contribution->carried ? &round->overflow : &contribution->nonfinite;
            offset += task->count;
        }
        round->summed[range - payload_layout.layout->ranges] = (uint32_t)index + 1;
    }
    round->mark = batch_end(round->batch);
}

static bool is_lowest(const struct round *round, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (!round->contributions[i].session->sitting_out &&
            !round->contributions[i].session->absent)
            return false;
    return true;
}

static bool begin_contribution(struct round *round, size_t index, const Wire__Push *push,
                               struct status *status)
{
    if (push->present.len != round_set_bytes(round))
        return fail(status, CODE_INVALID,
                    "a round's first push must list its tensors in %zu bytes, not %zu",
                    round_set_bytes(round), push->present.len);
    for (size_t i = 0; !is_lowest(round, index) && i < round->params->model.count; i++)
        if (bits_has(push->present.data, i) && (push->assign || round_is_buffer(round, i)))
            return fail(status, CODE_INVALID, "only the lowest rank may assign tensor '%s'",
                        round->params->model.tensors[i]->name);
    size_t carried_bytes = bits_bytes(round_layout(round)->bucket_count);
    if (push->carried.len != 0 && (push->carried.len != carried_bytes || push->assign))
        return fail(status, CODE_INVALID,
                    "a team's gradient must list its buckets in %zu bytes, and weights none",
                    carried_bytes);
    struct contribution *contribution = &round->contributions[index];
    memcpy(contribution->present, push->present.data, push->present.len);
    contribution->assign = push->assign;
    contribution->session->fusion_bytes = push->fusion_bytes;
    if (push->expected_plan)
        early_weights_on_expected_plan(round, index, push->expected_plan);
    contribution->carried = push->carried.len ? memcpy(contribution->session->carried,
                                                       push->carried.data, carried_bytes)
                                              : NULL;
    return true;
}

static bool begin_push(struct round *round, size_t index, const struct message *message,
                       struct status *status)
{
    const Wire__Push *push = message_frame(message)->push;
    struct contribution *contribution = &round->contributions[index];
    if (contribution->buckets == 0 && push->first_bucket == 0 &&
        !begin_contribution(round, index, push, status))
        return false;
    struct payload_layout payload_layout = round_payload_layout(round, index);
    if (!payload_layout_check(&payload_layout, contribution->buckets, push->first_bucket,
                              push->buckets, contribution->session->region != NULL,
                              message->payload.bytes, status))
        return false;
    /* Only ever set, since the device may be setting them too. */
    if (push->nonfinite)
        contribution->nonfinite = true;
    if (push->overflow)
        round->overflow = true;
    contribution->begun = true;
    return true;
}

enum push_outcome round_add_push(struct round *round, size_t index, const struct message *message,
                                 struct status *status)
{
    const Wire__Push *push = message_frame(message)->push;
    struct contribution *contribution = &round->contributions[index];
    if (!contribution->begun && !begin_push(round, index, message, status))
        return PUSH_REFUSED;
    size_t end = push->first_bucket + push->buckets;
    if (!contribution->session->region) {
        size_t turn = round_summed(round, index);
        if (turn <= contribution->buckets)
            return PUSH_EARLY;
        end = end < turn ? end : turn;
        add_payload(round, index, end, message);
    }
    contribution->buckets = end;
    contribution->begun = end < push->first_bucket + push->buckets;
    return contribution->begun ? PUSH_BEGUN : PUSH_TAKEN;
}
