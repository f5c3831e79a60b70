#include "common/model/map.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/bits.h"
#include "common/base/limits.h"

enum {
    /* With several stripes each, every shard owns some of every stretch of the model, so that all
     * have work whichever layers' gradients come first. */
    MAX_STRIPES_PER_SHARD = 16,
    MIN_STRIPE_BYTES = 1 << 20,
};

/* What a shard has been given. */
struct shard_load {
    double work;    /* of whole tensors */
    uint64_t bytes; /* of whole tensors, less what the stripes have made up for on other shards */
};

struct tensor_cost {
    uint32_t index;
    uint64_t work;
    uint64_t bytes;
    double size; /* the larger of its shares of all the work and of all the bytes */
};

/* Lays tensors end to end, cuts them into stripes, and gives the stripes to the shards in turn. A
 * shard's stripes are just long enough to bring its bytes up to a level that is common to all. A
 * shard that is above the level already gets none. */
struct striper {
    uint64_t assigned_bytes;
    uint64_t turns; /* how many stripes each shard gets */
    uint32_t shards;
    uint64_t sharers; /* how many shards get stripes */
    /* These count in units of 1 / (turns * sharers) bytes, in which all are whole numbers. */
    uint64_t lengths[MAX_SHARDS]; /* of each shard's stripes */
    uint64_t stripe_end;
    uint32_t shard; /* whose stripe that is */
};

/* Divides a model in two parts: first the trained tensors, and then all the rest. */
struct divider {
    const struct model *model;
    const uint8_t *trained;
    const uint64_t *work;
    uint32_t shards;
    struct shard_load loads[MAX_SHARDS];
    struct striper stripers[2]; /* the second has the trained tensors */
    uint32_t *owners;           /* by tensor: the shard of a whole tensor */
    struct tensor_cost *sorted;
};

static uint64_t master_bytes(const Wire__Tensor *tensor)
{
    return dtype_bytes(tensor_dtype(tensor, DTYPE_F32));
}

static bool is_whole(const struct divider *divider, size_t tensor)
{
    return divider->work && divider->work[tensor] > 0 &&
           divider->model->tensors[tensor]->elements > 0;
}

/* ---- Whole tensors */

static int compare_largest_first(const void *left, const void *right)
{
    const struct tensor_cost *a = left;
    const struct tensor_cost *b = right;
    if (a->size != b->size)
        return a->size > b->size ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

/* Gives the first `count` tensors of `sorted` to the shards, the largest first. Each goes where it
 * adds least to the sum of the squares of the shards' shares, both of work and of bytes. The total
 * of bytes includes the striped ones, so the more those can make up for, the more the work alone
 * decides. */
static void place_whole(struct divider *divider, size_t count, uint64_t striped_bytes)
{
    struct shard_load *loads = divider->loads;
    double total_work = 0;
    double total_bytes = (double)striped_bytes;
    for (uint32_t shard = 0; shard < divider->shards; shard++) {
        total_work += loads[shard].work;
        total_bytes += (double)loads[shard].bytes;
    }
    struct tensor_cost *end = divider->sorted + count;
    for (const struct tensor_cost *tensor = divider->sorted; tensor < end; tensor++) {
        total_work += (double)tensor->work;
        total_bytes += (double)tensor->bytes;
    }
    for (struct tensor_cost *tensor = divider->sorted; tensor < end; tensor++) {
        double work_share = (double)tensor->work / total_work;
        double byte_share = (double)tensor->bytes / total_bytes;
        tensor->size = work_share > byte_share ? work_share : byte_share;
    }
    qsort(divider->sorted, count, sizeof *divider->sorted, compare_largest_first);

    for (const struct tensor_cost *tensor = divider->sorted; tensor < end; tensor++) {
        double work_price = (double)tensor->work / total_work / total_work;
        double byte_price = (double)tensor->bytes / total_bytes / total_bytes;
        uint32_t best = 0;
        double least = INFINITY;
        for (uint32_t shard = 0; shard < divider->shards; shard++) {
            double cost = work_price * loads[shard].work + byte_price * (double)loads[shard].bytes;
            /* A tie goes to the later shard, since the first is also the lead. */
            if (cost <= least) {
                least = cost;
                best = shard;
            }
        }
        divider->owners[tensor->index] = best;
        loads[best].work += (double)tensor->work;
        loads[best].bytes += tensor->bytes;
    }
}

/* ---- Stripes */

/* Plans stripes of `total_bytes` in all, and takes the level that they reach off each load. */
static void plan_stripes(struct striper *striper, uint64_t total_bytes, struct shard_load *loads,
                         uint32_t shards)
{
    /* The level is `pooled` / `sharers`. Leaving out a shard that is above the level lowers it,
     * which may leave out another. */
    uint64_t pooled = total_bytes + loads[0].bytes;
    uint64_t sharers = 1;
    for (; sharers < shards; sharers++)
        pooled += loads[sharers].bytes;
    bool is_above[MAX_SHARDS] = {0};
    for (bool has_fallen = true; has_fallen;) {
        has_fallen = false;
        for (uint32_t shard = 0; shard < shards && sharers > 1; shard++) {
            if (is_above[shard] || loads[shard].bytes * sharers <= pooled)
                continue;
            is_above[shard] = true;
            has_fallen = true;
            pooled -= loads[shard].bytes;
            sharers--;
        }
    }

    uint64_t turns = total_bytes / sharers / MIN_STRIPE_BYTES;
    if (turns < 1)
        turns = 1;
    if (turns > MAX_STRIPES_PER_SHARD)
        turns = MAX_STRIPES_PER_SHARD;
    *striper = (struct striper){.turns = turns, .shards = shards, .sharers = sharers};
    for (uint32_t shard = 0; shard < shards; shard++) {
        uint64_t held = loads[shard].bytes * sharers;
        striper->lengths[shard] = held < pooled ? pooled - held : 0;
        loads[shard].bytes = held > pooled ? (held - pooled) / sharers : 0;
    }
    striper->stripe_end = striper->lengths[0];
}

/* Returns the next run of a tensor that has `left` elements still to assign. The run has the chunks
 * whose middles lie in one stripe. */
static Wire__Run next_run(struct striper *striper, uint64_t left, uint64_t element_bytes)
{
    uint64_t units = striper->turns * striper->sharers;
    uint64_t first_chunk = left < CHUNK_ELEMENTS ? left : CHUNK_ELEMENTS;
    uint64_t middle = striper->assigned_bytes + first_chunk * element_bytes / 2;
    while (striper->stripe_end <= middle * units) {
        striper->shard = (striper->shard + 1) % striper->shards;
        striper->stripe_end += striper->lengths[striper->shard];
    }
    uint64_t end_byte = (striper->stripe_end + units - 1) / units;
    uint64_t chunk_bytes = CHUNK_ELEMENTS * element_bytes;
    uint64_t elements = (end_byte - middle + chunk_bytes - 1) / chunk_bytes * CHUNK_ELEMENTS;

    Wire__Run run = WIRE__RUN__INIT;
    run.shard = striper->shard;
    run.elements = elements < left ? elements : left;
    striper->assigned_bytes += run.elements * element_bytes;
    return run;
}

/* ---- Maps */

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

/* Places the whole tensors of one part of the model, and plans the stripes of the others. */
static void plan_part(struct divider *divider, bool trained)
{
    size_t whole_count = 0;
    uint64_t striped_bytes = 0;
    for (uint32_t i = 0; i < divider->model->count; i++) {
        if (bits_has(divider->trained, i) != trained)
            continue;
        const Wire__Tensor *tensor = divider->model->tensors[i];
        uint64_t bytes = tensor->elements * master_bytes(tensor);
        if (is_whole(divider, i))
            divider->sorted[whole_count++] =
                (struct tensor_cost){.index = i, .work = divider->work[i], .bytes = bytes};
        else
            striped_bytes += bytes;
    }
    place_whole(divider, whole_count, striped_bytes);
    plan_stripes(&divider->stripers[trained], striped_bytes, divider->loads, divider->shards);
}

static Wire__Map *divide(struct divider *divider)
{
    const struct model *model = divider->model;
    struct striper *stripers = divider->stripers;
    plan_part(divider, true);
    plan_part(divider, false);

    /* A run ends with its stripe or its tensor, whose short last chunk may need one more. */
    size_t stripes = (stripers[0].turns + stripers[1].turns) * divider->shards;
    Wire__Map *map = new_map(2 * model->count + stripes);
    if (!map)
        return NULL;
    map->version = 1;
    map->shards = divider->shards;
    map->bucket_elements = BUCKET_ELEMENTS;
    for (size_t i = 0; i < model->count; i++) {
        const Wire__Tensor *tensor = model->tensors[i];
        for (uint64_t left = tensor->elements; left > 0;) {
            Wire__Run *run = map->runs[map->n_runs++];
            if (is_whole(divider, i)) {
                run->shard = divider->owners[i];
                run->elements = left;
            } else {
                *run =
                    next_run(&stripers[bits_has(divider->trained, i)], left, master_bytes(tensor));
            }
            left -= run->elements;
        }
    }
    return map;
}

Wire__Map *map_make(const struct model *model, const uint8_t *trained, const uint64_t *work,
                    uint32_t shards)
{
    struct divider divider = {.model = model, .trained = trained, .work = work, .shards = shards};
    divider.owners = calloc(model->count + 1, sizeof *divider.owners);
    divider.sorted = calloc(model->count + 1, sizeof *divider.sorted);
    Wire__Map *map = divider.owners && divider.sorted ? divide(&divider) : NULL;
    free(divider.sorted);
    free(divider.owners);
    return map;
}

bool map_keeps_whole(const Wire__Map *map, const struct model *model, const uint64_t *work)
{
    Wire__Run *const *run = map->runs;
    for (size_t i = 0; i < model->count; i++) {
        Wire__Run *const *first = run;
        for (uint64_t left = model->tensors[i]->elements; left > 0; run++) {
            if (work[i] > 0 && (*run)->shard != (*first)->shard)
                return false;
            left -= (*run)->elements;
        }
    }
    return true;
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
