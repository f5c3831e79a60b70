#include "server/core/shard/store.h"

#include <stdlib.h>

#include "common/text.h"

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

void *store_allocate(const struct store *store, struct device *device, uint64_t bytes,
                     uint64_t *backed_bytes, struct status *status)
{
    if (!budget_spend(store->budget, bytes, status))
        return NULL;
    *backed_bytes = device->ops->map ? 0 : bytes;
    void *memory =
        (device->ops->map ? device->ops->map : device->ops->allocate)(device, bytes, status);
    if (!memory)
        budget_refund(store->budget, bytes);
    return memory;
}

static void *add_slab(struct store *store, uint64_t bytes, struct status *status)
{
    struct slab *slab = malloc(sizeof *slab);
    if (!slab) {
        status_set_memory(status);
        return NULL;
    }
    *slab = (struct slab){.next = store->slabs, .bytes = bytes};
    slab->memory = store_allocate(store, store->device, bytes, &slab->backed_bytes, status);
    if (!slab->memory) {
        free(slab);
        return NULL;
    }
    store->slabs = slab;
    return slab->memory;
}

/* The device knows only of the one allocation that failed. */
static bool fail_short(const struct store *store, const char *what, uint64_t more_bytes,
                       struct status *status)
{
    uint64_t held = 0;
    for (const struct slab *slab = store->slabs; slab; slab = slab->next)
        held += slab->bytes;
    return fail(
        status, status->code,
        "the job needs %s here, %s, and has %s of that: %s; add shards, delete a job, or use "
        "a device with more memory",
        text_bytes(held + more_bytes).text, what, text_bytes(held).text, status->message);
}

static struct slab *first_unbacked(const struct store *store)
{
    struct slab *slab = store->slabs;
    while (slab && slab->backed_bytes == slab->bytes)
        slab = slab->next;
    return slab;
}

bool store_is_backed(const struct store *store)
{
    return first_unbacked(store) == NULL;
}

bool store_back_slice(struct store *store, struct status *status)
{
    struct slab *slab = first_unbacked(store);
    if (!slab || store->device->ops->back(store->device, slab->memory, slab->bytes,
                                          &slab->backed_bytes, status))
        return true;
    uint64_t needed = 0;
    for (slab = store->slabs; slab; slab = slab->next)
        needed += slab->bytes;
    return fail(
        status, status->code,
        "the job needs %s here: %s; add shards, delete a job, or use a device with more memory",
        text_bytes(needed).text, status->message);
}

static enum dtype master_dtype(const struct store *store, size_t tensor)
{
    return tensor_dtype(store->model.tensors[tensor], DTYPE_F32);
}

static bool place_masters(struct store *store, const Wire__Map *map, struct status *status)
{
    const struct share *share = &store->share;
    store->map = map_copy(map);
    store->slots = calloc(store->model.count, sizeof *store->slots);
    store->positions = calloc(share->piece_count + 1, sizeof *store->positions);
    if (!store->map || !store->slots || !store->positions)
        return fail_memory(status);
    for (size_t i = 0; i < share->piece_count; i++) {
        struct slot *slot = &store->slots[share->pieces[i].tensor];
        store->positions[i] = slot->elements;
        slot->elements += share->pieces[i].count;
    }
    for (size_t i = 0; i < store->model.count; i++) {
        store->slots[i].offset = store->bytes;
        store->bytes += aligned(store->slots[i].elements * dtype_bytes(master_dtype(store, i)));
    }
    store->master_bytes = store->bytes;
    if (store->bytes == 0)
        return true;
    store->masters = add_slab(store, store->bytes, status);
    return store->masters ||
           fail_short(store, "and as much again for each moment", store->bytes, status);
}

struct store *store_new(const Wire__Create *create, uint32_t shard, struct device *device,
                        struct budget *budget, struct status *status)
{
    struct store *store = calloc(1, sizeof *store);
    if (!store) {
        status_set_memory(status);
        return NULL;
    }
    atomic_init(&store->loan.holders, 1);
    store->device = device;
    store->budget = budget;
    store->shard = shard;
    store->rule = rule_find(create->rule, status);
    if (store->rule && model_load(&store->model, create->tensors, create->n_tensors, status) &&
        map_check(create->map, &store->model, status) &&
        share_make(&store->share, &store->model, create->map, shard, status) &&
        tallies_init(&store->tallies, &store->model, status) &&
        place_masters(store, create->map, status))
        return store;
    store_free(store);
    return NULL;
}

bool store_is_lent(const struct store *store)
{
    return atomic_load(&store->loan.holders) > 1;
}

void store_free(struct store *store)
{
    for (struct slab *slab = store->slabs, *next; slab; slab = next) {
        next = slab->next;
        store->device->ops->release(store->device, slab->memory, slab->bytes);
        budget_refund(store->budget, slab->bytes);
        free(slab);
    }
    free(store->positions);
    free(store->slots);
    free(store->map);
    tallies_free(&store->tallies);
    share_free(&store->share);
    model_free(&store->model);
    free(store);
}

bool store_reserve_sums(struct store *store, struct status *status)
{
    if (store->sums || store->master_bytes == 0)
        return true;
    store->sums = add_slab(store, store->master_bytes, status);
    return store->sums ||
           fail_short(store, "with room for the gradients' sum", store->master_bytes, status);
}

static uint64_t scratch_elements(const struct store *store)
{
    return (uint64_t)SCRATCH_BUCKETS * store->map->bucket_elements;
}

bool store_reserve_scratch(struct store *store, struct status *status)
{
    if (!store->scratch)
        store->scratch = add_slab(
            store, (1 + RULE_MAX_MOMENTS) * scratch_elements(store) * sizeof(float), status);
    return store->scratch != NULL;
}

struct operand store_scratch(const struct store *store, uint32_t array, uint64_t element)
{
    return (struct operand){store->scratch + array * scratch_elements(store) + element, DTYPE_F32,
                            true};
}

/* The bytes that a tensor lacks for this moment. */
static uint64_t missing_bytes(const struct store *store, const uint8_t *arrays, size_t tensor,
                              uint32_t moment)
{
    const struct slot *slot = &store->slots[tensor];
    if (slot->moments[moment] || !(arrays[tensor] >> (moment + 1) & 1))
        return 0;
    return aligned(slot->elements * sizeof(float));
}

static bool reserve_moment(struct store *store, const uint8_t *arrays, uint32_t moment,
                           uint64_t total, struct status *status)
{
    float *memory = add_slab(store, total, status);
    if (!memory)
        return false;
    store->bytes += total;
    for (size_t i = 0; i < store->model.count; i++) {
        uint64_t bytes = missing_bytes(store, arrays, i, moment);
        if (bytes > 0)
            store->slots[i].moments[moment] = memory;
        memory += bytes / sizeof(float);
    }
    return true;
}

bool store_reserve(struct store *store, const uint8_t *arrays, struct status *status)
{
    uint64_t totals[RULE_MAX_MOMENTS] = {0};
    uint64_t left = 0;
    for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++) {
        for (size_t i = 0; i < store->model.count; i++)
            totals[moment] += missing_bytes(store, arrays, i, moment);
        left += totals[moment];
    }
    for (uint32_t moment = 0; left > 0; left -= totals[moment++])
        if (totals[moment] > 0 && !reserve_moment(store, arrays, moment, totals[moment], status))
            return fail_short(store, "with its moments", left, status);
    return true;
}

static struct operand slot_start(const struct store *store, uint32_t tensor, void *slot)
{
    return (struct operand){slot, master_dtype(store, tensor), true};
}

struct operand store_array(const struct store *store, uint32_t tensor, uint32_t array)
{
    const struct slot *slot = &store->slots[tensor];
    if (array == 0 && slot->elements > 0)
        return slot_start(store, tensor, store->masters + slot->offset);
    return slot_start(store, tensor,
                      array > 0 && array <= RULE_MAX_MOMENTS ? slot->moments[array - 1] : NULL);
}

static struct operand locate(const struct store *store, const struct piece *piece, void *slot)
{
    struct operand start = slot_start(store, piece->tensor, slot);
    return slot ? operand_at(start, store->positions[piece - store->share.pieces]) : start;
}

struct operand store_master(const struct store *store, const struct piece *piece)
{
    return locate(store, piece, store->masters + store->slots[piece->tensor].offset);
}

struct operand store_sum(const struct store *store, const struct piece *piece)
{
    return locate(store, piece, store->sums + store->slots[piece->tensor].offset);
}

struct operand store_moment(const struct store *store, const struct piece *piece, uint32_t moment)
{
    return locate(store, piece, store->slots[piece->tensor].moments[moment]);
}

struct walk store_walk(const struct store *store, const uint8_t *arrays)
{
    return (struct walk){.tensors = store->model.tensors,
                         .tensor_count = store->model.count,
                         .arrays = arrays,
                         .map = store->map,
                         .one_shard = true,
                         .shard = store->shard};
}
