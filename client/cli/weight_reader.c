#include "client/cli/weight_reader.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "common/model/optimizer_state.h"
#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"

static bool fail_out_of_order(const struct cli_endpoint *endpoint, const char *expected,
                              struct status *status)
{
    return fail(status, CODE_INTERNAL,
                "%s sent something else in place of %s; check that it is of this release",
                endpoint->arguments->address, expected);
}

static bool add_tensor(struct weight_reader *reader, const Wire__Tensor *tensor, bool has_weights,
                       struct status *status)
{
    if (!model_add(&reader->model, tensor, status))
        return false;
    uint8_t *arrays = realloc(reader->arrays, reader->model.count);
    if (!arrays)
        return fail_memory(status);
    reader->arrays = arrays;
    arrays[reader->model.count - 1] = has_weights ? ARRAYS_WEIGHTS : 0;
    if (!has_weights && !tensor->buffer &&
        reader->model.tensors[reader->model.count - 1]->elements > 0)
        return fail(status, CODE_PRECONDITION,
                    "job '%s' has no weights for '%s', since no trainer sent any; have its "
                    "trainers push them",
                    reader->job, tensor->name);
    return true;
}

static bool start_iter(struct weight_reader *reader, struct status *status)
{
    if (!model_check(&reader->model, status))
        return false;
    reader->iter = (struct span_iter){.tensors = reader->model.tensors,
                                      .tensor_count = reader->model.count,
                                      .arrays = reader->arrays};
    span_iter_start(&reader->iter);
    return true;
}

/* ---- From the lead */

static const Wire__StatePart *message_part(const struct message *message)
{
    return (const Wire__StatePart *)message->body;
}

static bool read_header(struct weight_reader *reader, struct cli_endpoint *endpoint,
                        uint32_t *tensors, struct status *status)
{
    struct message *message = call_expect(endpoint, status);
    if (!message)
        return false;
    const Wire__StatePart *part = message_part(message);
    if (part->part_case != WIRE__STATE_PART__PART_HEADER) {
        message_free(message);
        return fail_out_of_order(endpoint, "a header", status);
    }
    text_format(reader->job, sizeof reader->job, "%s", part->header->job);
    reader->step = part->header->step;
    *tensors = part->header->tensors;
    message_free(message);
    return true;
}

static bool read_tensors(struct weight_reader *reader, struct cli_endpoint *endpoint,
                         struct status *status)
{
    struct message *message = call_expect(endpoint, status);
    if (!message)
        return false;
    const Wire__StatePart *part = message_part(message);
    bool ok = true;
    if (part->part_case != WIRE__STATE_PART__PART_TENSORS)
        ok = fail_out_of_order(endpoint, "a list of tensors", status);
    for (size_t i = 0; ok && i < part->tensors->n_tensors; i++) {
        const Wire__TensorStatus *entry = part->tensors->tensors[i];
        if (entry->tensor)
            ok = add_tensor(reader, entry->tensor, !entry->no_weights, status);
        else
            ok = fail_out_of_order(endpoint, "a tensor", status);
    }
    message_free(message);
    return ok;
}

static bool open_at_lead(struct weight_reader *reader, struct cli_endpoint *endpoint,
                         const Wire__Checkpoint *checkpoint, struct status *status)
{
    Wire__ConsolidateRequest request = WIRE__CONSOLIDATE_REQUEST__INIT;
    request.weights_only = true;
    if (checkpoint) {
        request.job = checkpoint->job;
        request.checkpoint = checkpoint->id;
    } else if (endpoint->arguments->job) {
        request.job = endpoint->arguments->job;
    }
    if (!call_lead(endpoint, &METHOD_CONSOLIDATE, &request.base, status))
        return false;
    uint32_t tensors = 0;
    if (!read_header(reader, endpoint, &tensors, status))
        return false;
    while (reader->model.count < tensors)
        if (!read_tensors(reader, endpoint, status))
            return false;
    return start_iter(reader, status);
}

/* As span_iter_check(), for a StatePart. */
static uint64_t check_part(const struct span_iter *iter, const struct cli_endpoint *endpoint,
                           const struct message *message, struct status *status)
{
    const Wire__StatePart *part = message_part(message);
    size_t element_bytes = dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    uint64_t count = message->payload.bytes / element_bytes;
    if (part->part_case != WIRE__STATE_PART__PART_ELEMENTS || part->elements->moment[0] ||
        strcmp(part->elements->tensor, iter->tensors[iter->next.tensor]->name) != 0 ||
        part->elements->first != iter->next.first || message->payload.bytes % element_bytes != 0 ||
        count == 0 || count > iter->next.count)
        return fail_out_of_order(endpoint, "the next weights", status);
    return count;
}

/* ---- From the storage */

/* Takes the model from a checkpoint's record, and starts the call that reads its weights. */
static bool read_record(struct weight_reader *reader, struct cli_endpoint *endpoint, uint64_t id,
                        const Wire__Record *record, struct status *status)
{
    text_format(reader->job, sizeof reader->job, "%s", record->job);
    reader->step = record->step;
    size_t count = record_model_count(record);
    for (size_t i = 0; i < count; i++)
        if (!add_tensor(reader, record->tensors[i], record->arrays.data[i] & ARRAYS_WEIGHTS,
                        status))
            return false;
    if (!start_iter(reader, status))
        return false;
    for (size_t i = 0; i < record->n_tensors; i++)
        record->arrays.data[i] &= i < count ? ARRAYS_WEIGHTS : 0;
    Wire__Record wanted = *record;
    wanted.map = NULL; /* with no map, the storage sends every shard's spans */
    Wire__StorageRequest request = WIRE__STORAGE_REQUEST__INIT;
    request.kind = WIRE__STORAGE_REQUEST__KIND__KIND_READ;
    request.job = record->job;
    request.checkpoint = id;
    request.writer = record->source->writer;
    request.record = &wanted;
    return call_storage(endpoint, &request, status);
}

static bool open_in_storage(struct weight_reader *reader, struct cli_endpoint *endpoint,
                            const Wire__Checkpoint *checkpoint, struct status *status)
{
    Wire__StorageRequest request = WIRE__STORAGE_REQUEST__INIT;
    request.kind = WIRE__STORAGE_REQUEST__KIND__KIND_OPEN;
    request.job = checkpoint->job;
    request.checkpoint = checkpoint->id;
    if (!call_storage(endpoint, &request, status))
        return false;
    struct message *message = call_expect(endpoint, status);
    while (message && message_frame(message)->body_case != WIRE__FRAME__BODY_RECORD) {
        message_free(message);
        message = call_expect(endpoint, status);
    }
    if (!message)
        return false;
    bool ok = read_record(reader, endpoint, checkpoint->id, message_frame(message)->record, status);
    message_free(message);
    return ok;
}

/* ---- From either */

bool weight_reader_open(struct weight_reader *reader, struct cli_endpoint *endpoint,
                        const Wire__Checkpoint *checkpoint, struct status *status)
{
    return endpoint->service ? open_in_storage(reader, endpoint, checkpoint, status)
                             : open_at_lead(reader, endpoint, checkpoint, status);
}

struct message *weight_reader_next(struct weight_reader *reader, struct cli_endpoint *endpoint,
                                   struct span *span, struct status *status)
{
    struct message *message = call_expect(endpoint, status);
    if (!message)
        return NULL;
    *span = reader->iter.next;
    span->count = endpoint->service ? span_iter_check(&reader->iter, message, DTYPE_F32, status)
                                    : check_part(&reader->iter, endpoint, message, status);
    if (span->count == 0) {
        message_free(message);
        return NULL;
    }
    span_iter_advance(&reader->iter, span->count);
    return message;
}

bool weight_reader_finish(struct cli_endpoint *endpoint, struct status *status)
{
    struct message *extra;
    if (!call_next(endpoint, &extra, status))
        return false;
    if (extra) {
        message_free(extra);
        return fail_out_of_order(endpoint, "the end of the weights", status);
    }
    return true;
}

void weight_reader_close(struct weight_reader *reader)
{
    model_free(&reader->model);
    free(reader->arrays);
}
