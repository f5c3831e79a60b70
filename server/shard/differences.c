/* Sends a step's new weights as differences from those that the members hold.
 *
 * Each bucket has a slot in host memory. Just before the update changes a bucket, its old weights
 * are copied to the slot, as its base. The first member that is due the bucket has its difference
 * encoded, in place of the base, and the other members get the same bytes.
 *
 * A member acknowledges its differences, or refuses them and gets the weights whole. The slots are
 * cache memory, and weights also go whole from the moment that it gives way. */
#include "server/shard/round.h"

#include <stdlib.h>
#include <string.h>

#include "common/model/payload_difference.h"
#include "server/shared/difference_mode.h"

enum {
    /* A member that refuses differences step after step gets them once in two to this power. */
    MAX_REFUSALS_COUNTED = 10
};

/* ---- Who gets differences */

/* Returns whether differences could ever serve a member. */
static bool is_remote(const struct round *round, const struct session *session)
{
    return session->link && !session->region &&
           difference_mode_suits(round->differences.trials.mode, session->link);
}

static const struct session *find_remote_member(const struct round *round)
{
    for (size_t i = 0; i < round->count; i++)
        if (is_remote(round, round->contributions[i].session))
            return round->contributions[i].session;
    return NULL;
}

static bool wants_differences(const struct round *round, const struct session *session)
{
    return is_remote(round, session) && session->whole_steps == 0 &&
           difference_trials_choose(&round->differences.trials);
}

/* Returns whether the shard is on a member's machine. Its weights then leave by the same link as
 * that member's gradients, and in the same direction. */
static bool shares_host(const struct round *round)
{
    for (size_t i = 0; i < round->count; i++)
        if (round->contributions[i].session->region)
            return true;
    return false;
}

static bool has_slots(const struct differences *differences)
{
    return differences->cache.memory && differences->cache.backed_bytes >= differences->cache.bytes;
}

static unsigned char *slot_memory(const struct differences *differences, size_t bucket)
{
    return differences->cache.memory + differences->slots[bucket].offset;
}

/* ---- Early weights */

bool differences_allow_early_weights(const struct round *round)
{
    /* Only on a shared host do early weights need a trial's answer, and there it costs little to do
     * without them. */
    return !difference_trials_are_timing(&round->differences.trials) || !shares_host(round) ||
           !find_remote_member(round);
}

bool differences_suit_early_weights(const struct round *round, const struct session *session)
{
    bool is_forced = round->differences.trials.mode == WIRE__DIFFERENCE_MODE__DIFFERENCE_MODE_ON;
    /* On a link of their own, early weights keep pace with the gradients even if they are whole. */
    return wants_differences(round, session) && (is_forced || shares_host(round));
}

/* ---- The slots */

void differences_free(struct round *round)
{
    cache_memory_release(&round->differences.cache, &round->context->caches);
    free(round->differences.slots);
}

static bool make_slots(struct round *round, enum dtype dtype, struct status *status)
{
    struct differences *differences = &round->differences;
    struct payload_layout all = {.shard = round_layout(round), .dtype = dtype};
    if (!differences->slots)
        differences->slots = calloc(all.shard->bucket_count, sizeof *differences->slots);
    if (!differences->slots)
        return fail_memory(status);
    uint64_t bytes = 0;
    for (size_t bucket = 0; bucket < all.shard->bucket_count; bucket++) {
        differences->slots[bucket].offset = bytes;
        bytes += payload_difference_bound(&all, bucket, bucket + 1);
    }
    differences->dtype = dtype;
    return cache_memory_reserve(&differences->cache, &round->context->caches, bytes, status);
}

void differences_reserve(struct round *round)
{
    struct differences *differences = &round->differences;
    struct cache_memory *cache = &differences->cache;
    struct cache_pool *caches = &round->context->caches;
    const struct session *member = find_remote_member(round);
    bool is_chosen = difference_trials_choose(&differences->trials);
    /* The slots outlast a trial's step of whole weights, as the step after it needs them. */
    bool may_be_chosen = is_chosen || difference_trials_are_timing(&differences->trials);
    if (!member || !may_be_chosen || member->dtypes.weight != differences->dtype)
        cache_memory_release(cache, caches);

    struct status shortage;
    bool ok = true;
    if (member && is_chosen && !cache->memory && round_plan(round)->goal == WIRE__GOAL__GOAL_STEP &&
        round_layout(round)->bucket_count > 0)
        ok = make_slots(round, member->dtypes.weight, &shortage);
    if (differences_are_backing(round))
        ok = cache_memory_back_slice(cache, caches, &shortage);
    if (ok)
        return;
    if (!differences->lacks_memory)
        log_line(&round->context->setup.log, LOG_WARNING,
                 "job '%s': weights go whole while there is no room for their differences: %s; if "
                 "the network is slow, allow the shard more memory",
                 round->job, shortage.message);
    differences->lacks_memory = true;
    difference_trials_end(&differences->trials);
}

/* ---- Applying */

static struct payload_layout applied_layout(const struct round *round)
{
    return (struct payload_layout){.shard = round_layout(round),
                                   .present = round->applied_tensors,
                                   .dtype = round->differences.dtype};
}

void differences_begin(struct round *round, bool early_weights_stand)
{
    struct differences *differences = &round->differences;
    struct difference_trials *trials = &differences->trials;
    differences->end = 0;
    differences->encoded = 0;
    differences->saved_ranges = 0;
    differences->timed_bytes = 0;
    const struct session *member = find_remote_member(round);
    if (round_plan(round)->goal != WIRE__GOAL__GOAL_STEP || !member)
        return;
    difference_trials_count(trials);
    if (!difference_trials_are_timing(trials) || early_weights_stand ||
        (difference_trials_choose(trials) && !has_slots(differences)))
        return;
    /* A trial lasts from now until every remote member has acknowledged its weights. */
    struct payload_layout layout = applied_layout(round);
    layout.dtype = member->dtypes.weight;
    differences->timed_bytes = payload_layout_bytes(&layout, 0, layout.shard->bucket_count);
    differences->timed_from_ms = round->context->now_ms;
}

void differences_prepare_cursor(struct round *round, size_t index, struct weight_cursor *cursor,
                                size_t early_buckets)
{
    struct differences *differences = &round->differences;
    const struct contribution *contribution = &round->contributions[index];
    struct session *session = contribution->session;
    if (round_plan(round)->goal != WIRE__GOAL__GOAL_STEP || !is_remote(round, session))
        return;
    cursor->differences = wants_differences(round, session) && has_slots(differences) &&
                          session->dtypes.weight == differences->dtype;
    cursor->acknowledge =
        cursor->differences || contribution->has_early_differences || differences->timed_bytes > 0;
    if (session->whole_steps > 0)
        session->whole_steps--;
    size_t end = round_layout(round)->bucket_count - early_buckets;
    if (cursor->differences && differences->end < end)
        differences->end = end;
}

const struct tensor_range *differences_next_base(struct round *round, size_t end,
                                                 struct operand *base)
{
    struct differences *differences = &round->differences;
    struct payload_layout layout = applied_layout(round);
    const size_t *bucket_starts = layout.shard->buckets;
    if (end > bucket_starts[differences->end])
        end = bucket_starts[differences->end];
    while (differences->saved_ranges < end && has_slots(differences)) {
        size_t index = differences->saved_ranges++;
        const struct tensor_range *range = &layout.shard->ranges[index];
        if (index == bucket_starts[range->bucket])
            differences->saved_bytes = 0;
        if (!payload_layout_has(&layout, range))
            continue;
        *base = (struct operand){slot_memory(differences, range->bucket) + differences->saved_bytes,
                                 payload_layout_dtype(&layout, range), false};
        differences->saved_bytes += range->count * dtype_bytes(base->dtype);
        return range;
    }
    return NULL;
}

/* ---- Sending */

/* Replaces the bases of the buckets before `end` with their differences. A GPU is waited for once
 * for them all. Returns false if memory is short, or if the device has broken, which is left for
 * the round to report. */
static bool encode_slots(struct round *round, size_t end)
{
    struct differences *differences = &round->differences;
    struct device *device = round->params->device;
    struct payload_layout layout = applied_layout(round);
    struct payload_sender masters = {.layout = &layout,
                                     .origin = param_store_master_origin(round->params)};
    struct pending_payload values = batch_pack(round->batch, &masters, differences->encoded, end);
    struct status ignored;
    bool ok = values.buffer && device_wait(device, values.mark, &ignored);
    for (uint64_t offset = 0; ok && differences->encoded < end; differences->encoded++) {
        size_t bucket = differences->encoded;
        unsigned char *slot = slot_memory(differences, bucket);
        uint64_t bytes = payload_layout_bytes(&layout, bucket, bucket + 1);
        size_t encoded_bytes =
            payload_difference_encode(&round->context->codec, &layout, bucket, bucket + 1, slot,
                                      slot, values.buffer->bytes + offset);
        differences->slots[bucket].encoded_bytes = encoded_bytes;
        ok = encoded_bytes > 0 || bytes == 0;
        offset += bytes;
    }
    pending_payload_cancel(&values, device);
    return ok;
}

/* Returns where a run of buckets from `first` ends, by `limit`, in which the member carries all or
 * none of those that have anything for it, and says which. Of a bucket that it does not carry for
 * its team, a member gets only the buffers, and so cannot use the difference. */
static size_t find_run(const struct payload_layout *layout, size_t first, size_t limit,
                       bool *is_carried)
{
    bool is_empty = true;
    *is_carried = false;
    for (; first < limit; first++) {
        if (payload_layout_bytes(layout, first, first + 1) == 0)
            continue;
        if (!is_empty && payload_layout_carries(layout, first) != *is_carried)
            break;
        *is_carried = payload_layout_carries(layout, first);
        is_empty = false;
    }
    return first;
}

/* Sends as many of the member's next buckets, up to `limit`, as make one message of differences.
 * They have been encoded. Returns false, having sent nothing, if memory is short. */
static bool send_encoded(struct round *round, struct session *session, size_t limit,
                         uint64_t *sent_bytes)
{
    const struct differences *differences = &round->differences;
    struct payload_layout layout = session_cursor_layout(session);
    size_t first = session->cursor.next;
    size_t end = first;
    uint64_t bytes = 0;
    for (; end < limit; end++) {
        if (payload_layout_bytes(&layout, end, end + 1) == 0)
            continue;
        size_t more = differences->slots[end].encoded_bytes;
        if (bytes > 0 && bytes + more > payload_layout_fusion_bytes(&layout))
            break;
        bytes += more;
    }

    struct counted_buffer *buffer = counted_buffer_new(bytes);
    if (!buffer)
        return false;
    unsigned char *to = buffer->bytes;
    for (size_t bucket = first; bucket < end; bucket++) {
        if (payload_layout_bytes(&layout, bucket, bucket + 1) == 0)
            continue;
        size_t more = differences->slots[bucket].encoded_bytes;
        memcpy(to, slot_memory(differences, bucket), more);
        to += more;
    }
    Wire__Weights weights = session_advance_cursor(session, end);
    weights.differences = true;
    frame_send_buffer(session->link, session->cursor.round_id, &weights.base, buffer, bytes);
    *sent_bytes += bytes;
    return true;
}

bool differences_send(struct round *round, struct session *session, size_t *limit,
                      uint64_t *sent_bytes)
{
    struct differences *differences = &round->differences;
    if (!session->cursor.differences || !has_slots(differences))
        return false;

    /* The largest whole message bounds the work of one poll, at both ends. */
    struct payload_layout largest = applied_layout(round);
    largest.fusion_bytes = MAX_FUSION_KIB << 10;
    size_t first = session->cursor.next;
    size_t end = payload_layout_message_end(&largest, first, *limit);
    if (differences->encoded <= first && !encode_slots(round, end)) {
        /* An encoding that failed may have spoilt a base. */
        cache_memory_release(&differences->cache, &round->context->caches);
        return false;
    }
    if (end > differences->encoded)
        end = differences->encoded;

    struct payload_layout layout = session_cursor_layout(session);
    bool is_carried;
    *limit = find_run(&layout, first, end, &is_carried);
    return is_carried && send_encoded(round, session, *limit, sent_bytes);
}

/* ---- Acknowledgements */

/* Has the member sent whole weights from `first_bucket` on. One refusal may be chance, such as an
 * edit of the weights. A member that refuses again holds other weights as a rule. */
static void on_refusal(struct round *round, struct session *session, size_t first_bucket)
{
    struct weight_cursor *cursor = &session->cursor;
    round->context->counts.refused_differences++;
    round->differences.timed_bytes = 0;
    /* A store does not wait for Acknowledgements, as their senders may be waiting for it. So once a
     * later attempt has been opened, the step's weights may be gone. The trainer then recovers as
     * from any lost connection, with a pull. */
    struct round_id following = round_id_after(cursor->round_id, WIRE__GOAL__GOAL_STEP);
    if (round_id_compare(round->round_id, following) > 0) {
        struct status reason;
        status_set(&reason, CODE_ABORTED,
                   "the step's weights may have been replaced; attach again");
        session_close(session, &reason);
        return;
    }
    cursor->differences = false;
    cursor->next = first_bucket;
    cursor->end = round_layout(round)->bucket_count;
    session->whole_steps = (1U << session->refusals) - 1;
    if (session->refusals < MAX_REFUSALS_COUNTED)
        session->refusals++;
}

bool differences_on_acknowledgement(struct round *round, struct session *session,
                                    struct status *status)
{
    struct differences *differences = &round->differences;
    struct weight_cursor *cursor = &session->cursor;
    const Wire__Frame *frame = link_peek(session->link);
    Wire__Acknowledgement acknowledgement = *frame->acknowledgement;
    if (!cursor->acknowledge || session_is_sending(session) ||
        !round_id_equal(frame_round_id(frame), cursor->round_id) ||
        acknowledgement.first_bucket > cursor->end)
        return fail_unexpected(status, frame, "unasked, or for weights that were not sent");
    link_skip(session->link);
    cursor->acknowledge = false;
    if (acknowledgement.refused)
        on_refusal(round, session, acknowledgement.first_bucket);
    else if (cursor->differences)
        session->refusals = 0;

    for (size_t i = 0; i < round->count; i++)
        if (round->contributions[i].session->cursor.acknowledge)
            return true;
    difference_trials_record(&differences->trials,
                             round->context->now_ms - differences->timed_from_ms,
                             differences->timed_bytes);
    differences->timed_bytes = 0;
    return true;
}
