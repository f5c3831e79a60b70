/* Takes the members' pushes into a round, and adds them in rank order. */
#include "server/core/shard/round.h"

#include <string.h>

#include "kernels/convert.h"

_Static_assert(MAX_TRAINERS <= 1U << SUM_HEADROOM_BITS, "no sum of gradients may overflow");

struct cargo round_cargo(const struct round *round, size_t index)
{
    const struct contribution *contribution = &round->contributions[index];
    return (struct cargo){
        .share = round_share(round),
        .present = contribution->present,
        .dtype = contribution->assign ? DTYPE_NONE : contribution->seat->dtypes.gradient,
        .carried = contribution->carried,
        .backward = true,
    };
}

size_t round_summed(const struct round *round, size_t count)
{
    size_t buckets = round_share(round)->bucket_count;
    for (size_t i = 0; i < count; i++)
        if (buckets > round->contributions[i].buckets)
            buckets = round->contributions[i].buckets;
    return buckets;
}

void round_add_sources(struct round *round, const struct piece *piece, uint64_t offset,
                       size_t count)
{
    size_t summed = round->summed[piece - round_share(round)->pieces];
    if (summed > 0)
        batch_source(round->batch, operand_at(store_sum(round->store, piece), offset));
    for (size_t i = summed; i < count; i++) {
        const struct region *region = round->contributions[i].seat->region;
        struct cargo cargo = round_cargo(round, i);
        if (!region || !cargo_has(&cargo, piece))
            continue;
        struct operand source =
            region_piece(region, REGION_PUSH, piece, cargo_dtype(&cargo, piece));
        batch_source(round->batch, operand_at(source, offset));
    }
}

/* Adds the member's buckets up to `end`, of those in a message. */
static void add_payload(struct round *round, size_t index, size_t end,
                        const struct message *message)
{
    const Wire__Push *push = message_frame(message)->push;
    struct contribution *contribution = &round->contributions[index];
    struct cargo cargo = round_cargo(round, index);
    struct pieces pieces = cargo_pieces(&cargo, contribution->buckets, end);
    struct payload_reader reader = {.payload = &message->payload};
    payload_copy(&reader, NULL, cargo_bytes(&cargo, end, push->first_bucket + push->buckets));
    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (const struct piece *piece = pieces.begin; piece < pieces.end; piece++) {
        if (!cargo_has(&cargo, piece))
            continue;
        for (uint64_t offset = 0; offset < piece->count;) {
            struct task *task = batch_add(round->batch, piece->count - offset);
            round_add_sources(round, piece, offset, index);
            batch_source_payload(round->batch, &reader, cargo_dtype(&cargo, piece));
            batch_sink(round->batch, operand_at(store_sum(round->store, piece), offset));
            if (!contribution->assign && !round_is_buffer(round, piece->tensor))
                task->nonfinite =
                    contribution->carried ? &round->overflow : &contribution->nonfinite;
            offset += task->count;
        }
        round->summed[piece - cargo.share->pieces] = (uint32_t)index + 1;
    }
    round->mark = batch_end(round->batch);
}

static bool is_lowest(const struct round *round, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (!round->contributions[i].seat->sitting_out && !round->contributions[i].seat->absent)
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
    for (size_t i = 0; !is_lowest(round, index) && i < round->store->model.count; i++)
        if (bits_has(push->present.data, i) && (push->assign || round_is_buffer(round, i)))
            return fail(status, CODE_INVALID, "only the lowest rank may assign tensor '%s'",
                        round->store->model.tensors[i]->name);
    size_t carried_bytes = bits_bytes(round_share(round)->bucket_count);
    if (push->carried.len != 0 && (push->carried.len != carried_bytes || push->assign))
        return fail(status, CODE_INVALID,
                    "a team's gradient must list its buckets in %zu bytes, and weights none",
                    carried_bytes);
    struct contribution *contribution = &round->contributions[index];
    memcpy(contribution->present, push->present.data, push->present.len);
    contribution->assign = push->assign;
    contribution->seat->fusion_bytes = push->fusion_bytes;
    if (push->forecast)
        bet_hear_forecast(round, index, push->forecast);
    contribution->carried =
        push->carried.len ? memcpy(contribution->seat->carried, push->carried.data, carried_bytes)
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
    struct cargo cargo = round_cargo(round, index);
    if (!cargo_check(&cargo, contribution->buckets, push->first_bucket, push->buckets,
                     contribution->seat->region != NULL, message->payload.bytes, status))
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
    if (!contribution->seat->region) {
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
