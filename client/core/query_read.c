/* The query that reads one state of a job. The lead pins a snapshot, and the shards send its spans.
 * A failure that may be temporary, such as a job that does not exist yet or a snapshot that was
 * ended, starts the read again after a delay. */
#include <stdlib.h>
#include <string.h>

#include "client/core/query.h"
#include "client/core/read_differences.h"
#include "common/base/address.h"
#include "common/base/text.h"
#include "common/model/payload_io.h"
#include "common/model/record.h"
#include "common/model/state_stream.h"
#include "common/wire/methods.h"

enum {
    FIRST_RETRY_DELAY_MS = 20,
    MAX_RETRY_DELAY_MS = 1000,
    RENEW_PIN_PERIOD_MS = 1000,
    NO_TENSOR = -1,
};

/* One attempt at the read. It is all zero between attempts. */
struct read_attempt {
    struct link *lead;
    struct message *grant; /* the lead's TransferGrant, once it has arrived */
    const char *addresses[MAX_SHARDS];
    uint8_t *arrays; /* by the job's tensor: the set of arrays to fetch */

    /* Several of the caller's tensors match one of the job's if the job's is tied and the caller's
     * are not. So each of the job's tensors has a list of matches, which ends with NO_TENSOR. */
    int32_t *first_match; /* by the job's tensor */
    int32_t *next_match;  /* by the caller's tensor */

    struct optimizer_copy *optimizer; /* NULL unless that state is what is read */

    uint8_t *dtypes;         /* as in Fetch; NULL if the optimizer state is what is read */
    struct read_bases bases; /* all zero unless the shards may send differences */
    struct batch *batch;
    struct state_stream stream;
    uint64_t renewed_ms;
};

struct read_query {
    struct query query;
    struct query_read_setup setup;
    struct read_attempt attempt;
    uint64_t retry_delay_ms;
    uint64_t retry_ms;
    bool has_refused_difference; /* so later attempts ask for whole weights */
    char waiting_for[600];
    void *weights[]; /* a copy of the caller's list */
};

static const Wire__Record *record_of(const struct read_attempt *attempt)
{
    return message_frame(attempt->grant)->transfer_grant->record;
}

static void clear_read(struct query *query)
{
    struct read_attempt *attempt = &((struct read_query *)query)->attempt;
    state_stream_close(&attempt->stream);
    link_close(attempt->lead, NULL);
    message_free(attempt->grant);
    if (attempt->optimizer)
        shm_release(&attempt->optimizer->memory);
    difference_codec_free(&attempt->bases.codec);
    free(attempt->dtypes);
    free(attempt->batch);
    free(attempt->arrays);
    free(attempt->first_match);
    free(attempt->next_match);
    memset(attempt, 0, sizeof *attempt);
}

/* ---- Matching the caller's tensors with the job's */

/* Returns where the caller's tensor `ours` takes an array of the job's tensor `theirs`, or NULL if
 * it does not want that array. */
static void *find_sink(const struct read_query *read, size_t ours, size_t theirs, uint32_t array)
{
    const struct rule *rule = record_rule(record_of(&read->attempt), theirs);
    return state_buffers_array(&read->setup.state_buffers, ours, rule, array);
}

static bool check_match(const struct read_query *read, const Wire__Tensor *ours,
                        const Wire__Tensor *theirs, struct status *status)
{
    enum dtype our_dtype = (enum dtype)ours->dtype;
    bool types_fit;
    if (read->setup.weights) {
        /* Weights are converted to the caller's type. Only the CPU can widen them to float64. */
        bool widens = our_dtype == DTYPE_F64 && read->setup.device->host_memory && !theirs->buffer;
        bool converts = (widens || dtype_is_trainable(our_dtype)) &&
                        dtype_is_trainable((enum dtype)theirs->dtype);
        types_fit = converts || ours->dtype == theirs->dtype;
    } else {
        types_fit = tensor_dtype(ours, DTYPE_F32) == tensor_dtype(theirs, DTYPE_F32);
    }
    if (types_fit && tensor_same_shape(ours, theirs))
        return true;
    return fail(status, CODE_INVALID,
                "the models differ: there is %s here, but %s in the job; build the same model",
                tensor_describe(ours).text, tensor_describe(theirs).text);
}

/* Finds the job's tensor for the caller's tensor `index`, and notes which arrays to fetch. */
static bool match_tensor(struct read_query *read, size_t index, const struct names *names,
                         struct status *status)
{
    struct read_attempt *attempt = &read->attempt;
    const Wire__Record *record = record_of(attempt);
    const Wire__Tensor *ours = read->setup.model->tensors[index];
    if (read->setup.weights && !read->weights[index])
        return true;
    const struct name *name = names_find(names, ours->name);
    if (read->setup.missing) {
        read->setup.missing[index] = !name || !(record->arrays.data[name->tensor] & ARRAYS_WEIGHTS);
        if (read->setup.missing[index])
            return true;
    }
    if (!name)
        return fail(status, CODE_INVALID,
                    "job '%s' has no tensor '%s'; build the same model, name another job, or read "
                    "only what the job has (in Python, with strict=False)",
                    record->job, ours->name);
    if (!check_match(read, ours, record->tensors[name->tensor], status))
        return false;
    uint8_t job_arrays = record->arrays.data[name->tensor];
    if (read->setup.weights && !(job_arrays & ARRAYS_WEIGHTS))
        return fail(status, CODE_PRECONDITION,
                    "the job has no weights for '%s'; have its trainers push them", ours->name);
    for (uint32_t array = 0; array <= RULE_MAX_MOMENTS; array++)
        if (find_sink(read, index, name->tensor, array))
            attempt->arrays[name->tensor] |= (uint8_t)(job_arrays & 1U << array);
    /* A parameter travels in 16 bits only if all of its matches are to be rounded alike. */
    enum dtype dtype = (enum dtype)ours->dtype;
    uint8_t *travels_as = &attempt->dtypes[name->tensor];
    bool all_alike = attempt->first_match[name->tensor] == NO_TENSOR || *travels_as == dtype;
    *travels_as =
        read->setup.weights && all_alike && dtype_is_trainable(dtype) ? (uint8_t)dtype : DTYPE_F32;
    attempt->next_match[index] = attempt->first_match[name->tensor];
    attempt->first_match[name->tensor] = (int32_t)index;
    return true;
}

static bool match_tensors(struct read_query *read, struct status *status)
{
    struct read_attempt *attempt = &read->attempt;
    struct model theirs = record_model(record_of(attempt));
    attempt->arrays = calloc(record_of(attempt)->n_tensors, 1);
    attempt->first_match = calloc(theirs.count, sizeof *attempt->first_match);
    attempt->next_match = calloc(read->setup.model->count, sizeof *attempt->next_match);
    attempt->dtypes = malloc(theirs.count);
    attempt->batch = batch_new(read->setup.device);
    if (!attempt->batch || !attempt->dtypes || !attempt->arrays || !attempt->first_match ||
        !attempt->next_match)
        return fail_memory(status);
    memset(attempt->dtypes, DTYPE_F32, theirs.count);
    for (size_t i = 0; i < theirs.count; i++)
        attempt->first_match[i] = NO_TENSOR;
    struct names names;
    bool ok = names_make(&names, &theirs, status);
    for (size_t i = 0; ok && i < read->setup.model->count; i++)
        ok = match_tensor(read, i, &names, status);
    free(names.sorted);
    return ok;
}

/* Makes room for the job's optimizer state, and notes its tensors as the arrays to fetch. */
static bool choose_optimizer_state(struct read_attempt *attempt, struct status *status)
{
    const Wire__Record *record = record_of(attempt);
    Wire__OptimizerState state = record_optimizer_state(record);
    attempt->arrays = calloc(record->n_tensors, 1);
    if (!attempt->arrays)
        return fail_memory(status);
    memset(attempt->arrays + record_model_count(record), ARRAYS_WEIGHTS, state.n_tensors);
    attempt->optimizer = optimizer_copy_new(&state, status);
    return attempt->optimizer != NULL;
}

/* ---- One attempt */

static bool request_pin(struct read_query *read, struct status *status)
{
    const struct query_setup *setup = &read->query.setup;
    read->attempt.lead = dialler_call(&setup->dialler, setup->address, &METHOD_CONTROL);
    if (!read->attempt.lead)
        return fail_memory(status);
    Wire__PinSnapshot request = WIRE__PIN_SNAPSHOT__INIT;
    request.protocol = PROTOCOL_VERSION;
    request.job = setup->job;
    request.min_step = read->setup.min_step;
    request.moments = read->setup.state_buffers.moment_count > 0;
    request.only_optimizer_state = read->setup.optimizer.memory != NULL;
    request.member = setup->activity != NULL;
    frame_send(read->attempt.lead, (struct round_id){0}, &request.base, NULL);
    return true;
}

/* Returns the type in which the iterator's next span travels, if it is of a parameter. */
static enum dtype parameter_dtype(const struct read_attempt *attempt, const struct span_iter *iter)
{
    return attempt->dtypes ? (enum dtype)attempt->dtypes[iter->next.tensor] : DTYPE_F32;
}

/* Returns the caller's elements of a span, as for read_bases. `context` is the read. */
static struct operand locate_base(const void *context, const struct span_iter *iter)
{
    const struct read_query *read = context;
    int32_t ours = read->attempt.first_match[iter->next.tensor];
    struct operand base = {read->weights[ours], parameter_dtype(&read->attempt, iter), true};
    if (iter->tensors[iter->next.tensor]->buffer ||
        (enum dtype)read->setup.model->tensors[ours]->dtype != base.dtype)
        return (struct operand){0};
    return operand_at(base, iter->next.first);
}

/* Calls the shards, and asks each for its spans of the pinned snapshot. */
static bool fetch_spans(struct read_query *read, struct status *status)
{
    const struct query_setup *setup = &read->query.setup;
    struct read_attempt *attempt = &read->attempt;
    const Wire__TransferGrant *grant = message_frame(attempt->grant)->transfer_grant;
    attempt->stream.iter = span_iter_from_record(grant->record);
    attempt->stream.iter.arrays = attempt->arrays;
    Wire__Fetch fetch = WIRE__FETCH__INIT;
    fetch.ticket = grant->ticket;
    fetch.ring = setup->pass_fd != NULL;
    fetch.arrays = (ProtobufCBinaryData){grant->record->n_tensors, attempt->arrays};
    fetch.rules = grant->record->rules;
    if (attempt->dtypes)
        fetch.dtypes = (ProtobufCBinaryData){record_model_count(grant->record), attempt->dtypes};
    if (!grant->differences || !read->setup.weights || read->has_refused_difference)
        return state_stream_open(&attempt->stream, &setup->dialler, attempt->addresses, &fetch.base,
                                 status);

    if (!state_stream_open(&attempt->stream, &setup->dialler, attempt->addresses, NULL, status))
        return false;
    struct device *device = read->setup.device;
    attempt->bases = (struct read_bases){.locate = locate_base, .context = read, .device = device};
    device_borrow(device, read->setup.stream);
    bool ok = read_differences_send_fetches(&attempt->bases, &attempt->stream, fetch, status);
    device_give_back(device);
    return ok;
}

/* Matches the tensors, and asks the shards for the spans of the pinned snapshot. */
static bool on_transfer_grant(struct read_query *read, struct status *status)
{
    const struct query_setup *setup = &read->query.setup;
    struct read_attempt *attempt = &read->attempt;
    attempt->grant = link_take(attempt->lead);
    const Wire__TransferGrant *grant = message_frame(attempt->grant)->transfer_grant;
    if (!record_check(grant->record, status))
        return false;
    if (!grant->record->map || grant->n_addresses != grant->record->map->shards)
        return fail_unexpected(status, message_frame(attempt->grant),
                               "without each shard's address");
    if (!addresses_resolve(attempt->addresses, grant->addresses, grant->n_addresses, setup->address,
                           status))
        return false;
    struct rule_set rules = read->setup.rules;
    size_t model_count = record_model_count(grant->record);
    for (size_t i = 0; i < model_count; i++)
        rule_set_add(&rules, record_rule(grant->record, i));
    if (!state_buffers_check(&read->setup.state_buffers, &rules, status))
        return false;
    bool is_chosen = read->setup.optimizer.memory ? choose_optimizer_state(attempt, status)
                                                  : match_tensors(read, status);
    if (!is_chosen)
        return false;
    if (read->setup.cursor && !data_cursor_copy(read->setup.cursor, grant->record->cursor))
        return fail_memory(status);
    return fetch_spans(read, status);
}

static bool on_lead_frame(struct read_query *read, struct status *status)
{
    struct read_attempt *attempt = &read->attempt;
    const Wire__Frame *frame = link_peek(attempt->lead);
    if (frame->body_case == WIRE__FRAME__BODY_TRANSFER_GRANT && !attempt->grant)
        return on_transfer_grant(read, status);
    if (frame->body_case != WIRE__FRAME__BODY_PIN_PENDING)
        return fail_unexpected(status, frame, "in place of TransferGrant");
    text_escape(read->waiting_for, sizeof read->waiting_for, frame->pin_pending->waiting_for);
    link_skip(attempt->lead);
    return true;
}

/* Copies the current span, of `count` elements, into the caller's `tensor`. */
static bool copy_span(struct read_query *read, size_t tensor, const struct payload *payload,
                      uint64_t count, struct status *status)
{
    const struct read_attempt *attempt = &read->attempt;
    const struct span_iter *iter = &attempt->stream.iter;
    enum dtype dtype = span_iter_dtype(iter, parameter_dtype(attempt, iter));
    struct operand sink = {find_sink(read, tensor, iter->next.tensor, iter->next.array), dtype,
                           true};
    struct payload_reader reader = {.payload = payload};
    struct device *device = read->setup.device;
    /* A consolidation copies from host to host, in which a GPU has no part. A CPU device is used,
     * because its copy is quicker than the C library's. */
    if (!read->setup.weights && !device->host_memory) {
        payload_copy(&reader, operand_at(sink, iter->next.first).data, payload->bytes);
        return true;
    }
    if (read->setup.weights)
        sink.dtype = (enum dtype)read->setup.model->tensors[tensor]->dtype;
    /* No kernel works in float64. */
    if (sink.dtype == DTYPE_F64 && dtype == DTYPE_F32) {
        double *wide = operand_at(sink, iter->next.first).data;
        for (uint64_t i = 0; i < count; i++) {
            float value;
            payload_copy(&reader, &value, sizeof value);
            wide[i] = value;
        }
        return true;
    }
    device_borrow(device, read->setup.stream);
    batch_begin(attempt->batch, (struct operation){.kind = OPERATION_COMBINE});
    batch_unpack(attempt->batch, &reader, dtype, operand_at(sink, iter->next.first), count);
    bool ok = device_wait(device, batch_end(attempt->batch), status);
    device_give_back(device);
    return ok;
}

/* Copies the current span, of `count` elements, to every place that is to get it. */
static bool deliver_span(struct read_query *read, const struct payload *payload, uint64_t count,
                         struct status *status)
{
    const struct read_attempt *attempt = &read->attempt;
    const struct span_iter *iter = &attempt->stream.iter;
    if (attempt->optimizer) {
        size_t first_tensor = iter->tensor_count - attempt->optimizer->count;
        struct operand sink = {attempt->optimizer->tensors[iter->next.tensor - first_tensor].data,
                               span_iter_dtype(iter, DTYPE_F32), false};
        struct payload_reader reader = {.payload = payload};
        payload_copy(&reader, operand_at(sink, iter->next.first).data, payload->bytes);
        return true;
    }
    for (int32_t i = attempt->first_match[iter->next.tensor]; i != NO_TENSOR;
         i = attempt->next_match[i]) {
        if (!find_sink(read, (size_t)i, iter->next.tensor, iter->next.array))
            continue;
        if (!copy_span(read, (size_t)i, payload, count, status))
            return false;
    }
    return true;
}

/* Decodes the waiting Span's difference. If that fails, the next attempt reads whole weights. */
static bool decode_span(struct read_query *read, struct status *status)
{
    struct read_attempt *attempt = &read->attempt;
    if (!attempt->bases.locate)
        return fail_unexpected(status, link_peek(state_stream_link(&attempt->stream)),
                               "with a difference that was not asked for");
    device_borrow(read->setup.device, read->setup.stream);
    read->has_refused_difference = !read_differences_decode(&attempt->bases, &attempt->stream);
    device_give_back(read->setup.device);
    if (read->has_refused_difference)
        return fail(status, CODE_ABORTED, "a difference did not give its checksum");
    return true;
}

static bool on_shard_frame(struct read_query *read, uint64_t now_ms, struct status *status)
{
    struct read_attempt *attempt = &read->attempt;
    struct span_iter *iter = &attempt->stream.iter;
    struct link *link = state_stream_link(&attempt->stream);
    fd_send_function *pass_fd = read->query.setup.pass_fd;
    bool is_shm_offer = message_frame(link->waiting)->body_case == WIRE__FRAME__BODY_SHM_OFFER;
    if (pass_fd) {
        if (!state_stream_poll_ring(&attempt->stream, pass_fd, status))
            return false;
        if (is_shm_offer)
            return true;
    }
    const Wire__Frame *frame = link_peek(link);
    bool is_difference = frame->body_case == WIRE__FRAME__BODY_SPAN && frame->span->difference;
    if (is_difference && !decode_span(read, status))
        return false;
    uint64_t count = span_iter_check(iter, link->waiting, parameter_dtype(attempt, iter), status);
    if (count == 0 || !deliver_span(read, &link->waiting->payload, count, status))
        return false;
    state_stream_advance(&attempt->stream, count);
    if (now_ms - attempt->renewed_ms >= RENEW_PIN_PERIOD_MS) {
        attempt->renewed_ms = now_ms;
        Wire__RenewPin renewal = WIRE__RENEW_PIN__INIT;
        frame_send(attempt->lead, (struct round_id){0}, &renewal.base, NULL);
    }
    return true;
}

static bool poll_attempt(struct read_query *read, uint64_t now_ms, bool *active,
                         struct status *status)
{
    struct read_attempt *attempt = &read->attempt;
    if (!attempt->lead && now_ms < read->retry_ms)
        return true;
    if (!attempt->lead)
        return request_pin(read, status);
    if (link_at_eof(attempt->lead))
        return link_fail(attempt->lead, status);
    if (attempt->lead->waiting) {
        *active = true;
        return on_lead_frame(read, status);
    }
    if (!attempt->grant)
        return true;
    if (!state_stream_check(&attempt->stream, status))
        return false;
    if (!state_stream_link(&attempt->stream)->waiting)
        return true;
    *active = true;
    return on_shard_frame(read, now_ms, status);
}

/* ---- The query */

/* Gives the caller's tensor `ours` the counters of the job's tensor `theirs`, and sets to NULL each
 * of its arrays that the job does not have. */
static void report_tensor(const struct state_buffers *state_buffers, size_t ours,
                          const Wire__Record *record, size_t theirs)
{
    const struct rule *rule = record_rule(record, theirs);
    unsigned arrays = record->arrays.data[theirs];
    uint32_t index;
    struct status ignored;
    if (state_buffers->rules)
        state_buffers->rules[ours] = record->tensors[theirs]->buffer ? NULL : rule->name;
    if (state_buffers->steps)
        state_buffers->steps[ours] = record->steps[theirs];
    if (state_buffers->weights && !(arrays & ARRAYS_WEIGHTS))
        state_buffers->weights[ours] = NULL;
    for (size_t i = 0; i < state_buffers->moment_count; i++) {
        bool is_of_rule = rule_find_array(rule, state_buffers->moments[i].name, &index, &ignored);
        if (state_buffers->moments[i].arrays && !(is_of_rule && arrays >> index & 1))
            state_buffers->moments[i].arrays[ours] = NULL;
    }
    for (size_t i = 0; i < state_buffers->scalar_count; i++) {
        bool is_of_rule = rule_find_scalar(rule, state_buffers->scalars[i].name, &index, &ignored);
        if (state_buffers->scalars[i].values)
            state_buffers->scalars[i].values[ours] =
                is_of_rule ? record_scalar(record, theirs, index) : 0;
    }
}

static void report_counts(struct read_query *read)
{
    const struct read_attempt *attempt = &read->attempt;
    const struct state_buffers *state_buffers = &read->setup.state_buffers;
    const Wire__Record *record = record_of(attempt);
    *state_buffers->step_count = record->step;
    size_t count = record_model_count(record);
    for (size_t tensor = 0; tensor < count; tensor++)
        for (int32_t i = attempt->first_match[tensor]; i != NO_TENSOR; i = attempt->next_match[i])
            report_tensor(state_buffers, (size_t)i, record, tensor);
}

static void finish_read(struct read_query *read)
{
    struct read_attempt *attempt = &read->attempt;
    read->query.answer = record_of(attempt)->step;
    if (attempt->optimizer) {
        *read->setup.optimizer.tensors = attempt->optimizer->tensors;
        *read->setup.optimizer.count = attempt->optimizer->count;
        *read->setup.optimizer.memory = &attempt->optimizer->memory;
        attempt->optimizer = NULL;
    } else if (!read->setup.weights) {
        report_counts(read);
    }
}

/* Returns whether another attempt may succeed. Only a reader waits for a job to come into being. */
static bool is_transient(const struct read_query *read, enum code code)
{
    bool reader = !read->query.setup.activity;
    return code == CODE_ABORTED || code == CODE_UNAVAILABLE || code == CODE_CANCELLED ||
           (code == CODE_NOT_FOUND && reader && !read->attempt.grant);
}

static bool poll_read(struct query *query, uint64_t now_ms, bool *active)
{
    struct read_query *read = (struct read_query *)query;
    struct status status;
    if (poll_attempt(read, now_ms, active, &status)) {
        bool is_complete = read->attempt.grant && span_iter_is_over(&read->attempt.stream.iter);
        if (is_complete)
            finish_read(read);
        return !is_complete;
    }
    if (!is_transient(read, status.code)) {
        query->failure = status;
        return false;
    }
    text_format(read->waiting_for, sizeof read->waiting_for, "job '%s' at %s (%s)",
                query->setup.job, query->setup.address, status.message);
    clear_read(query);
    read->retry_ms = now_ms + read->retry_delay_ms;
    read->retry_delay_ms *= 2;
    if (read->retry_delay_ms > MAX_RETRY_DELAY_MS)
        read->retry_delay_ms = MAX_RETRY_DELAY_MS;
    return true;
}

static void explain_read(const struct query *query, char *text, size_t size)
{
    const struct read_query *read = (const struct read_query *)query;
    if (read->attempt.grant)
        state_stream_describe_shard(&read->attempt.stream, text, size);
    else
        text_format(text, size, "%s", read->waiting_for);
}

struct query *query_read(const struct query_setup *setup, const struct query_read_setup *request,
                         uint64_t now_ms, struct status *status)
{
    static const struct query_kind kind = {poll_read, explain_read, clear_read};
    size_t list_bytes = request->model->count * sizeof(void *);
    struct read_query *read = query_new(&kind, sizeof *read + list_bytes, setup, now_ms, status);
    if (!read)
        return NULL;
    read->setup = *request;
    read->retry_delay_ms = FIRST_RETRY_DELAY_MS;
    if (request->weights)
        read->setup.state_buffers.weights = memcpy(read->weights, request->weights, list_bytes);
    text_format(read->waiting_for, sizeof read->waiting_for,
                "the lead at %s, which cannot be reached", setup->address);
    return &read->query;
}
