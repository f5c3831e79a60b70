/* Restore: builds a record from the call's header and its list of tensors, and then hands the call
 * to the job's load, which takes the elements (state/restore_relay.h). */
#include "common/model/record.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/handlers.h"
#include "server/lead/rpc/pending_rpc.h"

enum {
    SILENCE_TIMEOUT_MS = 60000
};

#define EXPECTED_ORDER "send a header, then the tensors, then their elements, as Consolidate does"

struct restore_rpc {
    struct pending_rpc pending;
    struct message *header;
    const struct rule *rule; /* the header's */
    struct model model;
    uint64_t deadline_ms;
    uint64_t steps[MAX_TENSORS];
    float scalars[MAX_TENSORS * RULE_MAX_SCALARS];
    uint8_t rules[MAX_TENSORS];
    uint8_t arrays[MAX_TENSORS];
};

static const Wire__StateHeader *header_of(const struct restore_rpc *restore)
{
    return ((const Wire__StatePart *)restore->header->body)->header;
}

/* Takes the scalars of a tensor that has moments, and so must have them all. */
static bool take_scalars(float *scalars, const struct rule *rule, const Wire__TensorStatus *entry,
                         struct status *status)
{
    bool given[RULE_MAX_SCALARS] = {0};
    uint32_t index;
    struct status ignored;
    if (rule_find_scalar(rule, UNNAMED_SCALAR, &index, &ignored)) {
        scalars[index] = entry->scalar;
        given[index] = true;
    }
    for (size_t i = 0; i < entry->n_named_scalars; i++) {
        if (!rule_find_scalar(rule, entry->named_scalars[i]->name, &index, status))
            return false;
        scalars[index] = entry->named_scalars[i]->value;
        given[index] = true;
    }
    for (uint32_t i = 0; i < rule->scalar_count; i++)
        if (!given[i])
            return fail(status, CODE_INVALID, "its state lacks '%s'; give all of it",
                        rule->scalars[i].name);
    return true;
}

static bool take_counters(struct restore_rpc *restore, size_t index,
                          const Wire__TensorStatus *entry, struct status *status)
{
    const struct rule *rule = *entry->rule ? rule_find(entry->rule, status) : restore->rule;
    if (!rule)
        return false;
    restore->rules[index] = rule_number(rule);
    restore->arrays[index] = entry->no_weights ? 0 : ARRAYS_WEIGHTS;
    for (size_t i = 0; i < entry->n_moments; i++) {
        uint32_t array;
        if (!rule_find_array(rule, entry->moments[i], &array, status))
            return false;
        restore->arrays[index] |= (uint8_t)(1U << array);
    }
    if (entry->n_moments > 0) {
        restore->steps[index] = entry->steps;
        return take_scalars(&restore->scalars[index * RULE_MAX_SCALARS], rule, entry, status);
    }
    /* Moments that start again from zero need the bias correction of a first step. */
    bool needs_moments = rule->moments[0] && rule->switches[0] == RULE_ALWAYS;
    restore->steps[index] = needs_moments ? 0 : entry->steps;
    return true;
}

static bool add_tensor(struct restore_rpc *restore, const Wire__TensorStatus *entry,
                       struct status *status)
{
    size_t index = restore->model.count;
    if (!entry->tensor || index == header_of(restore)->tensors)
        return fail(status, CODE_INVALID,
                    "the header announces %u tensors; describe each, and no more",
                    header_of(restore)->tensors);
    if (!model_add(&restore->model, entry->tensor, status))
        return false;
    if (!take_counters(restore, index, entry, status))
        return fail(status, CODE_INVALID, "tensor '%s': %s", entry->tensor->name, status->message);
    return true;
}

static bool on_part(struct restore_rpc *restore, struct status *status)
{
    struct link *link = restore->pending.link;
    const Wire__StatePart *part = link_peek(link);
    Wire__StatePart__PartCase expected =
        restore->header ? WIRE__STATE_PART__PART_TENSORS : WIRE__STATE_PART__PART_HEADER;
    if (part->part_case != expected)
        return fail(status, CODE_INVALID, "a part is out of order; " EXPECTED_ORDER);
    if (!restore->header) {
        restore->header = link_take(link);
        restore->rule = rule_find(part->header->rule, status);
        return restore->rule != NULL;
    }
    for (size_t i = 0; i < part->tensors->n_tensors; i++)
        if (!add_tensor(restore, part->tensors->tensors[i], status))
            return false;
    link_skip(link);
    return true;
}

static bool begin_load(struct restore_rpc *restore, struct status *status)
{
    struct cluster *cluster = restore->pending.cluster;
    const Wire__StateHeader *header = header_of(restore);
    struct job *job = job_table_lookup(cluster, header->job);
    /* A header with no name can mean only a job that exists, so this gives the error. */
    if (!job && !*header->job)
        return job_table_find(cluster, "", status) != NULL;
    Wire__Record record = WIRE__RECORD__INIT;
    record.job = job ? job->name : header->job;
    record.rules = (ProtobufCBinaryData){restore->model.count, restore->rules};
    record.tensors = restore->model.tensors;
    record.n_tensors = record.n_steps = restore->model.count;
    record.step = header->step;
    record.skipped_steps = header->skipped_steps;
    record.steps = restore->steps;
    record.scalars = restore->scalars;
    record.n_scalars = restore->model.count * RULE_MAX_SCALARS;
    record.arrays = (ProtobufCBinaryData){restore->model.count, restore->arrays};
    record.progress = header->progress;
    record.cursor = header->cursor;
    if (!record_check(&record, status))
        return false;
    Wire__OptimizerState state = record_optimizer_state(&record);
    if (!cluster_check_optimizer_state(cluster, record_model_count(&record), &state, status))
        return false;
    if (!job)
        job = job_table_add_recorded(cluster, &record, status);
    if (!job)
        return false;
    struct message *copy = message_clone(&record.base);
    if (!copy)
        return fail_memory(status);
    if (!loading_from_caller(job, copy, restore->pending.link, status)) {
        message_free(copy);
        return false;
    }
    restore->pending.link = NULL;
    return true;
}

static bool poll_header(struct pending_rpc *pending, bool *active)
{
    struct restore_rpc *restore = (struct restore_rpc *)pending;
    uint64_t now_ms = pending->cluster->now_ms;
    if (restore->header && restore->model.count == header_of(restore)->tensors) {
        begin_load(restore, &pending->failure);
        return false;
    }
    if (pending->link->waiting) {
        *active = true;
        restore->deadline_ms = now_ms + SILENCE_TIMEOUT_MS;
        return on_part(restore, &pending->failure);
    }
    if (link_at_eof(pending->link) || now_ms >= restore->deadline_ms)
        return fail(&pending->failure, CODE_INVALID,
                    "the state stopped after %zu of its tensors; " EXPECTED_ORDER,
                    restore->model.count);
    return true;
}

static void clear_header(struct pending_rpc *pending)
{
    struct restore_rpc *restore = (struct restore_rpc *)pending;
    message_free(restore->header);
    model_free(&restore->model);
}

bool restore_rpc_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct restore_rpc), poll_header,
                                                 clear_header};
    return pending_rpc_new(cluster, &kind, link, status) != NULL;
}
