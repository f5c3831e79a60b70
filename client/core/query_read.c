/* Reads one state of a job: the lead holds it, and the shards send it. Whatever may pass, such as a
 * job that is not there yet or a snapshot that was ended, starts the read again. */
#include <stdlib.h>
#include <string.h>

#include "client/core/query.h"
#include "common/base/address.h"
#include "common/base/text.h"
#include "common/model/payload_io.h"
#include "common/model/record.h"
#include "common/model/state_stream.h"
#include "common/wire/methods.h"

enum {
    FIRST_PAUSE_MS = 20,
    LONGEST_PAUSE_MS = 1000,
    RENEW_EVERY_MS = 1000,
    NOBODY = -1,
};

/* What one try has. All zero between tries. */
struct attempt {
    struct link *lead;
    struct message *access;
    const char *addresses[MAX_SHARDS];
    void **lists[1 + RULE_MAX_MOMENTS]; /* the caller's, by array */
    uint8_t *arrays;                    /* to fetch */
    int32_t *firsts; /* by the job's tensor: the first of the caller's that is it, or NOBODY */
    int32_t *
        others; /* by the caller's tensor: the next such, where the job's is tied and its are not */
    enum dtype dtype;
    struct batch *batch;
    struct state_stream stream;
    uint64_t renewed_ms;
};

struct read {
    struct query query;
    struct reading_setup setup;
    struct attempt attempt;
    uint64_t pause_ms;
    uint64_t resume_ms;
    char waiting_for[600];
    void *weights[]; /* a copy of the caller's list */
};

static const Wire__Record *record_of(const struct attempt *attempt)
{
    return message_frame(attempt->access)->transfer_grant->record;
}

static void clear_read(struct query *query)
{
    struct attempt *attempt = &((struct read *)query)->attempt;
    state_stream_close(&attempt->stream);
    link_close(attempt->lead, NULL);
    message_free(attempt->access);
    free(attempt->batch);
    free(attempt->arrays);
    free(attempt->firsts);
    free(attempt->others);
    memset(attempt, 0, sizeof *attempt);
}

/* ---- Matching the caller's tensors with the job's */

static bool is_wanted(const struct attempt *attempt, size_t tensor, size_t array)
{
    return attempt->lists[array] && attempt->lists[array][tensor];
}

static bool check_match(const struct read *read, const Wire__Tensor *ours,
                        const Wire__Tensor *theirs, struct status *status)
{
    bool converts = read->setup.weights != NULL;
    bool widens =
        (enum dtype)ours->dtype == DTYPE_F64 && read->setup.device->host_memory && !theirs->buffer;
    bool floats = (widens || dtype_is_trainable((enum dtype)ours->dtype)) &&
                  dtype_is_trainable((enum dtype)theirs->dtype);
    bool typed = converts ? floats || ours->dtype == theirs->dtype
                          : tensor_dtype(ours, DTYPE_F32) == tensor_dtype(theirs, DTYPE_F32);
    if (typed && tensor_same_shape(ours, theirs))
        return true;
    return fail(status, CODE_INVALID,
                "the models differ: there is %s here, but %s in the job; build the same model",
                tensor_describe(ours).text, tensor_describe(theirs).text);
}

static bool match_tensor(struct read *read, size_t index, const struct names *names,
                         struct status *status)
{
    struct attempt *attempt = &read->attempt;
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
    uint8_t held = record->arrays.data[name->tensor];
    if (read->setup.weights && !(held & ARRAYS_WEIGHTS))
        return fail(status, CODE_PRECONDITION,
                    "the job has no weights for '%s'; have its trainers push them", ours->name);
    for (size_t array = 0; array <= RULE_MAX_MOMENTS; array++)
        if (is_wanted(attempt, index, array))
            attempt->arrays[name->tensor] |= (uint8_t)(held & 1U << array);
    attempt->others[index] = attempt->firsts[name->tensor];
    attempt->firsts[name->tensor] = (int32_t)index;
    /* Parameters travel in 16 bits only if all of them are to be rounded alike. */
    if (read->setup.weights && !record->tensors[name->tensor]->buffer)
        attempt->dtype = !attempt->dtype || attempt->dtype == (enum dtype)ours->dtype
                             ? (enum dtype)ours->dtype
                             : DTYPE_F32;
    return true;
}

static bool match(struct read *read, struct status *status)
{
    struct attempt *attempt = &read->attempt;
    struct model theirs = record_model(record_of(attempt));
    attempt->arrays = calloc(theirs.count, 1);
    attempt->firsts = calloc(theirs.count, sizeof *attempt->firsts);
    attempt->others = calloc(read->setup.model->count, sizeof *attempt->others);
    attempt->batch = batch_new(read->setup.device);
    if (!attempt->batch || !attempt->arrays || !attempt->firsts || !attempt->others)
        return fail_memory(status);
    for (size_t i = 0; i < theirs.count; i++)
        attempt->firsts[i] = NOBODY;
    struct names names;
    bool ok = names_make(&names, &theirs, status);
    for (size_t i = 0; ok && i < read->setup.model->count; i++)
        ok = match_tensor(read, i, &names, status);
    free(names.sorted);
    attempt->dtype = dtype_is_trainable(attempt->dtype) ? attempt->dtype : DTYPE_F32;
    return ok;
}

/* ---- One try */

static bool ask(struct read *read, struct status *status)
{
    const struct query_setup *setup = &read->query.setup;
    read->attempt.lead = dialler_call(&setup->dialler, setup->address, &METHOD_CONTROL);
    if (!read->attempt.lead)
        return fail_memory(status);
    Wire__PinSnapshot hold = WIRE__PIN_SNAPSHOT__INIT;
    hold.protocol = PROTOCOL_VERSION;
    hold.job = setup->job;
    hold.min_step = read->setup.min_step;
    hold.moments = read->setup.state_buffers.moment_count > 0;
    hold.member = setup->activity != NULL;
    frame_send(read->attempt.lead, (struct round_id){0}, &hold.base, NULL);
    return true;
}

static bool on_transfer_grant(struct read *read, struct status *status)
{
    const struct query_setup *setup = &read->query.setup;
    struct attempt *attempt = &read->attempt;
    attempt->access = link_take(attempt->lead);
    const Wire__TransferGrant *access = message_frame(attempt->access)->transfer_grant;
    if (!record_check(access->record, status))
        return false;
    if (!access->record->map || access->n_addresses != access->record->map->shards)
        return fail_unexpected(status, message_frame(attempt->access),
                               "without each shard's address");
    if (!addresses_resolve(attempt->addresses, access->addresses, access->n_addresses,
                           setup->address, status) ||
        !state_buffers_arrange(&read->setup.state_buffers, rule_find(access->record->rule, status),
                               attempt->lists, status) ||
        !match(read, status))
        return false;
    attempt->stream.iter = iter_of(access->record);
    attempt->stream.iter.arrays = attempt->arrays;
    Wire__Fetch fetch = WIRE__FETCH__INIT;
    fetch.ticket = access->ticket;
    fetch.ring = setup->pass_fd != NULL;
    fetch.arrays = (ProtobufCBinaryData){access->record->n_tensors, attempt->arrays};
    fetch.dtype = (Wire__Dtype)attempt->dtype;
    return state_stream_open(&attempt->stream, &setup->dialler, attempt->addresses, &fetch.base,
                             status);
}

static bool on_lead(struct read *read, struct status *status)
{
    struct attempt *attempt = &read->attempt;
    const Wire__Frame *frame = link_peek(attempt->lead);
    if (frame->body_case == WIRE__FRAME__BODY_TRANSFER_GRANT && !attempt->access)
        return on_transfer_grant(read, status);
    if (frame->body_case != WIRE__FRAME__BODY_PIN_PENDING)
        return fail_unexpected(status, frame, "in place of TransferGrant");
    text_escape(read->waiting_for, sizeof read->waiting_for, frame->pin_pending->waiting_for);
    link_skip(attempt->lead);
    return true;
}

static bool deliver(struct read *read, size_t tensor, const struct payload *payload, uint64_t count,
                    struct status *status)
{
    const struct attempt *attempt = &read->attempt;
    const struct span_iter *iter = &attempt->stream.iter;
    enum dtype dtype = span_iter_dtype(iter, attempt->dtype);
    struct operand sink = {attempt->lists[iter->next.array][tensor], dtype, true};
    struct payload_reader reader = {.payload = payload};
    struct device *device = read->setup.device;
    /* A GPU has no part in a copy from host to host. A CPU's own is quicker than the C library's.
     */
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

static bool take_span(struct read *read, uint64_t now_ms, struct status *status)
{
    struct attempt *attempt = &read->attempt;
    struct span_iter *iter = &attempt->stream.iter;
    struct link *link = state_stream_link(&attempt->stream);
    fd_passing_function *pass_fd = read->query.setup.pass_fd;
    bool invited = message_frame(link->waiting)->body_case == WIRE__FRAME__BODY_SHM_OFFER;
    if (pass_fd && !state_stream_poll_ring(&attempt->stream, pass_fd, status))
        return false;
    if (pass_fd && invited)
        return true;
    uint64_t count = span_iter_check(iter, link->waiting, attempt->dtype, status);
    if (count == 0)
        return false;
    for (int32_t i = attempt->firsts[iter->next.tensor]; i != NOBODY; i = attempt->others[i])
        if (is_wanted(attempt, (size_t)i, iter->next.array) &&
            !deliver(read, (size_t)i, &link->waiting->payload, count, status))
            return false;
    state_stream_advance(&attempt->stream, count);
    if (now_ms - attempt->renewed_ms >= RENEW_EVERY_MS) {
        attempt->renewed_ms = now_ms;
        frame_send(attempt->lead, (struct round_id){0},
                   &((Wire__RenewPin)WIRE__RENEW_PIN__INIT).base, NULL);
    }
    return true;
}

static bool try_on(struct read *read, uint64_t now_ms, bool *active, struct status *status)
{
    struct attempt *attempt = &read->attempt;
    if (!attempt->lead)
        return now_ms < read->resume_ms || ask(read, status);
    if (link_drained(attempt->lead))
        return link_fail(attempt->lead, status);
    if (attempt->lead->waiting) {
        *active = true;
        return on_lead(read, status);
    }
    if (!attempt->access)
        return true;
    if (!state_stream_check(&attempt->stream, status))
        return false;
    if (!state_stream_link(&attempt->stream)->waiting)
        return true;
    *active = true;
    return take_span(read, now_ms, status);
}

/* ---- The query */

/* Tells the caller the counts, and which of its arrays the job does not have. */
static void conclude(struct read *read)
{
    const struct attempt *attempt = &read->attempt;
    const struct state_buffers *state_buffers = &read->setup.state_buffers;
    const Wire__Record *record = record_of(attempt);
    read->query.answer = record->step;
    if (read->setup.weights)
        return;
    *state_buffers->step_count = record->step;
    for (size_t tensor = 0; tensor < record->n_tensors; tensor++) {
        for (int32_t i = attempt->firsts[tensor]; i != NOBODY; i = attempt->others[i]) {
            if (state_buffers->steps)
                state_buffers->steps[i] = record->steps[tensor];
            if (state_buffers->scalars)
                state_buffers->scalars[i] = record_scalar(record, tensor);
            for (size_t array = 0; array <= RULE_MAX_MOMENTS; array++)
                if (attempt->lists[array] && !(record->arrays.data[tensor] >> array & 1))
                    attempt->lists[array][i] = NULL;
        }
    }
}

static bool may_pass(const struct read *read, enum code code)
{
    bool reader = !read->query.setup.activity;
    return code == CODE_ABORTED || code == CODE_UNAVAILABLE || code == CODE_CANCELLED ||
           (code == CODE_NOT_FOUND && reader && !read->attempt.access);
}

static bool poll_read(struct query *query, uint64_t now_ms, bool *active)
{
    struct read *read = (struct read *)query;
    struct status status;
    if (try_on(read, now_ms, active, &status)) {
        bool whole = read->attempt.access && span_iter_is_over(&read->attempt.stream.iter);
        if (whole)
            conclude(read);
        return !whole;
    }
    if (!may_pass(read, status.code)) {
        query->failure = status;
        return false;
    }
    text_format(read->waiting_for, sizeof read->waiting_for, "job '%s' at %s (%s)",
                query->setup.job, query->setup.address, status.message);
    clear_read(query);
    read->resume_ms = now_ms + read->pause_ms;
    read->pause_ms = 2 * read->pause_ms < LONGEST_PAUSE_MS ? 2 * read->pause_ms : LONGEST_PAUSE_MS;
    return true;
}

static void explain_read(const struct query *query, char *text, size_t size)
{
    const struct read *read = (const struct read *)query;
    if (read->attempt.access)
        state_stream_name_next(&read->attempt.stream, text, size);
    else
        text_format(text, size, "%s", read->waiting_for);
}

struct query *query_read(const struct query_setup *setup, const struct reading_setup *reading,
                         uint64_t now_ms, struct status *status)
{
    static const struct query_kind kind = {poll_read, explain_read, clear_read};
    size_t list_bytes = reading->model->count * sizeof(void *);
    struct read *read = query_new(&kind, sizeof *read + list_bytes, setup, now_ms, status);
    if (!read)
        return NULL;
    read->setup = *reading;
    read->pause_ms = FIRST_PAUSE_MS;
    if (reading->weights)
        read->setup.state_buffers.weights = memcpy(read->weights, reading->weights, list_bytes);
    text_format(read->waiting_for, sizeof read->waiting_for,
                "the lead at %s, which cannot be reached", setup->address);
    return &read->query;
}
