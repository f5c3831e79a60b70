#include "common/model/map.h"

#include <stdlib.h>

#include "common/base/bits.h"
#include "common/base/limits.h"

enum {
    /* With several stripes each, every shard owns some of every stretch of the model, so that all
     * have work whichever layers' gradients come first. */
    MAX_STRIPES_PER_SHARD = 16,
    MIN_STRIPE_BYTES = 1 << 20,
};

/* Lays tensors end to end, cuts them into equal stripes, and gives the stripes to the shards in
 * turn. */
struct striper {
    uint64_t total_bytes;
    uint64_t assigned_bytes;
    uint64_t stripes;
};

static uint64_t master_bytes(const Wire__Tensor *tensor)
{
    return dtype_bytes(tensor_dtype(tensor, DTYPE_F32));
}

static void plan_stripes(struct striper *striper, uint32_t shards)
{
    uint64_t each = striper->total_bytes / shards / MIN_STRIPE_BYTES;
    if (each < 1)
        each = 1;
    if (each > MAX_STRIPES_PER_SHARD)
        each = MAX_STRIPES_PER_SHARD;
    striper->stripes = each * shards;
}

/* Returns the next run of a tensor that has `left` elements still to assign. The run has the chunks
 * whose middles lie in one stripe. */
static Wire__Run next_run(struct striper *striper, uint64_t left, uint64_t element_bytes,
                          uint32_t shards)
{
    uint64_t first_chunk = left < CHUNK_ELEMENTS ? left : CHUNK_ELEMENTS;
    uint64_t middle = striper->assigned_bytes + first_chunk * element_bytes / 2;
    uint64_t stripe = middle * striper->stripes / striper->total_bytes;
    uint64_t stripe_end =
        ((stripe + 1) * striper->total_bytes + striper->stripes - 1) / striper->stripes;
    uint64_t chunk_bytes = CHUNK_ELEMENTS * element_bytes;
    uint64_t elements = (stripe_end - middle + chunk_bytes - 1) / chunk_bytes * CHUNK_ELEMENTS;

    Wire__Run run = WIRE__RUN__INIT;
    run.shard = (uint32_t)(stripe % shards);
    run.elements = elements < left ? elements : left;
    striper->assigned_bytes += run.elements * element_bytes;
    return run;
}

/* Allocates a map together with `most_runs` runs. `runs` already points to them all, but `n_runs`
 * is 0. */
static Wire__Map *new_map(size_t most_runs)
{
    Wire__Map *map = malloc(sizeof *map + most_runs * (sizeof(Wire__Run) + sizeof(Wire__Run *)));
    if (!map)
        return NULL;
    Wire__Run *runs = (Wire__Run *)(map + 1);
    *map = (Wire__Map)WIRE__MAP__INIT;
    map->runs = (Wire__Run **)(runs + most_runs);
    for (size_t i = 0; i < most_runs; i++) {
        runs[i] = (Wire__Run)WIRE__RUN__INIT;
        map->runs[i] = &runs[i];
    }
    return map;
}

Wire__Map *map_copy(const Wire__Map *map)
{
    Wire__Map *copy = new_map(map->n_runs);
    if (!copy)
        return NULL;
    copy->version = map->version;
    copy->shards = map->shards;
    copy->bucket_elements = map->bucket_elements;
    copy->n_runs = map->n_runs;
    for (size_t i = 0; i < map->n_runs; i++) {
        copy->runs[i]->shard = map->runs[i]->shard;
        copy->runs[i]->elements = map->runs[i]->elements;
    }
    return copy;
}

Wire__Map *map_make(const struct model *model, const uint8_t *trained, uint32_t shards)
{
    /* The second striper has the trained tensors, and the first has all the rest. */
    struct striper stripers[2] = {{0}};
    for (size_t i = 0; i < model->count; i++)
        stripers[bits_has(trained, i)].total_bytes +=
            model->tensors[i]->elements * master_bytes(model->tensors[i]);
    plan_stripes(&stripers[0], shards);
    plan_stripes(&stripers[1], shards);

    /* A run ends with its stripe or its tensor, whose short last chunk may need one more. */
    Wire__Map *map = new_map(2 * model->count + stripers[0].stripes + stripers[1].stripes);
    if (!map)
        return NULL;
    map->version = 1;
    map->shards = shards;
    map->bucket_elements = BUCKET_ELEMENTS;
    for (size_t i = 0; i < model->count; i++) {
        const Wire__Tensor *tensor = model->tensors[i];
        for (uint64_t left = tensor->elements; left > 0;) {
            Wire__Run *run = map->runs[map->n_runs++];
            *run = next_run(&stripers[bits_has(trained, i)], left, master_bytes(tensor), shards);
            left -= run->elements;
        }
    }
    return map;
}

static bool covers(const Wire__Map *map, const struct model *model)
{
    size_t next = 0;
    for (size_t i = 0; i < model->count; i++) {
        for (uint64_t left = model->tensors[i]->elements; left > 0;) {
            if (next == map->n_runs)
                return false;
            const Wire__Run *run = map->runs[next++];
            if (run->shard >= map->shards || run->elements == 0 || run->elements > left ||
                (run->elements < left && run->elements % CHUNK_ELEMENTS != 0))
                return false;
            left -= run->elements;
        }
    }
    return next == map->n_runs;
}

bool map_check(const Wire__Map *map, const struct model *model, struct status *status)
{
    if (map && map->shards >= 1 && map->shards <= MAX_SHARDS && map->bucket_elements > 0 &&
        map->bucket_elements % CHUNK_ELEMENTS == 0 && map->bucket_elements <= MAX_BUCKET_ELEMENTS &&
        covers(map, model))
        return true;
    return fail(status, CODE_INVALID,
                "the lead's map of chunks does not fit the model; use the same release everywhere");
}
