#include "common/model/span_iter.h"

#include <inttypes.h>

#include "common/base/limits.h"

struct span_iter span_iter_from_record(const Wire__Record *record)
{
    return (struct span_iter){.tensors = record->tensors,
                              .tensor_count = record->n_tensors,
                              .arrays = record->arrays.data,
                              .rules = record->rules.data,
                              .map = record->map};
}

uint64_t span_iter_array_elements(const struct span_iter *iter)
{
    const Wire__Tensor *tensor = iter->tensors[iter->next.tensor];
    if (!iter->rules)
        return tensor->elements;
    return array_elements(tensor, rule_at(iter->rules[iter->next.tensor]), iter->next.array);
}

static void enter_array(struct span_iter *iter, uint32_t array)
{
    iter->next.array = array;
    iter->run = iter->tensor_run;
    iter->run_first = iter->run_position = 0;
}

/* Moves past the array's next run, and sets `next` to the elements of it that are wanted. If none
 * are, `next.count` stays 0. */
static void take_run(struct span_iter *iter)
{
    struct span *next = &iter->next;
    const Wire__Run *run = iter->map ? iter->map->runs[iter->run++] : NULL;
    uint64_t start = iter->run_first;
    uint64_t end = start + (run ? run->elements : iter->tensors[next->tensor]->elements);
    iter->run_first = end;
    uint64_t length = span_iter_array_elements(iter);
    if (length < iter->tensors[next->tensor]->elements) {
        if (start > 0)
            return;
        end = length;
    }
    next->shard = run ? run->shard : 0;
    if (iter->one_shard && next->shard != iter->shard)
        return;
    next->first = start > iter->first ? start : iter->first;
    next->position = iter->run_position + (next->first - start);
    iter->run_position += end - start;
    if (iter->count > 0 && end > iter->first && end - iter->first > iter->count)
        end = iter->first + iter->count;
    if (next->first < end && iter->arrays[next->tensor] >> next->array & 1)
        next->count = end - next->first;
}

/* Moves on through the runs, the arrays and the tensors until `next` has elements, or none are
 * left. */
static void find_next(struct span_iter *iter)
{
    struct span *next = &iter->next;
    while (next->count == 0 && next->tensor < iter->tensor_count) {
        if (iter->run_first < iter->tensors[next->tensor]->elements) {
            take_run(iter);
        } else if (iter->arrays[next->tensor] >> next->array > 1) {
            enter_array(iter, next->array + 1);
        } else {
            next->tensor++;
            iter->tensor_run = iter->run;
            enter_array(iter, 0);
        }
    }
}

void span_iter_start(struct span_iter *iter)
{
    iter->next = (struct span){0};
    iter->tensor_run = 0;
    enter_array(iter, 0);
    find_next(iter);
}

void span_iter_advance(struct span_iter *iter, uint64_t count)
{
    iter->next.first += count;
    iter->next.position += count;
    iter->next.count -= count;
    find_next(iter);
}

uint64_t span_iter_bytes(struct span_iter iter)
{
    uint64_t bytes = 0;
    for (; !span_iter_is_over(&iter); span_iter_advance(&iter, iter.next.count))
        bytes += iter.next.count * dtype_bytes(span_iter_dtype(&iter, DTYPE_F32));
    return bytes;
}

uint64_t span_iter_message_elements(const struct span_iter *iter)
{
    const uint64_t most = FUSION_BYTES / sizeof(float);
    return iter->next.count < most ? iter->next.count : most;
}

Wire__Span span_iter_to_wire(const struct span_iter *iter)
{
    Wire__Span span = WIRE__SPAN__INIT;
    span.tensor = iter->first_tensor + iter->next.tensor;
    span.array = iter->next.array;
    span.first = iter->next.first;
    return span;
}

void span_iter_send(const struct span_iter *iter, struct link *link, const struct payload *payload)
{
    Wire__Span span = span_iter_to_wire(iter);
    frame_send(link, (struct round_id){0}, &span.base, payload);
}

void span_iter_send_buffer(const struct span_iter *iter, struct link *link,
                           struct counted_buffer *buffer, size_t bytes)
{
    Wire__Span span = span_iter_to_wire(iter);
    frame_send_buffer(link, (struct round_id){0}, &span.base, buffer, bytes);
}

uint64_t span_iter_check(const struct span_iter *iter, const struct message *message,
                         enum dtype parameter_dtype, struct status *status)
{
    const Wire__Frame *frame = message_frame(message);
    const struct span *next = &iter->next;
    if (span_iter_is_over(iter))
        return fail_unexpected(status, frame, "after the last Span");
    if (frame->body_case != WIRE__FRAME__BODY_SPAN)
        return fail_unexpected(status, frame, "in place of a Span");
    size_t element_bytes = dtype_bytes(span_iter_dtype(iter, parameter_dtype));
    uint64_t count = message->payload.bytes / element_bytes;
    if (frame->span->tensor != iter->first_tensor + next->tensor ||
        frame->span->array != next->array || frame->span->first != next->first ||
        message->payload.bytes % element_bytes != 0 || count == 0 || count > next->count)
        return fail(status, CODE_INVALID,
                    "a Span is out of order or of the wrong size: up to %" PRIu64
                    " elements of array %u of '%s' are next, from element %" PRIu64,
                    next->count, next->array, iter->tensors[next->tensor]->name, next->first);
    return count;
}
