#include "server/shard/state_import.h"

#include <stdlib.h>

#include "common/model/record.h"

static const Wire__Load *load_of(const struct state_import *import)
{
    return message_frame(import->order)->load;
}

void state_import_clear(struct state_import *import, const struct status *reason)
{
    state_copier_stop(&import->copier);
    link_close(import->source, reason);
    state_copy_release(import->copy);
    optimizer_store_drop(import->optimizer, import->new_state);
    message_free(import->order);
    free(import->committed_arrays);
    *import = (struct state_import){.context = import->context,
                                    .params = import->params,
                                    .optimizer = import->optimizer,
                                    .phase = STATE_IMPORT_IDLE};
}

/* Tells the lead that the load has failed, and gives it up. */
static void abort_load(struct state_import *import, const struct status *failure)
{
    transfer_progress_finish(&import->progress, import->context,
                             param_store_held_bytes(import->params), failure, NULL);
    state_import_clear(import, failure);
}

/* ---- Beginning a load */

/* Asks the storage for the spans that this shard owns under the job's present map, which need not
 * be the map that the checkpoint was saved with. */
static bool request_checkpoint(struct state_import *import, const char *job, struct status *status)
{
    const Wire__Load *load = load_of(import);
    const struct param_store *params = import->params;
    Wire__Record record = *load->record;
    record.job = job;
    record.tensors = params->model.tensors;
    record.n_tensors = params->model.count;
    record.map = params->map;
    struct message *whole = record_with_optimizer_state(&record, load->optimizer_state);
    if (!whole)
        return fail_memory(status);
    Wire__StorageRequest request =
        storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_READ, job, load->checkpoint->id);
    request.writer = load->checkpoint->writer;
    request.record = (Wire__Record *)whole->body;
    import->source = shard_context_call_storage(import->context, &request, status);
    message_free(whole);
    return import->source != NULL;
}

static bool prepare_optimizer_state(struct state_import *import, struct status *status)
{
    const Wire__OptimizerState *state = load_of(import)->optimizer_state;
    if (!state)
        return true;
    if (!optimizer_state_check(state, &import->params->model, status))
        return false;
    import->new_state = optimizer_store_begin(import->optimizer, state, SHARE_FROM_LOAD, status);
    if (!import->new_state)
        return false;
    import->state_iter = optimizer_store_iter(import->optimizer, import->new_state);
    span_iter_start(&import->state_iter);
    return true;
}

/* Checks the Load, and takes all the memory that it needs now, so that the commit cannot fail. */
static bool prepare_load(struct state_import *import, const char *job, struct status *status)
{
    const Wire__Load *load = load_of(import);
    struct param_store *params = import->params;
    if (!record_check_counters(load->record, &params->model, status))
        return false;
    const uint8_t *arrays = load->record->arrays.data;
    const uint8_t *rules = load->record->rules.data;
    import->committed_arrays = malloc(params->model.count);
    if (!import->committed_arrays)
        return fail_memory(status);
    for (size_t i = 0; i < params->model.count; i++)
        if (record_has_state(load->record, i) && !params->model.tensors[i]->buffer &&
            !param_store_check_whole(params, i, record_rule(load->record, i), status))
            return false;
    if (!param_store_reserve_moments(params, arrays, rules, status))
        return false;
    if (!load->in_place) {
        import->copy = state_copy_new(params, arrays, import->context->setup.host, status);
        if (!import->copy)
            return false;
    }
    if (!prepare_optimizer_state(import, status))
        return false;
    import->iter = param_store_iter(params, arrays, rules);
    span_iter_start(&import->iter);
    if (load->checkpoint)
        return request_checkpoint(import, job, status);
    return true;
}

void state_import_on_load(struct state_import *import, const char *job, struct message *order)
{
    struct status status;
    status_set(&status, CODE_ABORTED, "the lead gave up the restore");
    state_import_clear(import, &status);
    /* A Load with no id only cancels the one before it. */
    if (!message_frame(order)->load->id) {
        message_free(order);
        return;
    }
    import->order = order;
    import->progress.id = load_of(import)->id;
    if (prepare_load(import, job, &status))
        import->phase = STATE_IMPORT_FILLING;
    else
        abort_load(import, &status);
}

void state_import_on_upload(struct state_import *import, struct link *link)
{
    link_skip(link);
    import->source = link;
}

/* ---- Filling */

static bool on_optimizer_span(struct state_import *import, const struct message *message,
                              struct status *status)
{
    uint64_t count = span_iter_check(&import->state_iter, message, DTYPE_F32, status);
    if (count == 0)
        return false;
    span_iter_advance(&import->state_iter, count);
    transfer_progress_add(&import->progress, import->context, message->payload.bytes);
    optimizer_share_append(import->new_state, &message->payload);
    return true;
}

/* Checks that a message is the next Span, and writes it to the copy or, in place, to the param
 * store. */
static bool on_span(struct state_import *import, const struct message *message,
                    struct status *status)
{
    if (span_iter_is_over(&import->iter))
        return on_optimizer_span(import, message, status);
    uint64_t count = span_iter_check(&import->iter, message, DTYPE_F32, status);
    if (count == 0)
        return false;
    struct operand sink = state_copy_span(import->copy, import->params, &import->iter.next);
    span_iter_advance(&import->iter, count);
    transfer_progress_add(&import->progress, import->context, message->payload.bytes);

    struct payload_reader reader = {.payload = &message->payload};
    if (import->copy) {
        payload_copy(&reader, sink.data, message->payload.bytes);
        return true;
    }
    struct batch *batch = import->context->batch;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    batch_unpack(batch, &reader, sink.dtype, sink, count);
    return device_wait(batch->device, batch_end(batch), status);
}

/* Returns whether the whole state has come. A checkpoint's spans count only once the storage has
 * ended its stream with success, which says that their checksums were right. */
static bool has_all_spans(const struct state_import *import)
{
    if (!span_iter_is_over(&import->iter) || !span_iter_is_over(&import->state_iter))
        return false;
    if (!load_of(import)->checkpoint)
        return true;
    return link_at_eof(import->source) && import->source->status.code == CODE_OK;
}

/* Backs the next slice of the load's memory or, once all is backed, takes the next span. A failure
 * ends only the load. */
static bool poll_filling(struct state_import *import, bool *active, struct status *status)
{
    if (!param_store_is_backed(import->params)) {
        *active = true;
        return param_store_back_slice(import->params, status);
    }
    if (!state_copy_is_backed(import->copy)) {
        *active = true;
        return state_copy_back_slice(import->copy, import->context->setup.host, status);
    }
    if (!optimizer_share_is_backed(import->new_state)) {
        *active = true;
        return optimizer_store_back_slice(import->optimizer, import->new_state, status);
    }
    if (has_all_spans(import)) {
        *active = true;
        import->phase = STATE_IMPORT_FULL;
        transfer_progress_finish(&import->progress, import->context,
                                 param_store_held_bytes(import->params), NULL, NULL);
        return true;
    }

    struct link *source = import->source;
    if (!source || !(source->waiting || link_at_eof(source)))
        return true;
    *active = true;
    if (!source->waiting)
        return link_fail(source, status);
    if (!on_span(import, source->waiting, status))
        return false;
    link_skip(source);
    return true;
}

/* ---- Committing */

bool state_import_commit(struct state_import *import, struct status *status)
{
    if (import->phase != STATE_IMPORT_FULL)
        return fail(status, CODE_INTERNAL,
                    "the lead committed a state that this shard had not loaded");
    const Wire__Record *record = load_of(import)->record;
    struct param_store *params = import->params;
    /* The commit zeroes each moment that the load does not bring, because a rule expects zeros in
     * a moment that it has not written. It also writes the loaded arrays, unless they went in
     * place. */
    for (size_t i = 0; i < params->model.count; i++) {
        uint8_t loaded = record->arrays.data[i];
        uint8_t zeroed = ARRAYS_MOMENTS & (uint8_t)~loaded;
        import->committed_arrays[i] = import->copy ? zeroed | loaded : zeroed;
    }
    tensor_counters_load(&params->counters, record);
    optimizer_store_commit(import->optimizer, import->new_state);
    import->new_state = NULL;
    state_copier_start(&import->copier, COPY_INTO_STORE, params, import->copy,
                       import->committed_arrays);
    import->phase = STATE_IMPORT_COMMITTING;
    return true;
}

bool state_import_poll(struct state_import *import, bool *active, struct status *status)
{
    struct status failure;
    if (import->phase == STATE_IMPORT_FILLING && !poll_filling(import, active, &failure))
        abort_load(import, &failure);
    if (import->phase != STATE_IMPORT_COMMITTING)
        return true;
    *active = true;
    if (!state_copier_poll(&import->copier, import->context->batch, status))
        return false;
    if (!state_copier_is_busy(&import->copier))
        state_import_clear(import, NULL);
    return true;
}
