/* Takes the members' pushes into a round, and adds them in rank order.
 *
 * The fixed order is what gives the same bits on every transport. A push that comes by gRPC is
 * added to the param store's sum once every lower rank has pushed the same buckets, and until then
 * it waits on its link. A push in a region is left there for the update to read in its one pass,
 * unless a higher rank's push comes by gRPC and needs it added first. Either way, a
 * gradient is multiplied by its member's weight, if it has one, just as it is added. */
#include "server/shard/round.h"

#include <inttypes.h>
#include <string.h>

#include "kernels/convert.h"

_Static_assert(MAX_TRAINERS <= 1U << SUM_HEADROOM_BITS, "no sum of gradients may overflow");

struct payload_layout round_push_layout(const struct round *round, size_t index)
{
    const struct contribution *contribution = &round->contributions[index];
    return (struct payload_layout){
        .shard = round_layout(round),
        .present = contribution->present,
        .dtype = contribution->assign ? DTYPE_NONE : contribution->session->dtypes.gradient,
        .carried = contribution->carried,
        .backward = true,
        .assigned = contribution->assigned,
    };
}

static bool is_gradient(const struct round *round, size_t index, const struct tensor_range *range)
{
    const struct contribution *contribution = &round->contributions[index];
    return !contribution->assign && !round_is_buffer(round, range->tensor) &&
           !bits_has(contribution->assigned, range->tensor);
}

/* Gives the batch's newest source, which is a member's push of `range`, that member's weight. A
 * member whose weight is 0 has no gradient, so whatever it pushes is its teammates' plain sum. */
static void weigh_source(struct round *round, size_t index, const struct tensor_range *range)
{
    const struct contribution *contribution = &round->contributions[index];
    if (contribution->weight > 0 && is_gradient(round, index, range))
        batch_weigh_source(round->batch, contribution->weight);
}

void round_add_sources(struct round *round, const struct tensor_range *range, uint64_t offset,
                       size_t count)
{
    size_t in_sum = round->members_in_sum[range - round_layout(round)->ranges];
    if (in_sum > 0)
        batch_source(round->batch, operand_at(param_store_sum(round->params, range), offset));
    /* Any later member that pushed the range did so through its region. */
    for (size_t i = in_sum; i < count; i++) {
        const struct region *region = round->contributions[i].session->region;
        struct payload_layout push = round_push_layout(round, i);
        if (!region || !payload_layout_has(&push, range))
            continue;
        struct operand source =
            region_range(region, REGION_PUSH, range, payload_layout_dtype(&push, range));
        batch_source(round->batch, operand_at(source, offset));
        weigh_source(round, i, range);
    }
}

float round_mean_factor(const struct round *round, double scale)
{
    double total = 0;
    size_t unweighted = 0;
    for (size_t i = 0; i < round->count; i++) {
        const struct contribution *contribution = &round->contributions[i];
        if (contribution->session->sitting_out)
            continue;
        if (contribution->weighted)
            total += (double)contribution->weight;
        else
            unweighted++;
    }
    /* Beside a positive weight, a member that gives none has no gradient, and so has no share. */
    if (total == 0)
        total = (double)unweighted;
    return total > 0 ? (float)(1.0 / total * scale) : 0;
}

/* Adds a member's next buckets, up to `end`, to the param store's sum. The device reads them
 * straight from the message's payload. */
static void add_payload(struct round *round, size_t index, size_t end,
                        const struct message *message)
{
    const Wire__Push *push = message_frame(message)->push;
    struct contribution *contribution = &round->contributions[index];
    struct payload_layout layout = round_push_layout(round, index);
    struct tensor_ranges ranges = payload_layout_ranges(&layout, contribution->buckets, end);
    bool *nonfinite = contribution->carried ? &round->overflow : &contribution->nonfinite;
    uint32_t headroom_bits = weight_headroom_bits(contribution->weight);

    /* A push counts its buckets from the last, but its payload is in the model's order. So the
     * buckets whose turn has not come lie at the front of the payload, and are skipped. */
    struct payload_reader reader = {.payload = &message->payload};
    payload_copy(&reader, NULL,
                 payload_layout_bytes(&layout, end, push->first_bucket + push->buckets));

    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++) {
        if (!payload_layout_has(&layout, range))
            continue;
        /* The payload arrives in slices of any length, so one range may take several tasks. */
        for (uint64_t offset = 0; offset < range->count;) {
            struct task *task = batch_add(round->batch, range->count - offset);
            round_add_sources(round, range, offset, index);
            batch_source_payload(round->batch, &reader, payload_layout_dtype(&layout, range));
            weigh_source(round, index, range);
            batch_sink(round->batch, operand_at(param_store_sum(round->params, range), offset));
            task->nonfinite = is_gradient(round, index, range) ? nonfinite : NULL;
            task->headroom_bits = headroom_bits;
            offset += task->count;
        }
        round->members_in_sum[range - round_layout(round)->ranges] = (uint32_t)index + 1;
    }
    round->mark = batch_end(round->batch);
}

static bool is_lowest_working_member(const struct round *round, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (session_is_working(round->contributions[i].session))
            return false;
    return true;
}

static bool check_weight(float weight, bool for_team, struct status *status)
{
    /* A team gives the mean of its members' weights, of which all but one may be 0. */
    double least = MIN_GRADIENT_WEIGHT / (for_team ? MAX_TRAINERS : 1);
    if (weight == 0 || ((double)weight >= least && (double)weight <= MAX_GRADIENT_WEIGHT))
        return true;
    return fail(status, CODE_INVALID, "a gradient's weight must be 0 or from %g to %g, not %g",
                least, MAX_GRADIENT_WEIGHT, (double)weight);
}

/* Checks and records the fields of a member's first Push, which describe all that it will push. */
static bool begin_contribution(struct round *round, size_t index, const Wire__Push *push,
                               struct status *status)
{
    const struct model *model = &round->params->model;
    if (push->present.len != round_tensor_set_bytes(round))
        return fail(status, CODE_INVALID,
                    "a round's first push must list its tensors in %zu bytes, not %zu",
                    round_tensor_set_bytes(round), push->present.len);
    if (!is_lowest_working_member(round, index))
        for (size_t i = 0; i < model->count; i++)
            if (bits_has(push->present.data, i) && (push->assign || round_is_buffer(round, i)))
                return fail(status, CODE_INVALID, "only the lowest rank may assign tensor '%s'",
                            model->tensors[i]->name);
    bool for_team = push->carried.len > 0;
    bool has_assigned = push->assigned.len > 0;
    if (has_assigned && (push->assigned.len != push->present.len || for_team ||
                         !is_lowest_working_member(round, index)))
        return fail(status, CODE_INVALID,
                    "only the lowest rank may push the weights that it has stepped, and it must "
                    "list them in %zu bytes and push for no team",
                    push->present.len);
    size_t carried_bytes = bits_bytes(round_layout(round)->bucket_count);
    if (for_team && (push->carried.len != carried_bytes || push->assign))
        return fail(status, CODE_INVALID,
                    "a team's gradient must list its buckets in %zu bytes, and weights none",
                    carried_bytes);
    if (push->weight && !check_weight(push->weight->value, for_team, status))
        return false;

    struct contribution *contribution = &round->contributions[index];
    struct session *session = contribution->session;
    memcpy(contribution->present, push->present.data, push->present.len);
    contribution->assign = push->assign;
    contribution->weighted = push->weight != NULL;
    contribution->weight = push->weight ? push->weight->value : 0;
    memset(contribution->assigned, 0, push->present.len);
    if (has_assigned)
        memcpy(contribution->assigned, push->assigned.data, push->assigned.len);
    session->fusion_bytes = push->fusion_bytes;
    if (push->expected_plan)
        early_weights_on_expected_plan(round, index, push->expected_plan);
    if (for_team)
        memcpy(session->carried, push->carried.data, carried_bytes);
    contribution->carried = for_team ? session->carried : NULL;
    return true;
}

/* Checks that a Push holds the member's next buckets, and records what its sender found in them. */
static bool check_push(struct round *round, size_t index, const struct message *message,
                       struct status *status)
{
    const Wire__Push *push = message_frame(message)->push;
    struct contribution *contribution = &round->contributions[index];
    bool is_first = contribution->buckets == 0 && push->first_bucket == 0;
    if (is_first && !begin_contribution(round, index, push, status))
        return false;
    struct payload_layout layout = round_push_layout(round, index);
    if (!payload_layout_check(&layout, contribution->buckets, push->first_bucket, push->buckets,
                              contribution->session->region != NULL, message->payload.bytes,
                              status))
        return false;
    /* The device may be setting these flags at the same time, so false is never written. */
    if (push->nonfinite)
        contribution->nonfinite = true;
    if (push->overflow)
        round->overflow = true;
    return true;
}

enum push_outcome round_add_push(struct round *round, size_t index, const struct message *message,
                                 struct status *status)
{
    const Wire__Push *push = message_frame(message)->push;
    struct contribution *contribution = &round->contributions[index];
    if (!contribution->push_checked && !check_push(round, index, message, status))
        return PUSH_REFUSED;
    contribution->push_checked = true;

    size_t message_end = push->first_bucket + push->buckets;
    size_t end = message_end;
    if (!contribution->session->region) {
        size_t lower_ranks_end = round_buckets_pushed(round, index);
        if (lower_ranks_end <= contribution->buckets)
            return PUSH_AWAITS_TURN;
        if (end > lower_ranks_end)
            end = lower_ranks_end;
        add_payload(round, index, end, message);
    }
    contribution->buckets = end;
    if (end < message_end)
        return PUSH_PARTLY_TAKEN;
    contribution->push_checked = false;
    return PUSH_TAKEN;
}

bool round_add_state(struct round *round, size_t index, uint64_t first_byte,
                     const struct payload *payload, struct status *status)
{
    struct optimizer_share *share = round->new_state;
    if (!session_is_working(round->contributions[index].session) ||
        !is_lowest_working_member(round, index))
        return fail(status, CODE_INVALID, "only the lowest rank may push optimizer state");
    uint64_t left = share->bytes - share->filled_bytes;
    if (first_byte != share->filled_bytes || payload->bytes == 0 || payload->bytes > left)
        return fail(status, CODE_INVALID,
                    "a push of optimizer state is out of order or of the wrong size: up to %" PRIu64
                    " bytes are next, from byte %" PRIu64,
                    left, share->filled_bytes);
    optimizer_share_append(share, payload);
    return true;
}
