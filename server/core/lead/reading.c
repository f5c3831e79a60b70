#include "server/core/lead/reading.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "kernels/convert.h"

enum {
    ELEMENTS_PER_MESSAGE = 8192,
    PATIENCE_MS = 60000,
};

static bool find_tensor(const struct job *job, const char *name, uint32_t *tensor,
                        struct status *status)
{
    for (*tensor = 0; *tensor < job->model.count; ++*tensor)
        if (strcmp(job->model.tensors[*tensor]->name, name) == 0)
            return true;
    return fail(status, CODE_NOT_FOUND, "job '%s' has no tensor '%s'; ListTensors gives the names",
                job->name, name);
}

static bool find_array(const struct job *job, const char *moment, Wire__Read *read,
                       struct status *status)
{
    if (!*moment)
        return true;
    char held[128] = "";
    for (uint32_t i = 0; i < job->tallies[read->tensor].moments; i++) {
        if (strcmp(job->rule->moments[i], moment) == 0) {
            read->array = i + 1;
            return true;
        }
        text_append(held, sizeof held, "%s%s", i ? ", " : "", job->rule->moments[i]);
    }
    return fail(status, CODE_NOT_FOUND, "tensor '%s' has no moment '%s'; it has %s",
                job->model.tensors[read->tensor]->name, moment, *held ? held : "none");
}

static bool find_range(const Wire__Tensor *tensor, const Wire__ReadTensorRequest *request,
                       Wire__Read *read, struct status *status)
{
    if (request->first > tensor->elements || request->count > tensor->elements - request->first)
        return fail(status, CODE_OUT_OF_RANGE,
                    "%" PRIu64 " elements from element %" PRIu64
                    " are out of range: tensor '%s' has %" PRIu64,
                    request->count, request->first, tensor->name, tensor->elements);
    read->first = request->first;
    read->count = request->count ? request->count : tensor->elements - request->first;
    if (read->count > MAX_READ_ELEMENTS)
        return fail(status, CODE_OUT_OF_RANGE,
                    "%" PRIu64 " elements are over the limit of %" PRIu64
                    " for one call; choose a range with `first` and `count`",
                    read->count, MAX_READ_ELEMENTS);
    return true;
}

static bool check_readable(const struct job *job, struct status *status)
{
    if (job->phase == JOB_FAILED) {
        *status = job->failure;
        return false;
    }
    if (!job->has_weights)
        return fail(status, CODE_PRECONDITION,
                    "job '%s' has no weights until all its ranks have joined; GetStatus says who "
                    "is missing",
                    job->name);
    return true;
}

struct reading *reading_start(struct link *link, const struct job *job,
                              const Wire__ReadTensorRequest *request, uint64_t id,
                              struct status *status)
{
    Wire__Read read = WIRE__READ__INIT;
    read.id = id;
    if (!check_readable(job, status) || !find_tensor(job, request->tensor, &read.tensor, status) ||
        !find_array(job, request->moment, &read, status) ||
        !find_range(job->model.tensors[read.tensor], request, &read, status))
        return NULL;
    enum dtype dtype = tensor_dtype(job->model.tensors[read.tensor], DTYPE_F32);
    struct reading *reading = calloc(1, sizeof *reading + read.count * dtype_bytes(dtype));
    if (!reading) {
        status_set_memory(status);
        return NULL;
    }
    *reading = (struct reading){.link = link,
                                .stamp = job->stamp,
                                .id = id,
                                .first = read.first,
                                .count = read.count,
                                .dtype = dtype,
                                .raw = request->raw,
                                .deadline_ms = job->cluster->now_ms + PATIENCE_MS};
    cluster_broadcast(job->cluster, job->stamp, &read.base);
    return reading;
}

void reading_free(struct reading *reading)
{
    link_close(reading->link, &reading->failure);
    free(reading);
}

bool reading_add_excerpt(struct reading *reading, uint32_t shard, const struct message *message,
                         struct status *status)
{
    const Wire__Excerpt *excerpt = message_frame(message)->excerpt;
    const struct payload *payload = &message->payload;
    if (excerpt->error)
        status_from_shard(&reading->failure, shard, excerpt->error);
    if (payload->bytes == 0) {
        roll_add(&reading->answers, shard);
        return true;
    }
    size_t each = dtype_bytes(reading->dtype);
    uint64_t offset = excerpt->first - reading->first;
    if (offset > reading->count || payload->bytes > (reading->count - offset) * each)
        return fail(status, CODE_OUT_OF_RANGE, "its excerpt lies outside the range asked for");
    payload_copy(&(struct payload_reader){.payload = payload}, reading->elements + offset * each,
                 payload->bytes);
    return true;
}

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

static void send_elements(struct reading *reading)
{
    uint64_t left = reading->count - reading->sent;
    size_t count = left < ELEMENTS_PER_MESSAGE ? left : ELEMENTS_PER_MESSAGE;
    void *elements = reading->elements + reading->sent * dtype_bytes(reading->dtype);
    union {
        float values[ELEMENTS_PER_MESSAGE];
        int64_t integers[ELEMENTS_PER_MESSAGE];
    } wide;
    Wire__ReadTensorResponse response = WIRE__READ_TENSOR_RESPONSE__INIT;
    response.step = reading->stamp.step;
    response.first = reading->first + reading->sent;
    response.dtype = (Wire__Dtype)reading->dtype;
    if (reading->raw) {
        response.data = (ProtobufCBinaryData){count * dtype_bytes(reading->dtype), elements};
    } else if (reading->dtype == DTYPE_F64) {
        response.doubles = elements;
        response.n_doubles = count;
    } else if (dtype_is_trainable(reading->dtype)) {
        for (response.values = wide.values; response.n_values < count; response.n_values++)
            wide.values[response.n_values] = float_at(elements, reading->dtype, response.n_values);
    } else {
        for (response.integers = wide.integers; response.n_integers < count; response.n_integers++)
            wide.integers[response.n_integers] =
                integer_at(elements, reading->dtype, response.n_integers);
    }
    link_send(reading->link, &response.base, NULL);
    reading->sent += count;
}

bool reading_poll(struct reading *reading, const struct cluster *cluster, bool *active)
{
    if (reading->failure.code != CODE_OK || reading->link->ended)
        return false;
    bool whole = reading->answers.count == cluster->setup.shards;
    if (whole && link_has_room(reading->link)) {
        send_elements(reading);
        reading->deadline_ms = cluster->now_ms + PATIENCE_MS;
        *active = true;
        return reading->sent < reading->count;
    }
    if (cluster->now_ms < reading->deadline_ms)
        return true;
    char late[WAITING_TEXT_BYTES] = "the reader";
    if (!whole)
        cluster_name_absent(cluster, &reading->answers, late, sizeof late);
    return fail(&reading->failure, CODE_DEADLINE, "the read waited %d s for %s; try again",
                PATIENCE_MS / 1000, late);
}
