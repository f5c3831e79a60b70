#include "client/core/state_upload.h"

#include <stdlib.h>
#include <string.h>

#include "common/model/record.h"

void state_upload_clear(struct state_upload *upload)
{
    state_stream_close(&upload->stream);
    free(upload->record.steps);
    free(upload->record.scalars);
    free(upload->record.arrays.data);
    *upload = (struct state_upload){0};
}

static bool fill_record(struct state_upload *upload, const struct state_buffers *state_buffers,
                        const struct model *model, struct status *status)
{
    Wire__Record *record = &upload->record;
    record->step = *state_buffers->step_count;
    record->steps = calloc(model->count, sizeof *record->steps);
    record->arrays = (ProtobufCBinaryData){model->count, calloc(model->count, 1)};
    record->scalars = calloc(model->count, sizeof *record->scalars);
    if (!record->steps || !record->arrays.data || !record->scalars)
        return fail_memory(status);
    for (size_t i = 0; i < model->count; i++) {
        record->steps[record->n_steps++] = state_buffers->steps ? state_buffers->steps[i] : 0;
        if (state_buffers->scalars)
            record->scalars[record->n_scalars++] = state_buffers->scalars[i];
        for (size_t array = 0; array <= RULE_MAX_MOMENTS; array++)
            if (upload->lists[array] && upload->lists[array][i])
                record->arrays.data[i] |= (uint8_t)(1U << array);
    }
    return true;
}

bool state_upload_make(struct state_upload *upload, const struct state_buffers *state_buffers,
                       const struct model *model, const struct rule *rule, struct status *status)
{
    struct state_upload made = {.record = WIRE__RECORD__INIT};
    bool ok = state_buffers_arrange(state_buffers, rule, made.lists, status);
    if (ok)
        ok = fill_record(&made, state_buffers, model, status);
    if (ok)
        ok = record_check_counters(&made.record, model, rule, status);
    if (!ok) {
        state_upload_clear(&made);
        return false;
    }
    state_upload_clear(upload);
    *upload = made;
    return true;
}

bool state_upload_begin(struct state_upload *upload, const struct model *model,
                        const Wire__Map *map, const struct dialler *dialler,
                        const char *const *addresses, uint64_t ticket, struct status *status)
{
    state_stream_close(&upload->stream);
    upload->stream.iter = (struct span_iter){.tensors = model->tensors,
                                             .tensor_count = model->count,
                                             .arrays = upload->record.arrays.data,
                                             .map = map};
    Wire__Upload opening = WIRE__UPLOAD__INIT;
    opening.ticket = ticket;
    return state_stream_open(&upload->stream, dialler, addresses, &opening.base, status);
}

bool state_upload_poll(struct state_upload *upload, bool *active, struct status *status)
{
    struct span_iter *iter = &upload->stream.iter;
    if (span_iter_is_over(iter))
        return true;
    struct link *link = state_stream_link(&upload->stream);
    if (link->ended || !link_has_room(link))
        return true;
    size_t element_bytes = dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    uint64_t count = span_iter_message_elements(iter);
    /* The span is copied, so that the caller can reuse its memory as soon as a load fails. */
    struct counted_buffer *buffer = counted_buffer_new(count * element_bytes);
    if (!buffer)
        return fail_memory(status);
    const char *array = upload->lists[iter->next.array][iter->next.tensor];
    memcpy(buffer->bytes, array + iter->next.first * element_bytes, count * element_bytes);
    span_iter_send_buffer(iter, link, buffer, count * element_bytes);
    span_iter_advance(iter, count);
    *active = true;
    return true;
}
