#include "server/lead/state/restore_relay.h"

#include <inttypes.h>
#include <string.h>

#include "server/lead/job/job.h"

enum {
    SILENCE_TIMEOUT_MS = 60000
};

bool restore_relay_begin(struct restore_relay *relay, const struct job *job,
                         const Wire__Record *record, uint64_t ticket, struct status *status)
{
    const struct cluster *cluster = job->cluster;
    *relay = (struct restore_relay){.job = job,
                                    .stream.iter = span_iter_from_record(record),
                                    .last_message_ms = cluster->now_ms};
    Wire__Upload upload = WIRE__UPLOAD__INIT;
    upload.ticket = ticket;
    return state_stream_open(&relay->stream, &cluster->setup.dialler, cluster->addresses,
                             &upload.base, status);
}

void restore_relay_clear(struct restore_relay *relay)
{
    state_stream_close(&relay->stream);
}

static const char *next_moment(const struct restore_relay *relay)
{
    const struct span_iter *iter = &relay->stream.iter;
    const struct span *next = &iter->next;
    return next->array ? array_name(rule_at(iter->rules[next->tensor]), next->array) : "";
}

/* Fails with `trouble`, and says which elements the caller should have sent. */
static bool fail_expecting(const struct restore_relay *relay, enum code code, const char *trouble,
                           struct status *status)
{
    const struct span_iter *iter = &relay->stream.iter;
    if (span_iter_is_over(iter))
        return fail(status, code, "%s after the last tensor; end the stream there", trouble);
    const Wire__Tensor *tensor = iter->tensors[iter->next.tensor];
    return fail(
        status, code,
        "%s where the %s of '%s' should go on, from element %" PRIu64 " of %" PRIu64 ", as %s",
        trouble, iter->next.array ? next_moment(relay) : "weights", tensor->name, iter->next.first,
        span_iter_array_elements(iter), dtype_name(span_iter_dtype(iter, DTYPE_F32)));
}

static bool is_expected(const struct restore_relay *relay, const struct message *message)
{
    const Wire__StatePart *part = (const Wire__StatePart *)message->body;
    const struct span_iter *iter = &relay->stream.iter;
    if (span_iter_is_over(iter) || part->part_case != WIRE__STATE_PART__PART_ELEMENTS)
        return false;
    const Wire__Tensor *tensor = iter->tensors[iter->next.tensor];
    size_t element_bytes = dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    uint64_t bytes = message->payload.bytes;
    return strcmp(part->elements->tensor, tensor->name) == 0 &&
           strcmp(part->elements->moment, next_moment(relay)) == 0 &&
           part->elements->first == iter->next.first && bytes > 0 && bytes % element_bytes == 0 &&
           bytes / element_bytes <= span_iter_array_elements(iter) - iter->next.first;
}

/* Passes on as much of the caller's waiting message as one span takes. */
static bool pass_on(struct restore_relay *relay, struct link *caller, struct status *status)
{
    struct span_iter *iter = &relay->stream.iter;
    const struct payload *payload = &caller->waiting->payload;
    size_t element_bytes = dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    uint64_t left = (payload->bytes - relay->offset) / element_bytes;
    uint64_t count =
        left < span_iter_message_elements(iter) ? left : span_iter_message_elements(iter);
    struct counted_buffer *buffer = counted_buffer_new(count * element_bytes);
    if (!buffer)
        return fail_memory(status);
    struct payload_reader reader = {.payload = payload};
    payload_copy(&reader, NULL, relay->offset);
    payload_copy(&reader, buffer->bytes, count * element_bytes);
    span_iter_send_buffer(iter, state_stream_link(&relay->stream), buffer, count * element_bytes);
    span_iter_advance(iter, count);
    relay->offset = count == left ? 0 : relay->offset + count * element_bytes;
    if (count == left)
        link_skip(caller);
    return true;
}

bool restore_relay_poll(struct restore_relay *relay, struct link *caller, bool *active,
                        struct status *status)
{
    struct state_stream *stream = &relay->stream;
    uint64_t now_ms = relay->job->cluster->now_ms;
    if (!state_stream_check_connections(stream, status))
        return false;
    if (link_at_eof(caller)) {
        if (span_iter_is_over(&stream->iter))
            return true;
        return fail_expecting(relay, CODE_INVALID, "the state ends", status);
    }
    if (!caller->waiting) {
        if (now_ms - relay->last_message_ms < SILENCE_TIMEOUT_MS)
            return true;
        return fail_expecting(relay, CODE_DEADLINE, "the caller fell silent", status);
    }
    if (relay->offset == 0 && !is_expected(relay, caller->waiting))
        return fail_expecting(relay, CODE_INVALID, "a part that does not fit came", status);
    if (!state_stream_check(stream, status))
        return false;
    relay->last_message_ms = now_ms;
    if (!link_has_room(state_stream_link(stream)))
        return true;
    *active = true;
    return pass_on(relay, caller, status);
}
