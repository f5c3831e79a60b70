/* Dividing a model among shards, and cutting each shard's layout into buckets. */
#include <math.h>
#include <stdlib.h>

#include "common/base/bits.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/model/shard_layout.h"
#include "tests/check.h"

static void add(struct model *model, uint64_t elements)
{
    char name[32];
    text_format(name, sizeof name, "tensor %zu", model->count);
    Wire__Tensor tensor = WIRE__TENSOR__INIT;
    tensor.name = name;
    tensor.dtype = WIRE__DTYPE__DTYPE_FLOAT32;
    tensor.shape = &elements;
    tensor.n_shape = 1;
    struct status status;
    assert_true(model_add(model, &tensor, &status));
}

/* Returns how many trained elements the layout has, and adds its elements of each tensor to
 * `covered`. */
static uint64_t check_layout(const struct shard_layout *layout, const uint8_t *trained,
                             uint64_t *covered)
{
    uint64_t total = 0;
    for (size_t bucket = 0; bucket < layout->bucket_count; bucket++) {
        uint64_t elements = 0;
        for (size_t i = layout->buckets[bucket]; i < layout->buckets[bucket + 1]; i++) {
            const struct tensor_range *range = &layout->ranges[i];
            assert_int_equal(range->first % CHUNK_ELEMENTS, 0);
            covered[range->tensor] += range->count;
            elements += range->count;
            total += bits_has(trained, range->tensor) ? range->count : 0;
        }
        assert_in_range(elements, 1, BUCKET_ELEMENTS);
    }
    return total;
}

static void any_model_is_covered_once_and_evenly(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 300; seed++) {
        uint64_t random = seed;
        uint64_t trained = next_random(&random);
        uint64_t trained_elements = 0;
        uint64_t covered[64] = {0};
        struct model model = {0};
        for (uint64_t count = 1 + next_random(&random) % 64; model.count < count;) {
            uint64_t elements = next_random(&random) >> (38 + next_random(&random) % 26);
            trained_elements += (trained >> model.count & 1) * elements;
            add(&model, elements);
        }
        uint32_t shards = 1 + (uint32_t)(next_random(&random) % 40);
        Wire__Map *map = map_make(&model, (const uint8_t *)&trained, NULL, shards);
        struct status status;
        assert_true(map_check(map, &model, &status));
        for (uint32_t shard = 0; shard < shards; shard++) {
            struct shard_layout layout;
            assert_true(shard_layout_make(&layout, &model, map, shard, &status));
            uint64_t mean = trained_elements / shards;
            uint64_t owned = check_layout(&layout, (const uint8_t *)&trained, covered);
            assert_true((owned > mean ? owned - mean : mean - owned) <=
                        mean / 200 + CHUNK_ELEMENTS);
            shard_layout_free(&layout);
        }
        for (size_t i = 0; i < model.count; i++)
            assert_int_equal(covered[i], model.tensors[i]->elements);
        free(map);
        model_free(&model);
    }
}

/* Whole tensors must make no difference to a model that has none. The digest is of the maps that
 * equal stripes give, as worked out by code that knew of nothing else. */
static void a_striped_model_keeps_its_map(void **state)
{
    (void)state;
    uint64_t digest = 0;
    for (uint64_t seed = 0; seed < 300; seed++) {
        uint64_t random = seed;
        uint64_t trained = next_random(&random);
        struct model model = {0};
        for (uint64_t count = 1 + next_random(&random) % 64; model.count < count;) {
            uint64_t bits = next_random(&random);
            add(&model, bits >> (34 + next_random(&random) % 30));
        }
        uint32_t shards = 1 + (uint32_t)(next_random(&random) % (seed % 8 ? 9 : MAX_SHARDS));
        Wire__Map *map = map_make(&model, (const uint8_t *)&trained, (uint64_t[64]){0}, shards);
        for (size_t i = 0; i < map->n_runs; i++)
            digest = (digest * 1000003 + map->runs[i]->shard) * 1000003 + map->runs[i]->elements;
        free(map);
        model_free(&model);
    }
    assert_int_equal(digest, UINT64_C(0x6660212cb5a138c1));
}

enum {
    MOST_SHARDS = 16,
    MOST_TENSORS = 256,
};

/* A model with whole tensors, all of it trained, and what its map gives each shard. */
struct placement {
    struct model model;
    uint64_t work[MOST_TENSORS];
    uint32_t shards;
    double shard_work[MOST_SHARDS];
    double whole_elements[MOST_SHARDS];
    double elements[MOST_SHARDS];
};

static void add_whole(struct placement *placement, uint64_t elements, uint64_t work_per_element)
{
    placement->work[placement->model.count] = elements * work_per_element;
    add(&placement->model, elements);
}

static void place(struct placement *placement, bool trained)
{
    const struct model *model = &placement->model;
    uint8_t set[MOST_TENSORS / 8];
    memset(set, trained ? 0xff : 0, sizeof set);
    Wire__Map *map = map_make(model, set, placement->work, placement->shards);
    struct status status;
    assert_true(map_check(map, model, &status));
    assert_true(map_keeps_whole(map, model, placement->work));
    Wire__Run *const *run = map->runs;
    for (size_t i = 0; i < model->count; i++) {
        for (uint64_t left = model->tensors[i]->elements; left > 0; left -= (*run++)->elements) {
            placement->elements[(*run)->shard] += (double)(*run)->elements;
            if (placement->work[i] == 0)
                continue;
            assert_int_equal((*run)->elements, model->tensors[i]->elements);
            placement->whole_elements[(*run)->shard] += (double)left;
            placement->shard_work[(*run)->shard] += (double)placement->work[i];
        }
    }
    free(map);
}

/* Returns the largest of the shards' loads over their mean. */
static double imbalance(const struct placement *placement, const double *loads, double *total)
{
    double largest = 0;
    *total = 0;
    for (uint32_t shard = 0; shard < placement->shards; shard++) {
        largest = fmax(largest, loads[shard]);
        *total += loads[shard];
    }
    return largest * placement->shards / *total;
}

/* The stripes must bring every shard that has any to one level, and leave none below it. */
static void assert_stripes_fill_up(const struct placement *placement)
{
    double level = INFINITY;
    for (uint32_t shard = 0; shard < placement->shards; shard++)
        level = fmin(level, placement->elements[shard]);
    /* Each end of each of a shard's 16 stripes is rounded to a chunk. */
    for (uint32_t shard = 0; shard < placement->shards; shard++)
        if (placement->elements[shard] > placement->whole_elements[shard])
            assert_true(placement->elements[shard] <= level + 32 * CHUNK_ELEMENTS);
}

static void whole_tensors_are_balanced_by_work_and_by_bytes(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 1000; seed++) {
        uint64_t random = seed;
        struct placement placement = {.shards = 1 + (uint32_t)(next_random(&random) % MOST_SHARDS)};
        uint64_t count = 1 + next_random(&random) % MOST_TENSORS;
        uint64_t striped_eighths = next_random(&random) % 8;
        uint64_t spread = 1 + next_random(&random) % 10;
        double most_work = 0;
        double most_elements = 0;
        /* Some whole tensors cost much for their size and others little, as under two rules. */
        for (size_t i = 0; i < count; i++) {
            uint64_t bits = next_random(&random);
            uint64_t elements = 1 + (bits >> (40 + bits % spread));
            if (i > 0 && next_random(&random) % 8 < striped_eighths) {
                add(&placement.model, elements);
                continue;
            }
            add_whole(&placement, elements, bits >> 8 & 1 ? 3 : 1 + next_random(&random) % 2000);
            most_work = fmax(most_work, (double)placement.work[i]);
            most_elements = fmax(most_elements, (double)elements);
        }
        place(&placement, seed % 4 != 0);
        assert_stripes_fill_up(&placement);

        /* No shard is above the mean by more than the largest tensor, in either measure. */
        double work;
        double elements;
        double by_work = imbalance(&placement, placement.shard_work, &work);
        double by_bytes = imbalance(&placement, placement.elements, &elements);
        double largest = placement.shards * fmax(most_work / work, most_elements / elements);
        if (fmax(by_work, by_bytes) > 1 + largest)
            fail_msg("seed %d: %g by work and %g by bytes, with a tensor of %g", (int)seed, by_work,
                     by_bytes, largest);
        model_free(&placement.model);
    }
}

/* This is GPT-2 small, with its blocks' matrices whole, and its embeddings striped. */
static void a_transformer_is_divided_evenly(void **state)
{
    (void)state;
    static const uint64_t widths[] = {3, 1, 4, 4};
    const uint64_t side = 768;
    for (uint32_t shards = 1; shards <= 12; shards++) {
        struct placement placement = {.shards = shards};
        add(&placement.model, 50257 * side);
        for (size_t i = 0; i < 48; i++) {
            uint64_t width = widths[i % 4];
            add_whole(&placement, width * side * side, side * (2 * width + 1) / width);
            add(&placement.model, width * side);
        }
        place(&placement, true);
        double total;
        assert_true(imbalance(&placement, placement.shard_work, &total) < 1.12);
        assert_true(imbalance(&placement, placement.elements, &total) < 1.01);
        model_free(&placement.model);
    }
}

static void frozen_tensors_make_up_for_a_large_trained_one(void **state)
{
    (void)state;
    struct model model = {0};
    add(&model, 1 << 20);
    add(&model, 1 << 20);
    Wire__Map *map = map_make(&model, (const uint8_t[]){1}, (const uint64_t[]){1, 0}, 2);
    for (size_t i = 1; i < map->n_runs; i++)
        assert_int_not_equal(map->runs[i]->shard, map->runs[0]->shard);
    free(map);

    map = map_make(&model, (const uint8_t[]){1}, NULL, 2);
    assert_false(map_keeps_whole(map, &model, (const uint64_t[]){0, 1}));
    free(map);
    model_free(&model);
}

static void a_map_that_does_not_fit_is_refused(void **state)
{
    (void)state;
    struct model model = {0};
    add(&model, 4096);
    struct status status;
    assert_false(map_check(NULL, &model, &status));
    for (int fault = 0; fault < 5; fault++) {
        Wire__Map *map = map_make(&model, (const uint8_t[]){1}, NULL, 2);
        map->n_runs -= fault == 0;
        map->runs[1]->shard += fault == 1;
        map->runs[1]->elements += fault == 2 || fault == 3;
        map->runs[0]->elements -= fault == 3;
        map->bucket_elements += fault == 4;
        assert_false(map_check(map, &model, &status));
        free(map);
    }
    model_free(&model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_model_is_covered_once_and_evenly),
        cmocka_unit_test(a_striped_model_keeps_its_map),
        cmocka_unit_test(whole_tensors_are_balanced_by_work_and_by_bytes),
        cmocka_unit_test(a_transformer_is_divided_evenly),
        cmocka_unit_test(frozen_tensors_make_up_for_a_large_trained_one),
        cmocka_unit_test(a_map_that_does_not_fit_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
