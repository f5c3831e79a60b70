#include "server/core/lead/upload.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "kernels/record.h"
#include "server/core/lead/directory.h"
#include "server/core/lead/duty.h"

enum {
    PATIENCE_MS = 60000
};

#define ORDER "send a header, then the tensors, then their elements, as Consolidate does"

/* ---- The record */

struct preface {
    struct duty duty;
    struct message *header;
    const struct rule *rule;
    struct model model;
    uint64_t deadline_ms;
    uint64_t steps[MAX_TENSORS];
    float scalars[MAX_TENSORS];
    uint8_t arrays[MAX_TENSORS];
};

static const Wire__StateHeader *header_of(const struct preface *preface)
{
    return ((const Wire__StatePart *)preface->header->body)->header;
}

static bool add_tensor(struct preface *preface, const Wire__TensorStatus *entry,
                       struct status *status)
{
    size_t index = preface->model.count;
    if (!entry->tensor || index == header_of(preface)->tensors)
        return fail(status, CODE_INVALID,
                    "the header announces %u tensors; describe each, and no more",
                    header_of(preface)->tensors);
    if (!model_add(&preface->model, entry->tensor, status))
        return false;
    preface->steps[index] = entry->steps;
    preface->scalars[index] = entry->scalar;
    preface->arrays[index] = entry->no_weights ? 0 : ARRAYS_WEIGHTS;
    for (size_t i = 0; i < entry->n_moments; i++) {
        uint32_t array;
        if (!rule_find_array(preface->rule, entry->moments[i], &array, status))
            return fail(status, CODE_INVALID, "tensor '%s': %s", entry->tensor->name,
                        status->message);
        preface->arrays[index] |= (uint8_t)(1U << array);
    }
    /* Moments that start again from zero need the bias correction of a first step. */
    if (entry->n_moments == 0 && preface->rule->switches[0] == RULE_ALWAYS) {
        preface->steps[index] = 0;
        preface->scalars[index] = 0;
    }
    return true;
}

static bool hear_preface(struct preface *preface, struct status *status)
{
    struct link *link = preface->duty.link;
    const Wire__StatePart *part = link_peek(link);
    if (part->part_case !=
        (preface->header ? WIRE__STATE_PART__PART_TENSORS : WIRE__STATE_PART__PART_HEADER))
        return fail(status, CODE_INVALID, "a part is out of order; " ORDER);
    if (!preface->header) {
        preface->header = link_take(link);
        preface->rule = rule_find(part->header->rule, status);
        return preface->rule != NULL;
    }
    for (size_t i = 0; i < part->tensors->n_tensors; i++)
        if (!add_tensor(preface, part->tensors->tensors[i], status))
            return false;
    link_skip(link);
    return true;
}

static bool hand_over(struct preface *preface, struct status *status)
{
    struct cluster *cluster = preface->duty.cluster;
    const Wire__StateHeader *header = header_of(preface);
    struct job *job = directory_lookup(cluster, header->job);
    if (!job && !*header->job)
        return directory_find(cluster, "", status) != NULL;
    Wire__Record record = WIRE__RECORD__INIT;
    record.job = job ? job->name : header->job;
    record.rule = header->rule;
    record.tensors = preface->model.tensors;
    record.n_tensors = record.n_steps = preface->model.count;
    record.step = header->step;
    record.skipped_steps = header->skipped_steps;
    record.steps = preface->steps;
    record.scalars = preface->scalars;
    record.n_scalars = preface->rule->scalar ? preface->model.count : 0;
    record.arrays = (ProtobufCBinaryData){preface->model.count, preface->arrays};
    record.progress = header->progress;
    if (!record_check(&record, status))
        return false;
    job = job ? job : directory_add_recorded(cluster, &record, status);
    if (!job)
        return false;
    struct message *copy = message_clone(&record.base);
    if (!(copy ? loading_from_caller(job, copy, preface->duty.link, status)
               : fail_memory(status))) {
        message_free(copy);
        return false;
    }
    preface->duty.link = NULL;
    return true;
}

static bool poll_preface(struct duty *duty, bool *active)
{
    struct preface *preface = (struct preface *)duty;
    uint64_t now_ms = duty->cluster->now_ms;
    if (preface->header && preface->model.count == header_of(preface)->tensors) {
        hand_over(preface, &duty->failure);
        return false;
    }
    if (duty->link->waiting) {
        *active = true;
        preface->deadline_ms = now_ms + PATIENCE_MS;
        return hear_preface(preface, &duty->failure);
    }
    if (link_drained(duty->link) || now_ms >= preface->deadline_ms)
        return fail(&duty->failure, CODE_INVALID,
                    "the state stopped after %zu of its tensors; " ORDER, preface->model.count);
    return true;
}

static void clear_preface(struct duty *duty)
{
    struct preface *preface = (struct preface *)duty;
    message_free(preface->header);
    model_free(&preface->model);
}

bool upload_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct duty_kind kind = {sizeof(struct preface), poll_preface, clear_preface};
    return duty_new(cluster, &kind, link, status) != NULL;
}

/* ---- The elements */

bool upload_begin(struct upload *upload, const struct job *job, const Wire__Record *record,
                  uint64_t ticket, struct status *status)
{
    const struct cluster *cluster = job->cluster;
    *upload = (struct upload){job, {.walk = walk_of(record)}, 0, cluster->now_ms};
    Wire__Fill fill = WIRE__FILL__INIT;
    fill.ticket = ticket;
    return courier_open(&upload->courier, &cluster->setup.dialler, cluster->addresses, &fill.base,
                        status);
}

void upload_clear(struct upload *upload)
{
    courier_close(&upload->courier);
}

static const char *next_moment(const struct upload *upload)
{
    uint32_t array = upload->courier.walk.next.array;
    return array ? upload->job->rule->moments[array - 1] : "";
}

static bool fail_expecting(const struct upload *upload, enum code code, const char *trouble,
                           struct status *status)
{
    const struct walk *walk = &upload->courier.walk;
    if (walk_is_over(walk))
        return fail(status, code, "%s after the last tensor; end the stream there", trouble);
    const Wire__Tensor *tensor = walk->tensors[walk->next.tensor];
    return fail(status, code,
                "%s where the %s of '%s' should go on, from element %" PRIu64 " of %" PRIu64
                ", as %s",
                trouble, walk->next.array ? next_moment(upload) : "weights", tensor->name,
                walk->next.first, tensor->elements, dtype_name(walk_dtype(walk, DTYPE_F32)));
}

static bool is_expected(const struct upload *upload, const struct message *message)
{
    const Wire__StatePart *part = (const Wire__StatePart *)message->body;
    const struct walk *walk = &upload->courier.walk;
    if (walk_is_over(walk) || part->part_case != WIRE__STATE_PART__PART_ELEMENTS)
        return false;
    const Wire__Tensor *tensor = walk->tensors[walk->next.tensor];
    size_t each = dtype_bytes(walk_dtype(walk, DTYPE_F32));
    uint64_t bytes = message->payload.bytes;
    return strcmp(part->elements->tensor, tensor->name) == 0 &&
           strcmp(part->elements->moment, next_moment(upload)) == 0 &&
           part->elements->first == walk->next.first && bytes > 0 && bytes % each == 0 &&
           bytes / each <= tensor->elements - walk->next.first;
}

/* Passes on as much of the caller's waiting message as one span takes. */
static bool pass_on(struct upload *upload, struct link *caller, struct status *status)
{
    struct walk *walk = &upload->courier.walk;
    const struct payload *payload = &caller->waiting->payload;
    size_t each = dtype_bytes(walk_dtype(walk, DTYPE_F32));
    uint64_t left = (payload->bytes - upload->offset) / each;
    uint64_t count = left < walk_portion(walk) ? left : walk_portion(walk);
    struct parcel *parcel = parcel_new(count * each);
    if (!parcel)
        return fail_memory(status);
    struct payload_reader reader = {.payload = payload};
    payload_copy(&reader, NULL, upload->offset);
    payload_copy(&reader, parcel->bytes, count * each);
    walk_send_parcel(walk, courier_link(&upload->courier), parcel, count * each);
    walk_advance(walk, count);
    upload->offset = count == left ? 0 : upload->offset + count * each;
    if (count == left)
        link_skip(caller);
    return true;
}

bool upload_poll(struct upload *upload, struct link *caller, bool *active, struct status *status)
{
    struct courier *courier = &upload->courier;
    uint64_t now_ms = upload->job->cluster->now_ms;
    if (!courier_check_connections(courier, status))
        return false;
    if (link_drained(caller))
        return walk_is_over(&courier->walk) ||
               fail_expecting(upload, CODE_INVALID, "the state ends", status);
    if (!caller->waiting)
        return now_ms - upload->moved_ms < PATIENCE_MS ||
               fail_expecting(upload, CODE_DEADLINE, "the caller fell silent", status);
    if (upload->offset == 0 && !is_expected(upload, caller->waiting))
        return fail_expecting(upload, CODE_INVALID, "a part that does not fit came", status);
    if (!courier_check(courier, status))
        return false;
    upload->moved_ms = now_ms;
    if (!link_has_room(courier_link(courier)))
        return true;
    *active = true;
    return pass_on(upload, caller, status);
}
