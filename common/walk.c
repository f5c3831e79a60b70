#include "common/walk.h"

#include <inttypes.h>

#include "common/limits.h"

struct walk walk_of(const Wire__Record *record)
{
    return (struct walk){.tensors = record->tensors,
                         .tensor_count = record->n_tensors,
                         .arrays = record->arrays.data,
                         .map = record->map};
}

static void enter_array(struct walk *walk, uint32_t array)
{
    walk->next.array = array;
    walk->run = walk->tensor_run;
    walk->run_first = walk->run_position = 0;
}

/* Passes over the array's next run, and makes `next` whatever is wanted of it. */
static void take_run(struct walk *walk)
{
    struct span *next = &walk->next;
    const Wire__Run *run = walk->map ? walk->map->runs[walk->run++] : NULL;
    uint64_t start = walk->run_first;
    uint64_t end = start + (run ? run->elements : walk->tensors[next->tensor]->elements);
    walk->run_first = end;
    next->shard = run ? run->shard : 0;
    if (walk->one_shard && next->shard != walk->shard)
        return;
    next->first = start > walk->first ? start : walk->first;
    next->position = walk->run_position + (next->first - start);
    walk->run_position += end - start;
    if (walk->count > 0 && end > walk->first && end - walk->first > walk->count)
        end = walk->first + walk->count;
    if (next->first < end && walk->arrays[next->tensor] >> next->array & 1)
        next->count = end - next->first;
}

static void find_next(struct walk *walk)
{
    struct span *next = &walk->next;
    while (next->count == 0 && next->tensor < walk->tensor_count) {
        if (walk->run_first < walk->tensors[next->tensor]->elements) {
            take_run(walk);
        } else if (walk->arrays[next->tensor] >> next->array > 1) {
            enter_array(walk, next->array + 1);
        } else {
            next->tensor++;
            walk->tensor_run = walk->run;
            enter_array(walk, 0);
        }
    }
}

void walk_start(struct walk *walk)
{
    walk->next = (struct span){0};
    walk->tensor_run = 0;
    enter_array(walk, 0);
    find_next(walk);
}

void walk_advance(struct walk *walk, uint64_t count)
{
    walk->next.first += count;
    walk->next.position += count;
    walk->next.count -= count;
    find_next(walk);
}

uint64_t walk_bytes(struct walk walk)
{
    uint64_t bytes = 0;
    for (; !walk_is_over(&walk); walk_advance(&walk, walk.next.count))
        bytes += walk.next.count * dtype_bytes(walk_dtype(&walk, DTYPE_F32));
    return bytes;
}

uint64_t walk_portion(const struct walk *walk)
{
    const uint64_t most = FUSION_BYTES / sizeof(float);
    return walk->next.count < most ? walk->next.count : most;
}

Wire__Span walk_span(const struct walk *walk)
{
    Wire__Span span = WIRE__SPAN__INIT;
    span.tensor = walk->next.tensor;
    span.array = walk->next.array;
    span.first = walk->next.first;
    return span;
}

void walk_send(const struct walk *walk, struct link *link, const struct payload *payload)
{
    Wire__Span span = walk_span(walk);
    frame_send(link, (struct stamp){0}, &span.base, payload);
}

void walk_send_parcel(const struct walk *walk, struct link *link, struct parcel *parcel,
                      size_t bytes)
{
    walk_send(walk, link,
              &(struct payload){&(struct iovec){parcel->bytes, bytes}, 1, bytes, &parcel->loan});
    loan_drop(&parcel->loan);
}

uint64_t walk_check(const struct walk *walk, const struct message *message,
                    enum dtype parameter_dtype, struct status *status)
{
    const Wire__Frame *frame = message_frame(message);
    const struct span *next = &walk->next;
    if (walk_is_over(walk) || frame->body_case != WIRE__FRAME__BODY_SPAN)
        return fail_unexpected(status, frame,
                               walk_is_over(walk) ? "after the last Span" : "in place of a Span");
    size_t each = dtype_bytes(walk_dtype(walk, parameter_dtype));
    uint64_t count = message->payload.bytes / each;
    if (frame->span->tensor != next->tensor || frame->span->array != next->array ||
        frame->span->first != next->first || message->payload.bytes % each != 0 || count == 0 ||
        count > next->count)
        return fail(status, CODE_INVALID,
                    "a Span is out of order or of the wrong size: up to %" PRIu64
                    " elements of array %u of '%s' are next, from element %" PRIu64,
                    next->count, next->array, walk->tensors[next->tensor]->name, next->first);
    return count;
}
