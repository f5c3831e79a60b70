#include "server/shard/state_copy.h"

#include <stdlib.h>

enum {
    ALIGNMENT_BYTES = 64,
    MAX_TASK_ELEMENTS = FUSION_BYTES / sizeof(float),
};

static void destroy(struct refcount *refcount)
{
    struct state_copy *copy = (struct state_copy *)refcount;
    if (copy->memory)
        copy->release_memory(NULL, copy->memory, copy->bytes);
    budget_refund(copy->budget, copy->bytes);
    free(copy);
}

/* Points the copy's arrays into `memory`, and returns how many bytes they take. With NULL for
 * `memory`, it only measures them and leaves the pointers NULL. */
static uint64_t lay_out(struct state_copy *copy, char *memory, const struct param_store *params,
                        const uint8_t *arrays)
{
    uint64_t used = 0;
    for (uint32_t tensor = 0; tensor < params->model.count; tensor++) {
        for (uint32_t array = 0; array <= RULE_MAX_MOMENTS; array++) {
            struct copied_array *copied = &copy->arrays[tensor][array];
            *copied = (struct copied_array){0};
            if (!(arrays[tensor] >> array & 1))
                continue;
            copied->data = memory ? memory + used : NULL;
            copied->elements = param_store_room(params, tensor, array);
            enum dtype dtype = param_store_array(params, tensor, array).dtype;
            uint64_t bytes = copied->elements * dtype_bytes(dtype);
            used += (bytes + ALIGNMENT_BYTES - 1) / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
        }
    }
    return used;
}

/* Adds what the memory was for to the error of an allocation. */
static void explain_no_room(struct status *status)
{
    status_set(status, status->code,
               "there is no room for a second copy of the job's state: %s; add shards, or give "
               "them more host memory",
               status->message);
}

struct state_copy *state_copy_new(const struct param_store *params, const uint8_t *arrays,
                                  struct device *host, struct status *status)
{
    struct state_copy *copy = calloc(1, sizeof *copy + params->model.count * sizeof *copy->arrays);
    if (!copy) {
        status_set_memory(status);
        return NULL;
    }
    atomic_init(&copy->refcount.holders, 1);
    copy->refcount.release = destroy;
    copy->release_memory = host->ops->release;
    copy->budget = params->budget;
    copy->caches = params->caches;
    copy->bytes = lay_out(copy, NULL, params, arrays);
    if (copy->bytes == 0)
        return copy;
    copy->memory = param_store_allocate(params, host, copy->bytes, &copy->backed_bytes, status);
    if (!copy->memory) {
        explain_no_room(status);
        free(copy);
        return NULL;
    }
    lay_out(copy, copy->memory, params, arrays);
    return copy;
}

void state_copy_release(struct state_copy *copy)
{
    if (copy)
        refcount_release(&copy->refcount);
}

bool state_copy_back_slice(struct state_copy *copy, struct device *host, struct status *status)
{
    if (cache_pool_back_array(copy->caches, host, copy->memory, copy->bytes, &copy->backed_bytes,
                              status))
        return true;
    explain_no_room(status);
    return false;
}

bool state_copy_reuse(struct state_copy *copy, const struct param_store *params,
                      const uint8_t *arrays)
{
    if (lay_out(copy, NULL, params, arrays) > copy->bytes)
        return false;
    return lay_out(copy, copy->memory, params, arrays) > 0;
}

struct operand state_copy_span(const struct state_copy *copy, const struct param_store *params,
                               const struct span *span)
{
    struct operand start = param_store_array(params, span->tensor, span->array);
    uint64_t elements = param_store_room(params, span->tensor, span->array);
    if (copy && start.data) {
        const struct copied_array *copied = &copy->arrays[span->tensor][span->array];
        start = (struct operand){copied->data, start.dtype, false};
        elements = copied->elements;
    }
    if (span->position + span->count > elements)
        return (struct operand){0};
    return operand_at(start, span->position);
}

/* ---- Copying between a param store and a state copy */

void state_copier_start(struct state_copier *copier, enum copier_direction direction,
                        const struct param_store *params, const struct state_copy *copy,
                        const uint8_t *arrays)
{
    *copier = (struct state_copier){
        .params = params, .copy = copy, .direction = direction, .arrays = arrays};
}

static bool is_over(const struct state_copier *copier)
{
    return copier->tensor == copier->params->model.count;
}

/* Adds the task that copies the next few elements or, at the end of an array, moves to the next. */
static void advance(struct state_copier *copier, struct batch *batch)
{
    const struct param_store *params = copier->params;
    bool into_store = copier->direction == COPY_INTO_STORE;
    struct copied_array copied = {0};
    if (copier->copy)
        copied = copier->copy->arrays[copier->tensor][copier->array];
    bool is_in_copy = copier->position < copied.elements;
    uint64_t end = copied.elements;
    if (into_store && !is_in_copy && copier->arrays[copier->tensor] >> copier->array & 1)
        end = param_store_room(params, copier->tensor, copier->array);
    if (copier->position >= end) {
        copier->position = 0;
        copier->array = (copier->array + 1) % (1 + RULE_MAX_MOMENTS);
        copier->tensor += copier->array == 0;
        return;
    }

    uint64_t left = end - copier->position;
    struct span span = {.tensor = copier->tensor,
                        .array = copier->array,
                        .count = left < MAX_TASK_ELEMENTS ? left : MAX_TASK_ELEMENTS,
                        .position = copier->position};
    struct operand in_store = state_copy_span(NULL, params, &span);
    struct operand in_copy = {0};
    if (is_in_copy)
        in_copy = state_copy_span(copier->copy, params, &span);
    batch_add(batch, span.count);
    /* A task with no source writes zeros. */
    if (is_in_copy)
        batch_source(batch, into_store ? in_copy : in_store);
    batch_sink(batch, into_store ? in_store : in_copy);
    copier->position += span.count;
}

bool state_copier_poll(struct state_copier *copier, struct batch *batch, struct status *status)
{
    struct device *device = batch->device;
    enum device_progress progress = device->ops->progress(device, copier->mark, false, status);
    if (progress != DEVICE_REACHED)
        return progress == DEVICE_WORKING;
    if (is_over(copier)) {
        *copier = (struct state_copier){0};
        return true;
    }
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    while (!is_over(copier) && !batch_fills_slice(batch))
        advance(copier, batch);
    copier->mark = batch_end(batch);
    return true;
}

void state_copier_stop(struct state_copier *copier)
{
    struct status ignored;
    if (state_copier_is_busy(copier))
        device_wait(copier->params->device, copier->mark, &ignored);
    *copier = (struct state_copier){0};
}
