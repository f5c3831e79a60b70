#include "client/cli/weights.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"

static bool fail_disorder(const struct source *source, const char *expected, struct status *status)
{
    return fail(status, CODE_INTERNAL,
                "%s sent something else in place of %s; check that it is of this release",
                source->arguments->address, expected);
}

static bool add_tensor(struct weights *weights, const Wire__Tensor *tensor, bool has_weights,
                       struct status *status)
{
    if (!model_add(&weights->model, tensor, status))
        return false;
    uint8_t *arrays = realloc(weights->arrays, weights->model.count);
    if (!arrays)
        return fail_memory(status);
    weights->arrays = arrays;
    arrays[weights->model.count - 1] = has_weights ? ARRAYS_WEIGHTS : 0;
    if (!has_weights && !tensor->buffer &&
        weights->model.tensors[weights->model.count - 1]->elements > 0)
        return fail(status, CODE_PRECONDITION,
                    "job '%s' has no weights for '%s', since no trainer sent any; have its "
                    "trainers push them",
                    weights->job, tensor->name);
    return true;
}

static bool start_iter(struct weights *weights, struct status *status)
{
    if (!model_check(&weights->model, status))
        return false;
    weights->iter = (struct span_iter){.tensors = weights->model.tensors,
                                       .tensor_count = weights->model.count,
                                       .arrays = weights->arrays};
    span_iter_start(&weights->iter);
    return true;
}

/* ---- From the lead */

static const Wire__StatePart *message_part(const struct message *message)
{
    return (const Wire__StatePart *)message->body;
}

static bool take_header(struct weights *weights, struct source *source, uint32_t *tensors,
                        struct status *status)
{
    struct message *message = call_expect(source, status);
    if (!message)
        return false;
    const Wire__StatePart *part = message_part(message);
    bool ok = part->part_case == WIRE__STATE_PART__PART_HEADER ||
              fail_disorder(source, "a header", status);
    if (ok) {
        text_format(weights->job, sizeof weights->job, "%s", part->header->job);
        weights->step = part->header->step;
        *tensors = part->header->tensors;
    }
    message_free(message);
    return ok;
}

static bool take_tensors(struct weights *weights, struct source *source, struct status *status)
{
    struct message *message = call_expect(source, status);
    if (!message)
        return false;
    const Wire__StatePart *part = message_part(message);
    bool ok = part->part_case == WIRE__STATE_PART__PART_TENSORS ||
              fail_disorder(source, "a list of tensors", status);
    for (size_t i = 0; ok && i < part->tensors->n_tensors; i++) {
        const Wire__TensorStatus *entry = part->tensors->tensors[i];
        ok = entry->tensor ? add_tensor(weights, entry->tensor, !entry->no_weights, status)
                           : fail_disorder(source, "a tensor", status);
    }
    message_free(message);
    return ok;
}

static bool open_at_lead(struct weights *weights, struct source *source,
                         const Wire__Checkpoint *checkpoint, struct status *status)
{
    Wire__ConsolidateRequest request = WIRE__CONSOLIDATE_REQUEST__INIT;
    request.weights_only = true;
    if (checkpoint) {
        request.job = checkpoint->job;
        request.checkpoint = checkpoint->id;
    } else if (source->arguments->job) {
        request.job = source->arguments->job;
    }
    uint32_t tensors = 0;
    bool ok = call_lead(source, &METHOD_CONSOLIDATE, &request.base, status) &&
              take_header(weights, source, &tensors, status);
    while (ok && weights->model.count < tensors)
        ok = take_tensors(weights, source, status);
    return ok && start_iter(weights, status);
}

/* As span_iter_check(), for a StatePart. */
static uint64_t check_part(const struct span_iter *iter, const struct source *source,
                           const struct message *message, struct status *status)
{
    const Wire__StatePart *part = message_part(message);
    size_t each = dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    uint64_t count = message->payload.bytes / each;
    if (part->part_case != WIRE__STATE_PART__PART_ELEMENTS || part->elements->moment[0] ||
        strcmp(part->elements->tensor, iter->tensors[iter->next.tensor]->name) != 0 ||
        part->elements->first != iter->next.first || message->payload.bytes % each != 0 ||
        count == 0 || count > iter->next.count)
        return fail_disorder(source, "the next weights", status);
    return count;
}

/* ---- From the storage */

static bool read_record(struct weights *weights, struct source *source, uint64_t id,
                        const Wire__Record *record, struct status *status)
{
    text_format(weights->job, sizeof weights->job, "%s", record->job);
    weights->step = record->step;
    for (size_t i = 0; i < record->n_tensors; i++)
        if (!add_tensor(weights, record->tensors[i], record->arrays.data[i] & ARRAYS_WEIGHTS,
                        status))
            return false;
    if (!start_iter(weights, status))
        return false;
    for (size_t i = 0; i < record->n_tensors; i++)
        record->arrays.data[i] &= ARRAYS_WEIGHTS;
    Wire__Record wanted = *record;
    wanted.map = NULL;
    Wire__StorageRequest request = WIRE__STORAGE_REQUEST__INIT;
    request.kind = WIRE__STORAGE_REQUEST__KIND__KIND_READ;
    request.job = record->job;
    request.checkpoint = id;
    request.writer = record->source->writer;
    request.record = &wanted;
    return call_storage(source, &request, status);
}

static bool open_in_storage(struct weights *weights, struct source *source,
                            const Wire__Checkpoint *checkpoint, struct status *status)
{
    Wire__StorageRequest request = WIRE__STORAGE_REQUEST__INIT;
    request.kind = WIRE__STORAGE_REQUEST__KIND__KIND_OPEN;
    request.job = checkpoint->job;
    request.checkpoint = checkpoint->id;
    if (!call_storage(source, &request, status))
        return false;
    struct message *message = call_expect(source, status);
    while (message && message_frame(message)->body_case != WIRE__FRAME__BODY_RECORD) {
        message_free(message);
        message = call_expect(source, status);
    }
    bool ok = message &&
              read_record(weights, source, checkpoint->id, message_frame(message)->record, status);
    message_free(message);
    return ok;
}

/* ---- From either */

bool weights_open(struct weights *weights, struct source *source,
                  const Wire__Checkpoint *checkpoint, struct status *status)
{
    return source->service ? open_in_storage(weights, source, checkpoint, status)
                           : open_at_lead(weights, source, checkpoint, status);
}

struct message *weights_read(struct weights *weights, struct source *source, struct span *span,
                             struct status *status)
{
    struct message *message = call_expect(source, status);
    if (!message)
        return NULL;
    *span = weights->iter.next;
    span->count = source->service ? span_iter_check(&weights->iter, message, DTYPE_F32, status)
                                  : check_part(&weights->iter, source, message, status);
    if (span->count == 0) {
        message_free(message);
        return NULL;
    }
    span_iter_advance(&weights->iter, span->count);
    return message;
}

bool weights_confirm(struct source *source, struct status *status)
{
    struct message *extra;
    bool ok = call_next(source, &extra, status) &&
              (!extra || fail_disorder(source, "the end of the weights", status));
    message_free(extra);
    return ok;
}

void weights_close(struct weights *weights)
{
    model_free(&weights->model);
    free(weights->arrays);
}
