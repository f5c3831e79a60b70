/* Dividing a model among shards, and cutting each shard's layout into buckets. */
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
        Wire__Map *map = map_make(&model, (const uint8_t *)&trained, shards);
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

static void a_map_that_does_not_fit_is_refused(void **state)
{
    (void)state;
    struct model model = {0};
    add(&model, 4096);
    struct status status;
    assert_false(map_check(NULL, &model, &status));
    for (int fault = 0; fault < 5; fault++) {
        Wire__Map *map = map_make(&model, (const uint8_t[]){1}, 2);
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
        cmocka_unit_test(a_map_that_does_not_fit_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
