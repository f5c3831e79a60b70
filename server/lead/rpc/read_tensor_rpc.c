/* ReadTensor: a range of one array, as numbers that grpcurl can show. */
#include <inttypes.h>
#include <string.h>

#include "common/base/text.h"
#include "common/model/record.h"
#include "kernels/convert.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/handlers.h"
#include "server/lead/rpc/read_proxy.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    ELEMENTS_PER_MESSAGE = 8192
};

static float float_at(const void *elements, enum dtype dtype, size_t index)
{
    if (dtype == DTYPE_F32)
        return ((const float *)elements)[index];
    uint16_t bits = ((const uint16_t *)elements)[index];
    return dtype == DTYPE_BF16 ? bf16_widen(bits) : f16_widen(bits);
}

static int64_t integer_at(const void *elements, enum dtype dtype, size_t index)
{
    switch (dtype) {
    case DTYPE_I64:
        return ((const int64_t *)elements)[index];
    case DTYPE_I32:
        return ((const int32_t *)elements)[index];
    case DTYPE_I16:
        return ((const int16_t *)elements)[index];
    case DTYPE_I8:
        return ((const int8_t *)elements)[index];
    default:
        return ((const uint8_t *)elements)[index];
    }
}

static void send_elements(const struct read_proxy *proxy, uint64_t first, void *elements,
                          size_t count)
{
    const Wire__ReadTensorRequest *request = link_peek(proxy->pending.link);
    enum dtype dtype = tensor_dtype(proxy->record->tensors[proxy->tensor], DTYPE_F32);
    union {
        float values[ELEMENTS_PER_MESSAGE];
        int64_t integers[ELEMENTS_PER_MESSAGE];
    } wide;
    Wire__ReadTensorResponse response = WIRE__READ_TENSOR_RESPONSE__INIT;
    response.step = proxy->record->step;
    response.first = first;
    response.dtype = (Wire__Dtype)dtype;
    if (request->raw) {
        response.data = (ProtobufCBinaryData){count * dtype_bytes(dtype), elements};
    } else if (dtype == DTYPE_F64) {
        response.doubles = elements;
        response.n_doubles = count;
    } else if (dtype_is_trainable(dtype)) {
        for (size_t i = 0; i < count; i++)
            wide.values[i] = float_at(elements, dtype, i);
        response.values = wide.values;
        response.n_values = count;
    } else {
        for (size_t i = 0; i < count; i++)
            wide.integers[i] = integer_at(elements, dtype, i);
        response.integers = wide.integers;
        response.n_integers = count;
    }
    link_send(proxy->pending.link, &response.base, NULL);
}

/* The answer has no header, but an empty range gets one message, which says which step it is of. */
static void send_header(const struct read_proxy *proxy)
{
    if (span_iter_is_over(&proxy->stream.iter))
        send_elements(proxy, proxy->first, NULL, 0);
}

static void send_span(const struct read_proxy *proxy, const struct payload *payload)
{
    const struct span_iter *iter = &proxy->stream.iter;
    size_t each = dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    struct payload_reader reader = {.payload = payload};
    _Alignas(8) unsigned char elements[ELEMENTS_PER_MESSAGE * 8];
    for (uint64_t sent = 0, total = payload->bytes / each; sent < total;
         sent += ELEMENTS_PER_MESSAGE) {
        size_t count = total - sent < ELEMENTS_PER_MESSAGE ? total - sent : ELEMENTS_PER_MESSAGE;
        payload_copy(&reader, elements, count * each);
        send_elements(proxy, iter->next.first + sent, elements, count);
    }
}

static bool find_tensor(const char *job, Wire__Tensor *const *tensors, size_t count,
                        const char *name, uint32_t *tensor, struct status *status)
{
    for (*tensor = 0; *tensor < count; ++*tensor) {
        const Wire__Tensor *candidate = tensors[*tensor];
        bool named = strcmp(candidate->name, name) == 0;
        for (size_t i = 0; i < candidate->n_aliases; i++)
            named |= strcmp(candidate->aliases[i], name) == 0;
        if (named)
            return true;
    }
    return fail(status, CODE_NOT_FOUND, "job '%s' has no tensor '%s'; ListTensors gives the names",
                job, name);
}

static bool find_array(const struct job *job, uint32_t tensor, const char *moment, uint32_t *array,
                       struct status *status)
{
    const struct rule *rule = tensor_counters_rule(&job->metadata.counters, tensor);
    *array = 0;
    char held[128] = "";
    for (uint32_t i = 0; *moment && i < RULE_MAX_MOMENTS; i++) {
        if (!(job->metadata.counters.arrays[tensor] >> (i + 1) & 1))
            continue;
        if (strcmp(rule->moments[i], moment) == 0)
            *array = i + 1;
        text_append(held, sizeof held, "%s%s", *held ? ", " : "", rule->moments[i]);
    }
    if (*moment && rule == &trainer_rule && !job->model.tensors[tensor]->buffer)
        return fail(status, CODE_NOT_FOUND,
                    "tensor '%s' has no moment '%s' on the shards, as it is stepped by %s; read "
                    "that state from the tensors that ListTensors marks `optimizer`",
                    job->model.tensors[tensor]->name, moment, rule_describe(rule));
    if (*moment && *array == 0)
        return fail(status, CODE_NOT_FOUND, "tensor '%s' has no moment '%s'; it has %s",
                    job->model.tensors[tensor]->name, moment, *held ? held : "none");
    return true;
}

static bool check_range(const Wire__Tensor *tensor, const struct rule *rule, uint32_t array,
                        const Wire__ReadTensorRequest *request, struct status *status)
{
    uint64_t elements = array_elements(tensor, rule, array);
    if (request->first <= elements && request->count <= elements - request->first)
        return true;
    return fail(status, CODE_OUT_OF_RANGE,
                "%" PRIu64 " elements from element %" PRIu64
                " are out of range: tensor '%s' has %" PRIu64 " in its %s",
                request->count, request->first, tensor->name, elements, array_name(rule, array));
}

/* The optimizer state may change with every step, so a tensor of it is looked for in the snapshot
 * that is read. */
static bool on_record(struct read_proxy *proxy, struct status *status)
{
    if (!proxy->pin.optimizer_state)
        return true;
    const Wire__ReadTensorRequest *request = link_peek(proxy->pending.link);
    const Wire__Record *record = proxy->record;
    if (!find_tensor(record->job, record->tensors, record->n_tensors, request->tensor,
                     &proxy->tensor, status))
        return false;
    if (*request->moment)
        return fail(status, CODE_NOT_FOUND, "tensor '%s' is optimizer state, and has no moments",
                    request->tensor);
    return check_range(record->tensors[proxy->tensor], record_rule(record, proxy->tensor), 0,
                       request, status);
}

bool read_tensor_rpc_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct read_proxy_format format = {on_record, send_header, send_span};
    const Wire__ReadTensorRequest *request = link_peek(link);
    struct job *job = job_table_find(cluster, request->job, status);
    uint32_t tensor;
    uint32_t array = 0;
    if (!job || !job_check_readable(job, status))
        return false;
    bool in_model = find_tensor(job->name, job->model.tensors, job->model.count, request->tensor,
                                &tensor, status);
    const Wire__OptimizerState *state = message_optimizer_state(job->metadata.optimizer_state);
    if (in_model) {
        const struct rule *rule = tensor_counters_rule(&job->metadata.counters, tensor);
        if (!find_array(job, tensor, request->moment, &array, status) ||
            !check_range(job->model.tensors[tensor], rule, array, request, status))
            return false;
    } else if (!state || state->n_tensors == 0) {
        return false;
    }
    struct read_proxy *proxy = read_proxy_new(cluster, &format, link, status);
    if (!proxy)
        return false;
    proxy->tensor = tensor;
    if (array > 0)
        proxy->moment_rule = tensor_counters_rule(&job->metadata.counters, tensor);
    proxy->first = request->first;
    proxy->count = request->count;
    proxy->pin = (struct snapshot_pin){.arrays = (uint8_t)(1U << array),
                                       .only_tensor = &proxy->tensor,
                                       .optimizer_state = !in_model};
    snapshot_pin_begin(&proxy->pin, job);
    return true;
}
