#include "server/shard/param_store.h"

#include <stdlib.h>

#include "common/base/text.h"

enum {
    ALIGNMENT_BYTES = 64
};

/* One allocation on the device, shared by many tensors. */
struct slab {
    struct slab *next;
    void *memory;
    uint64_t bytes;
    uint64_t backed_bytes;
};

static uint64_t aligned(uint64_t bytes)
{
    return (bytes + ALIGNMENT_BYTES - 1) / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
}

void *param_store_allocate(const struct param_store *params, struct device *device, uint64_t bytes,
                           uint64_t *backed_bytes, struct status *status)
{
    if (!budget_spend(params->budget, bytes, status))
        return NULL;
    *backed_bytes = device->ops->map ? 0 : bytes;
    void *memory =
        (device->ops->map ? device->ops->map : device->ops->allocate)(device, bytes, status);
    if (!memory)
        budget_refund(params->budget, bytes);
    return memory;
}

static void *add_slab(struct param_store *params, uint64_t bytes, struct status *status)
{
    struct slab *slab = malloc(sizeof *slab);
    if (!slab) {
        status_set_memory(status);
        return NULL;
    }
    *slab = (struct slab){.next = params->slabs, .bytes = bytes};
    slab->memory = param_store_allocate(params, params->device, bytes, &slab->backed_bytes, status);
    if (!slab->memory) {
        free(slab);
        return NULL;
    }
    params->slabs = slab;
    return slab->memory;
}

/* The device knows only of the one allocation that failed. */
static bool fail_short(const struct param_store *params, const char *what, uint64_t more_bytes,
                       struct status *status)
{
    uint64_t held = 0;
    for (const struct slab *slab = params->slabs; slab; slab = slab->next)
        held += slab->bytes;
    return fail(
        status, status->code,
        "the job needs %s here, %s, and has %s of that: %s; add shards, delete a job, or use "
        "a device with more memory",
        text_bytes(held + more_bytes).text, what, text_bytes(held).text, status->message);
}

static struct slab *first_unbacked(const struct param_store *params)
{
    struct slab *slab = params->slabs;
    while (slab && slab->backed_bytes == slab->bytes)
        slab = slab->next;
    return slab;
}

bool param_store_is_backed(const struct param_store *params)
{
    return first_unbacked(params) == NULL;
}

bool param_store_back_slice(struct param_store *params, struct status *status)
{
    struct slab *slab = first_unbacked(params);
    if (!slab || params->device->ops->back(params->device, slab->memory, slab->bytes,
                                           &slab->backed_bytes, status))
        return true;
    uint64_t needed = 0;
    for (slab = params->slabs; slab; slab = slab->next)
        needed += slab->bytes;
    return fail(
        status, status->code,
        "the job needs %s here: %s; add shards, delete a job, or use a device with more memory",
        text_bytes(needed).text, status->message);
}

static enum dtype master_dtype(const struct param_store *params, size_t tensor)
{
    return tensor_dtype(params->model.tensors[tensor], DTYPE_F32);
}

static bool place_masters(struct param_store *params, const Wire__Map *map, struct status *status)
{
    const struct shard_layout *layout = &params->layout;
    params->map = map_copy(map);
    params->slots = calloc(params->model.count, sizeof *params->slots);
    params->positions = calloc(layout->range_count + 1, sizeof *params->positions);
    if (!params->map || !params->slots || !params->positions)
        return fail_memory(status);
    for (size_t i = 0; i < layout->range_count; i++) {
        struct slot *slot = &params->slots[layout->ranges[i].tensor];
        params->positions[i] = slot->elements;
        slot->elements += layout->ranges[i].count;
    }
    for (size_t i = 0; i < params->model.count; i++) {
        params->slots[i].offset = params->bytes;
        params->bytes += aligned(params->slots[i].elements * dtype_bytes(master_dtype(params, i)));
    }
    params->master_bytes = params->bytes;
    if (params->bytes == 0)
        return true;
    params->masters = add_slab(params, params->bytes, status);
    return params->masters ||
           fail_short(params, "and as much again for each moment", params->bytes, status);
}

struct param_store *param_store_new(const Wire__Create *create, uint32_t shard,
                                    struct device *device, struct budget *budget,
                                    struct status *status)
{
    struct param_store *params = calloc(1, sizeof *params);
    if (!params) {
        status_set_memory(status);
        return NULL;
    }
    atomic_init(&params->refcount.holders, 1);
    params->device = device;
    params->budget = budget;
    params->shard = shard;
    params->rule = rule_find(create->rule, status);
    if (params->rule && model_load(&params->model, create->tensors, create->n_tensors, status) &&
        map_check(create->map, &params->model, status) &&
        shard_layout_make(&params->layout, &params->model, create->map, shard, status) &&
        tensor_counters_init(&params->counters, &params->model, status) &&
        place_masters(params, create->map, status))
        return params;
    param_store_free(params);
    return NULL;
}

bool param_store_is_lent(const struct param_store *params)
{
    return atomic_load(&params->refcount.holders) > 1;
}

void param_store_free(struct param_store *params)
{
    for (struct slab *slab = params->slabs, *next; slab; slab = next) {
        next = slab->next;
        params->device->ops->release(params->device, slab->memory, slab->bytes);
        budget_refund(params->budget, slab->bytes);
        free(slab);
    }
    free(params->positions);
    free(params->slots);
    free(params->map);
    tensor_counters_free(&params->counters);
    shard_layout_free(&params->layout);
    model_free(&params->model);
    free(params);
}

bool param_store_reserve_sums(struct param_store *params, struct status *status)
{
    if (params->sums || params->master_bytes == 0)
        return true;
    params->sums = add_slab(params, params->master_bytes, status);
    return params->sums ||
           fail_short(params, "with room for the gradients' sum", params->master_bytes, status);
}

static uint64_t scratch_elements(const struct param_store *params)
{
    return (uint64_t)SCRATCH_BUCKETS * params->map->bucket_elements;
}

bool param_store_reserve_scratch(struct param_store *params, struct status *status)
{
    if (!params->scratch)
        params->scratch = add_slab(
            params, (1 + RULE_MAX_MOMENTS) * scratch_elements(params) * sizeof(float), status);
    return params->scratch != NULL;
}

struct operand param_store_scratch(const struct param_store *params, uint32_t array,
                                   uint64_t element)
{
    return (struct operand){params->scratch + array * scratch_elements(params) + element, DTYPE_F32,
                            true};
}

/* The bytes that a tensor lacks for this moment. */
static uint64_t missing_bytes(const struct param_store *params, const uint8_t *arrays,
                              size_t tensor, uint32_t moment)
{
    const struct slot *slot = &params->slots[tensor];
    if (slot->moments[moment] || !(arrays[tensor] >> (moment + 1) & 1))
        return 0;
    return aligned(slot->elements * sizeof(float));
}

static bool reserve_moment(struct param_store *params, const uint8_t *arrays, uint32_t moment,
                           uint64_t total, struct status *status)
{
    float *memory = add_slab(params, total, status);
    if (!memory)
        return false;
    params->bytes += total;
    for (size_t i = 0; i < params->model.count; i++) {
        uint64_t bytes = missing_bytes(params, arrays, i, moment);
        if (bytes > 0)
            params->slots[i].moments[moment] = memory;
        memory += bytes / sizeof(float);
    }
    return true;
}

bool param_store_reserve(struct param_store *params, const uint8_t *arrays, struct status *status)
{
    uint64_t totals[RULE_MAX_MOMENTS] = {0};
    uint64_t left = 0;
    for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++) {
        for (size_t i = 0; i < params->model.count; i++)
            totals[moment] += missing_bytes(params, arrays, i, moment);
        left += totals[moment];
    }
    for (uint32_t moment = 0; left > 0; left -= totals[moment++])
        if (totals[moment] > 0 && !reserve_moment(params, arrays, moment, totals[moment], status))
            return fail_short(params, "with its moments", left, status);
    return true;
}

static struct operand slot_start(const struct param_store *params, uint32_t tensor, void *slot)
{
    return (struct operand){slot, master_dtype(params, tensor), true};
}

struct operand param_store_array(const struct param_store *params, uint32_t tensor, uint32_t array)
{
    const struct slot *slot = &params->slots[tensor];
    if (array == 0 && slot->elements > 0)
        return slot_start(params, tensor, params->masters + slot->offset);
    return slot_start(params, tensor,
                      array > 0 && array <= RULE_MAX_MOMENTS ? slot->moments[array - 1] : NULL);
}

static struct operand locate(const struct param_store *params, const struct tensor_range *range,
                             void *slot)
{
    struct operand start = slot_start(params, range->tensor, slot);
    return slot ? operand_at(start, params->positions[range - params->layout.ranges]) : start;
}

struct operand param_store_master(const struct param_store *params,
                                  const struct tensor_range *range)
{
    return locate(params, range, params->masters + params->slots[range->tensor].offset);
}

struct operand param_store_sum(const struct param_store *params, const struct tensor_range *range)
{
    return locate(params, range, params->sums + params->slots[range->tensor].offset);
}

struct operand param_store_moment(const struct param_store *params,
                                  const struct tensor_range *range, uint32_t moment)
{
    return locate(params, range, params->slots[range->tensor].moments[moment]);
}

struct span_iter param_store_iter(const struct param_store *params, const uint8_t *arrays)
{
    return (struct span_iter){.tensors = params->model.tensors,
                              .tensor_count = params->model.count,
                              .arrays = arrays,
                              .map = params->map,
                              .one_shard = true,
                              .shard = params->shard};
}
