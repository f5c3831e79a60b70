#include "client/core/state_upload.h"

#include <stdlib.h>
#include <string.h>

#include "common/model/data_cursor.h"
#include "common/model/record.h"

void state_upload_clear(struct state_upload *upload)
{
    state_stream_close(&upload->stream);
    message_free(upload->spans);
    message_free(upload->cursor);
    free(upload->record.rules.data);
    free(upload->record.steps);
    free(upload->record.scalars);
    free(upload->record.arrays.data);
    *upload = (struct state_upload){0};
}

/* Fails if the caller gives a tensor a moment that the rule lacks. */
static bool check_moments(const struct state_buffers *given, size_t tensor, const struct rule *rule,
                          struct status *status)
{
    for (size_t i = 0; i < given->moment_count; i++) {
        uint32_t array;
        bool is_given = given->moments[i].arrays && given->moments[i].arrays[tensor];
        if (is_given && !rule_find_array(rule, given->moments[i].name, &array, status))
            return false;
    }
    return true;
}

/* Returns the rule that a tensor is to be loaded under, or NULL on failure. */
static const struct rule *choose_rule(const struct state_buffers *given,
                                      const struct optimizer_spec *spec,
                                      const struct rule_set *declared, size_t tensor,
                                      struct status *status)
{
    const struct rule *rule = optimizer_spec_tensor_rule(spec, declared, tensor);
    bool is_frozen = spec->tensor_groups[tensor] == GROUP_NONE;
    if (given->rules && given->rules[tensor])
        return rule_find(given->rules[tensor], status);
    /* A frozen parameter has no group to say which rule its moments are of. */
    struct status ignored;
    for (size_t i = 0; is_frozen && i < declared->count; i++)
        if (!check_moments(given, tensor, rule, &ignored))
            rule = declared->rules[i];
    return rule;
}

static bool describe_tensor(struct state_upload *upload, const struct optimizer_spec *spec,
                            const struct rule_set *declared, size_t tensor, struct status *status)
{
    const struct state_buffers *given = &upload->state_buffers;
    Wire__Record *record = &upload->record;
    const char *name = spec->model.tensors[tensor]->name;
    const struct rule *rule = choose_rule(given, spec, declared, tensor, status);
    if (!rule || !check_moments(given, tensor, rule, status))
        return fail(status, CODE_INVALID, "tensor '%s': %s", name, status->message);
    record->rules.data[tensor] = rule_number(rule);
    record->steps[tensor] = given->steps ? given->steps[tensor] : 0;
    for (uint32_t array = 0; array <= RULE_MAX_MOMENTS; array++)
        if (state_buffers_array(given, tensor, rule, array))
            record->arrays.data[tensor] |= (uint8_t)(1U << array);

    const struct rule *group_rule = optimizer_spec_tensor_rule(spec, declared, tensor);
    if (spec->tensor_groups[tensor] != GROUP_NONE && rule != group_rule &&
        record_has_state(record, tensor))
        return fail(status, CODE_INVALID,
                    "the state of '%s' is of %s, but its group has %s; set the group's rule first",
                    name, rule_describe(rule), rule_describe(group_rule));

    for (uint32_t i = 0; i < rule->scalar_count; i++) {
        const float *values = state_buffers_scalars(given, rule->scalars[i].name);
        if (values)
            record->scalars[tensor * RULE_MAX_SCALARS + i] = values[tensor];
        else if (record->arrays.data[tensor] & ARRAYS_MOMENTS)
            return fail(status, CODE_INVALID, "the state of '%s' lacks '%s'; give all of it", name,
                        rule->scalars[i].name);
    }
    return true;
}

static bool fill_record(struct state_upload *upload, const struct optimizer_spec *spec,
                        struct status *status)
{
    const struct state_buffers *given = &upload->state_buffers;
    size_t count = spec->model.count;
    Wire__Record *record = &upload->record;
    record->step = *given->step_count;
    record->rules = (ProtobufCBinaryData){count, calloc(count, 1)};
    record->arrays = (ProtobufCBinaryData){count, calloc(count, 1)};
    record->n_steps = count;
    record->steps = calloc(count, sizeof *record->steps);
    record->n_scalars = count * RULE_MAX_SCALARS;
    record->scalars = calloc(record->n_scalars, sizeof *record->scalars);
    if (!record->rules.data || !record->arrays.data || !record->steps || !record->scalars)
        return fail_memory(status);

    struct rule_set declared = optimizer_spec_rules(spec);
    struct rule_set known = declared;
    for (size_t i = 0; i < count; i++) {
        if (!describe_tensor(upload, spec, &declared, i, status))
            return false;
        rule_set_add(&known, record_rule(record, i));
    }
    return state_buffers_check(given, &known, status);
}

static bool copy_cursor(struct state_upload *upload, struct status *status)
{
    const Wire__DataCursor *given = upload->state_buffers.cursor;
    if (!given)
        return true;
    if (!data_cursor_check(given, status))
        return false;
    upload->cursor = message_clone(&given->base);
    if (!upload->cursor)
        return fail_memory(status);
    upload->record.cursor = (Wire__DataCursor *)upload->cursor->body;
    upload->state_buffers.cursor = upload->record.cursor;
    return true;
}

bool state_upload_make(struct state_upload *upload, const struct state_buffers *state_buffers,
                       const struct optimizer_spec *spec, struct status *status)
{
    struct state_upload made = {.record = WIRE__RECORD__INIT, .state_buffers = *state_buffers};
    bool ok = fill_record(&made, spec, status);
    if (ok)
        ok = record_check_counters(&made.record, &spec->model, status);
    if (ok)
        ok = copy_cursor(&made, status);
    if (!ok) {
        state_upload_clear(&made);
        return false;
    }
    state_upload_clear(upload);
    *upload = made;
    return true;
}

bool state_upload_begin(struct state_upload *upload, const struct exchange *exchange,
                        const Wire__Map *map, const struct dialler *dialler,
                        const char *const *addresses, uint64_t ticket, struct status *status)
{
    state_stream_close(&upload->stream);
    Wire__Record record = upload->record;
    record.tensors = exchange->model->tensors;
    record.n_tensors = exchange->model->count;
    record.map = (Wire__Map *)map;
    message_free(upload->spans);
    upload->spans =
        record_with_optimizer_state(&record, optimizer_source_state(&exchange->optimizer));
    if (!upload->spans)
        return fail_memory(status);
    upload->stream.iter = span_iter_from_record(message_record(upload->spans));
    Wire__Upload opening = WIRE__UPLOAD__INIT;
    opening.ticket = ticket;
    return state_stream_open(&upload->stream, dialler, addresses, &opening.base, status);
}

/* Copies the first `count` elements of the next span to host memory. */
static bool copy_span(const struct state_upload *upload, const struct exchange *exchange, void *to,
                      uint64_t count, struct status *status)
{
    const struct span *next = &upload->stream.iter.next;
    enum dtype dtype = span_iter_dtype(&upload->stream.iter, DTYPE_F32);
    struct operand source = {.dtype = dtype};
    if (next->tensor < exchange->model->count)
        source.data = state_buffers_array(&upload->state_buffers, next->tensor,
                                          record_rule(&upload->record, next->tensor), next->array);
    else
        source = exchange->optimizer.tensors[next->tensor - exchange->model->count];
    source = operand_at(source, next->first);
    if (source.on_device)
        return device_copy(exchange->batch->device, (struct operand){to, dtype, false}, source,
                           count, status);
    memcpy(to, source.data, count * dtype_bytes(dtype));
    return true;
}

bool state_upload_poll(struct state_upload *upload, const struct exchange *exchange, bool *active,
                       struct status *status)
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
    if (!copy_span(upload, exchange, buffer->bytes, count, status)) {
        refcount_release(&buffer->refcount);
        return false;
    }
    span_iter_send_buffer(iter, link, buffer, count * element_bytes);
    span_iter_advance(iter, count);
    *active = true;
    return true;
}
