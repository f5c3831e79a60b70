#include "server/shard/state_import.h"

#include <stdlib.h>

#include "common/model/record.h"

static const Wire__Load *load_of(const struct state_import *import)
{
    return message_frame(import->order)->load;
}

void state_import_clear(struct state_import *import, const struct status *reason)
{
    copying_stop(&import->copying);
    link_close(import->source, reason);
    state_copy_drop(import->copy);
    message_free(import->order);
    free(import->adopted);
    *import = (struct state_import){.context = import->context, .params = import->params};
}

static void give_up(struct state_import *import, const struct status *failure)
{
    transfer_progress_finish(&import->transfer_progress, import->context, import->params->bytes,
                             failure, NULL);
    state_import_clear(import, failure);
}

static bool read_checkpoint(struct state_import *import, const char *job, struct status *status)
{
    const struct param_store *params = import->params;
    Wire__Record record = *load_of(import)->record;
    record.job = job;
    record.rule = params->rule->name;
    record.tensors = params->model.tensors;
    record.n_tensors = params->model.count;
    record.map = params->map;
    const Wire__CheckpointName *checkpoint = load_of(import)->checkpoint;
    Wire__StorageRequest request =
        request_of(WIRE__STORAGE_REQUEST__KIND__KIND_READ, job, checkpoint->id);
    request.writer = checkpoint->writer;
    request.record = &record;
    import->source = shard_context_run_request(import->context, &request, status);
    return import->source != NULL;
}

/* Takes all the memory now, so that adopting cannot fail. */
static bool prepare(struct state_import *import, const char *job, struct status *status)
{
    const Wire__Load *load = load_of(import);
    struct param_store *params = import->params;
    if (!record_check_counters(load->record, &params->model, params->rule, status))
        return false;
    const uint8_t *arrays = load->record->arrays.data;
    import->adopted = malloc(params->model.count);
    if (!import->adopted)
        return fail_memory(status);
    if (!param_store_reserve(params, arrays, status))
        return false;
    import->copy =
        load->in_place ? NULL : state_copy_new(params, arrays, import->context->setup.host, status);
    import->iter = param_store_iter(params, arrays);
    span_iter_start(&import->iter);
    return (load->in_place || import->copy) &&
           (!load->checkpoint || read_checkpoint(import, job, status));
}

void state_import_load(struct state_import *import, const char *job, struct message *order)
{
    struct status status;
    status_set(&status, CODE_ABORTED, "the lead gave up the restore");
    state_import_clear(import, &status);
    import->order = order;
    import->transfer_progress.id = load_of(import)->id;
    if (!import->transfer_progress.id)
        state_import_clear(import, NULL);
    else if (prepare(import, job, &status))
        import->phase = STATE_IMPORT_FILLING;
    else
        give_up(import, &status);
}

void state_import_accept_upload(struct state_import *import, struct link *link)
{
    link_skip(link);
    import->source = link;
}

static bool take_span(struct state_import *import, const struct message *message,
                      struct status *status)
{
    uint64_t count = span_iter_check(&import->iter, message, DTYPE_F32, status);
    if (count == 0)
        return false;
    struct operand sink = state_copy_span(import->copy, import->params, &import->iter.next);
    struct payload_reader reader = {.payload = &message->payload};
    struct batch *batch = import->context->batch;
    span_iter_advance(&import->iter, count);
    transfer_progress_add(&import->transfer_progress, import->context, message->payload.bytes);
    if (import->copy) {
        payload_copy(&reader, sink.data, message->payload.bytes);
        return true;
    }
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    batch_unpack(batch, &reader, sink.dtype, sink, count);
    return device_wait(batch->device, batch_end(batch), status);
}

/* A checkpoint's spans count only once the storage has vouched for them. */
static bool is_full(const struct state_import *import)
{
    return span_iter_is_over(&import->iter) &&
           (!load_of(import)->checkpoint ||
            (link_drained(import->source) && import->source->status.code == CODE_OK));
}

static void fill(struct state_import *import, bool *active)
{
    struct link *source = import->source;
    struct status failure;
    if (!param_store_is_backed(import->params)) {
        if (!param_store_back_slice(import->params, &failure))
            give_up(import, &failure);
    } else if (!state_copy_is_backed(import->copy)) {
        if (!state_copy_back_slice(import->copy, import->context->setup.host, &failure))
            give_up(import, &failure);
    } else if (is_full(import)) {
        import->phase = STATE_IMPORT_FULL;
        transfer_progress_finish(&import->transfer_progress, import->context, import->params->bytes,
                                 NULL, NULL);
    } else if (!source || !(source->waiting || link_drained(source))) {
        return;
    } else if (source->waiting ? take_span(import, source->waiting, &failure)
                               : link_fail(source, &failure)) {
        link_skip(source);
    } else {
        give_up(import, &failure);
    }
    *active = true;
}

bool state_import_commit(struct state_import *import, struct status *status)
{
    if (import->phase != STATE_IMPORT_FULL)
        return fail(status, CODE_INTERNAL,
                    "the lead adopted a state that this shard had not loaded");
    const Wire__Record *record = load_of(import)->record;
    struct param_store *params = import->params;
    /* A rule expects zeros in a moment that it has not written. */
    for (size_t i = 0; i < params->model.count; i++)
        import->adopted[i] = import->copy ? ARRAYS_MOMENTS | record->arrays.data[i]
                                          : ARRAYS_MOMENTS & (uint8_t)~record->arrays.data[i];
    tensor_counters_load(&params->counters, record);
    import->copying =
        (struct copying){params, import->copy, true, param_store_iter(params, import->adopted), 0};
    span_iter_start(&import->copying.iter);
    import->phase = STATE_IMPORT_COMMITTING;
    return true;
}

bool state_import_poll(struct state_import *import, bool *active, struct status *status)
{
    if (import->phase == STATE_IMPORT_FILLING)
        fill(import, active);
    if (import->phase != STATE_IMPORT_COMMITTING)
        return true;
    *active = true;
    if (!copying_advance(&import->copying, import->context->batch, status))
        return false;
    if (!copying_is_busy(&import->copying))
        state_import_clear(import, NULL);
    return true;
}
