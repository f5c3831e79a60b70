#include "server/shard/state_copy.h"

#include <stdlib.h>

enum {
    ALIGNMENT_BYTES = 64
};

static void destroy(struct refcount *refcount)
{
    struct state_copy *copy = (struct state_copy *)refcount;
    if (copy->memory)
        copy->release(NULL, copy->memory, copy->bytes);
    budget_refund(copy->budget, copy->bytes);
    free(copy);
}

/* Places the arrays in `memory`, if that is not NULL, and returns how much they take. */
static uint64_t lay_out(struct state_copy *copy, char *memory, const struct param_store *params,
                        const uint8_t *arrays)
{
    uint64_t used = 0;
    for (uint32_t tensor = 0; tensor < params->model.count; tensor++) {
        for (uint32_t array = 0; array <= RULE_MAX_MOMENTS; array++) {
            struct operand original = param_store_array(params, tensor, array);
            bool has = original.data && arrays[tensor] >> array & 1;
            uint64_t bytes = has ? params->slots[tensor].elements * dtype_bytes(original.dtype) : 0;
            copy->arrays[tensor][array] = has && memory ? memory + used : NULL;
            used += (bytes + ALIGNMENT_BYTES - 1) / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
        }
    }
    return used;
}

bool state_copy_reuse(struct state_copy *copy, const struct param_store *params,
                      const uint8_t *arrays)
{
    return lay_out(copy, NULL, params, arrays) <= copy->bytes &&
           lay_out(copy, copy->memory, params, arrays) > 0;
}

static bool fail_short(struct status *status)
{
    return fail(
        status, status->code,
        "there is no room for a second copy of the job's state: %s; add shards, or give them "
        "more host memory",
        status->message);
}

bool state_copy_back_slice(struct state_copy *copy, struct device *host, struct status *status)
{
    return host->ops->back(host, copy->memory, copy->bytes, &copy->backed_bytes, status) ||
           fail_short(status);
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
    copy->release = host->ops->release;
    copy->budget = params->budget;
    copy->bytes = lay_out(copy, NULL, params, arrays);
    if (copy->bytes == 0)
        return copy;
    copy->memory = param_store_allocate(params, host, copy->bytes, &copy->backed_bytes, status);
    if (!copy->memory) {
        fail_short(status);
        free(copy);
        return NULL;
    }
    lay_out(copy, copy->memory, params, arrays);
    return copy;
}

void state_copy_drop(struct state_copy *copy)
{
    if (copy)
        refcount_release(&copy->refcount);
}

struct operand state_copy_span(const struct state_copy *copy, const struct param_store *params,
                               const struct span *span)
{
    struct operand start = param_store_array(params, span->tensor, span->array);
    if (copy && start.data)
        start = (struct operand){copy->arrays[span->tensor][span->array], start.dtype, false};
    return start.data ? operand_at(start, span->position) : start;
}

static void add_span(const struct copying *copying, struct batch *batch, uint64_t count)
{
    struct operand original = state_copy_span(NULL, copying->params, &copying->iter.next);
    struct operand copy = {0};
    if (copying->copy)
        copy = state_copy_span(copying->copy, copying->params, &copying->iter.next);
    if (!original.data)
        return;
    batch_add(batch, count);
    if (copy.data)
        batch_source(batch, copying->inward ? copy : original);
    batch_sink(batch, copying->inward ? original : copy);
}

bool copying_advance(struct copying *copying, struct batch *batch, struct status *status)
{
    struct device *device = batch->device;
    enum device_progress progress = device->ops->progress(device, copying->mark, false, status);
    if (progress != DEVICE_REACHED)
        return progress == DEVICE_WORKING;
    if (span_iter_is_over(&copying->iter)) {
        *copying = (struct copying){0};
        return true;
    }
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    while (!span_iter_is_over(&copying->iter) && !batch_is_ample(batch)) {
        uint64_t count = span_iter_portion(&copying->iter);
        add_span(copying, batch, count);
        span_iter_advance(&copying->iter, count);
    }
    copying->mark = batch_end(batch);
    return true;
}

void copying_stop(struct copying *copying)
{
    struct status ignored;
    if (copying_is_busy(copying))
        device_wait(copying->params->device, copying->mark, &ignored);
    *copying = (struct copying){0};
}
