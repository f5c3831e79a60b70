#include "server/lead/state/restore_relay.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "common/model/record.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/pending_rpc.h"

enum {
    TIMEOUT_MS = 60000
};

#define ORDER "send a header, then the tensors, then their elements, as Consolidate does"

/* ---- The record */

struct restore_header {
    struct pending_rpc pending;
    struct message *header;
    const struct rule *rule;
    struct model model;
    uint64_t deadline_ms;
    uint64_t steps[MAX_TENSORS];
    float scalars[MAX_TENSORS];
    uint8_t arrays[MAX_TENSORS];
};

static const Wire__StateHeader *header_of(const struct restore_header *restore)
{
    return ((const Wire__StatePart *)restore->header->body)->header;
}

static bool add_tensor(struct restore_header *restore, const Wire__TensorStatus *entry,
                       struct status *status)
{
    size_t index = restore->model.count;
    if (!entry->tensor || index == header_of(restore)->tensors)
        return fail(status, CODE_INVALID,
                    "the header announces %u tensors; describe each, and no more",
                    header_of(restore)->tensors);
    if (!model_add(&restore->model, entry->tensor, status))
        return false;
    restore->steps[index] = entry->steps;
    restore->scalars[index] = entry->scalar;
    restore->arrays[index] = entry->no_weights ? 0 : ARRAYS_WEIGHTS;
    for (size_t i = 0; i < entry->n_moments; i++) {
        uint32_t array;
        if (!rule_find_array(restore->rule, entry->moments[i], &array, status))
            return fail(status, CODE_INVALID, "tensor '%s': %s", entry->tensor->name,
                        status->message);
        restore->arrays[index] |= (uint8_t)(1U << array);
    }
    /* Moments that start again from zero need the bias correction of a first step. */
    if (entry->n_moments == 0 && restore->rule->switches[0] == RULE_ALWAYS) {
        restore->steps[index] = 0;
        restore->scalars[index] = 0;
    }
    return true;
}

static bool on_header(struct restore_header *restore, struct status *status)
{
    struct link *link = restore->pending.link;
    const Wire__StatePart *part = link_peek(link);
    if (part->part_case !=
        (restore->header ? WIRE__STATE_PART__PART_TENSORS : WIRE__STATE_PART__PART_HEADER))
        return fail(status, CODE_INVALID, "a part is out of order; " ORDER);
    if (!restore->header) {
        restore->header = link_take(link);
        restore->rule = rule_find(part->header->rule, status);
        return restore->rule != NULL;
    }
    for (size_t i = 0; i < part->tensors->n_tensors; i++)
        if (!add_tensor(restore, part->tensors->tensors[i], status))
            return false;
    link_skip(link);
    return true;
}

static bool begin_load(struct restore_header *restore, struct status *status)
{
    struct cluster *cluster = restore->pending.cluster;
    const Wire__StateHeader *header = header_of(restore);
    struct job *job = job_table_lookup(cluster, header->job);
    if (!job && !*header->job)
        return job_table_find(cluster, "", status) != NULL;
    Wire__Record record = WIRE__RECORD__INIT;
    record.job = job ? job->name : header->job;
    record.rule = header->rule;
    record.tensors = restore->model.tensors;
    record.n_tensors = record.n_steps = restore->model.count;
    record.step = header->step;
    record.skipped_steps = header->skipped_steps;
    record.steps = restore->steps;
    record.scalars = restore->scalars;
    record.n_scalars = restore->rule->scalar ? restore->model.count : 0;
    record.arrays = (ProtobufCBinaryData){restore->model.count, restore->arrays};
    record.progress = header->progress;
    if (!record_check(&record, status))
        return false;
    job = job ? job : job_table_add_recorded(cluster, &record, status);
    if (!job)
        return false;
    struct message *copy = message_clone(&record.base);
    if (!(copy ? loading_from_caller(job, copy, restore->pending.link, status)
               : fail_memory(status))) {
        message_free(copy);
        return false;
    }
    restore->pending.link = NULL;
    return true;
}

static bool poll_header(struct pending_rpc *pending, bool *active)
{
    struct restore_header *restore = (struct restore_header *)pending;
    uint64_t now_ms = pending->cluster->now_ms;
    if (restore->header && restore->model.count == header_of(restore)->tensors) {
        begin_load(restore, &pending->failure);
        return false;
    }
    if (pending->link->waiting) {
        *active = true;
        restore->deadline_ms = now_ms + TIMEOUT_MS;
        return on_header(restore, &pending->failure);
    }
    if (link_drained(pending->link) || now_ms >= restore->deadline_ms)
        return fail(&pending->failure, CODE_INVALID,
                    "the state stopped after %zu of its tensors; " ORDER, restore->model.count);
    return true;
}

static void clear_header(struct pending_rpc *pending)
{
    struct restore_header *restore = (struct restore_header *)pending;
    message_free(restore->header);
    model_free(&restore->model);
}

bool restore_relay_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct restore_header), poll_header,
                                                 clear_header};
    return pending_rpc_new(cluster, &kind, link, status) != NULL;
}

/* ---- The elements */

bool restore_relay_begin(struct restore_relay *relay, const struct job *job,
                         const Wire__Record *record, uint64_t ticket, struct status *status)
{
    const struct cluster *cluster = job->cluster;
    *relay = (struct restore_relay){job, {.iter = iter_of(record)}, 0, cluster->now_ms};
    Wire__Upload fill = WIRE__UPLOAD__INIT;
    fill.ticket = ticket;
    return state_stream_open(&relay->stream, &cluster->setup.dialler, cluster->addresses,
                             &fill.base, status);
}

void restore_relay_clear(struct restore_relay *relay)
{
    state_stream_close(&relay->stream);
}

static const char *next_moment(const struct restore_relay *relay)
{
    uint32_t array = relay->stream.iter.next.array;
    return array ? relay->job->rule->moments[array - 1] : "";
}

static bool fail_expecting(const struct restore_relay *relay, enum code code, const char *trouble,
                           struct status *status)
{
    const struct span_iter *iter = &relay->stream.iter;
    if (span_iter_is_over(iter))
        return fail(status, code, "%s after the last tensor; end the stream there", trouble);
    const Wire__Tensor *tensor = iter->tensors[iter->next.tensor];
    return fail(status, code,
                "%s where the %s of '%s' should go on, from element %" PRIu64 " of %" PRIu64
                ", as %s",
                trouble, iter->next.array ? next_moment(relay) : "weights", tensor->name,
                iter->next.first, tensor->elements, dtype_name(span_iter_dtype(iter, DTYPE_F32)));
}

static bool is_expected(const struct restore_relay *relay, const struct message *message)
{
    const Wire__StatePart *part = (const Wire__StatePart *)message->body;
    const struct span_iter *iter = &relay->stream.iter;
    if (span_iter_is_over(iter) || part->part_case != WIRE__STATE_PART__PART_ELEMENTS)
        return false;
    const Wire__Tensor *tensor = iter->tensors[iter->next.tensor];
    size_t each = dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    uint64_t bytes = message->payload.bytes;
    return strcmp(part->elements->tensor, tensor->name) == 0 &&
           strcmp(part->elements->moment, next_moment(relay)) == 0 &&
           part->elements->first == iter->next.first && bytes > 0 && bytes % each == 0 &&
           bytes / each <= tensor->elements - iter->next.first;
}

/* Passes on as much of the caller's waiting message as one span takes. */
static bool pass_on(struct restore_relay *relay, struct link *caller, struct status *status)
{
    struct span_iter *iter = &relay->stream.iter;
    const struct payload *payload = &caller->waiting->payload;
    size_t each = dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    uint64_t left = (payload->bytes - relay->offset) / each;
    uint64_t count = left < span_iter_portion(iter) ? left : span_iter_portion(iter);
    struct counted_buffer *buffer = counted_buffer_new(count * each);
    if (!buffer)
        return fail_memory(status);
    struct payload_reader reader = {.payload = payload};
    payload_copy(&reader, NULL, relay->offset);
    payload_copy(&reader, buffer->bytes, count * each);
    span_iter_send_buffer(iter, state_stream_link(&relay->stream), buffer, count * each);
    span_iter_advance(iter, count);
    relay->offset = count == left ? 0 : relay->offset + count * each;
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
    if (link_drained(caller))
        return span_iter_is_over(&stream->iter) ||
               fail_expecting(relay, CODE_INVALID, "the state ends", status);
    if (!caller->waiting)
        return now_ms - relay->moved_ms < TIMEOUT_MS ||
               fail_expecting(relay, CODE_DEADLINE, "the caller fell silent", status);
    if (relay->offset == 0 && !is_expected(relay, caller->waiting))
        return fail_expecting(relay, CODE_INVALID, "a part that does not fit came", status);
    if (!state_stream_check(stream, status))
        return false;
    relay->moved_ms = now_ms;
    if (!link_has_room(state_stream_link(stream)))
        return true;
    *active = true;
    return pass_on(relay, caller, status);
}
