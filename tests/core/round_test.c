/* Tests of rounds: what is summed, in which order, and what each verdict does. */
#include <math.h>
#include <stdlib.h>

#include "tests/core/test_cluster.h"

static void step_all(struct test_cluster *cluster)
{
    for (size_t i = 0; i < cluster->trainer_count; i++)
        test_trainer_step(cluster, &cluster->trainers[i]);
    test_cluster_settle(cluster);
}

static void clip_all(struct test_cluster *cluster, double max_norm, double norm_type)
{
    for (size_t i = 0; i < cluster->trainer_count; i++)
        test_trainer_clip(cluster, &cluster->trainers[i], max_norm, norm_type);
    test_cluster_settle(cluster);
}

/* Draws gradients of very different magnitudes, so that any other order of adding gives other
 * bits. Some tensors get no gradient. */
static void draw_gradients(struct test_trainer *trainer, uint64_t *random)
{
    for (size_t i = 0; i < TEST_TENSOR_COUNT; i++) {
        trainer->gradients[i] = next_random(random) % 4 ? trainer->gradient_buffers[i] : NULL;
        for (uint64_t k = 0; k < TEST_ELEMENTS[i]; k++) {
            uint64_t bits = next_random(random);
            trainer->gradient_buffers[i][k] = (float)(int16_t)bits / (float)(1 << (bits >> 60)) / 3;
        }
    }
}

static void assert_serial_step(const struct test_cluster *cluster, size_t tensor, float *expected)
{
    for (uint64_t k = 0; k < TEST_ELEMENTS[tensor]; k++) {
        float sum = 0;
        for (size_t rank = 0; rank < cluster->trainer_count; rank++)
            if (cluster->trainers[rank].gradients[tensor])
                sum += cluster->trainers[rank].gradient_buffers[tensor][k];
        expected[k] -= sum / (float)cluster->trainer_count;
    }
    for (size_t rank = 0; rank < cluster->trainer_count; rank++)
        assert_true(memcmp(cluster->trainers[rank].weights[tensor], expected,
                           TEST_ELEMENTS[tensor] * sizeof(float)) == 0);
}

static void any_mix_of_transports_and_arrivals_sums_in_rank_order(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 16; shared++) {
        struct test_cluster *cluster = test_cluster_new(1 + shared % TEST_MAX_SHARDS, shared);
        test_cluster_join_all(cluster, 4, shared);
        float *expected[TEST_TENSOR_COUNT];
        for (size_t i = 0; i < TEST_TENSOR_COUNT; i++) {
            expected[i] = calloc(TEST_ELEMENTS[i] + 1, sizeof(float));
            memcpy(expected[i], cluster->trainers[0].weights[i], TEST_ELEMENTS[i] * sizeof(float));
        }
        for (int step = 0; step < 2; step++) {
            for (size_t rank = 4; rank-- > 0;) {
                draw_gradients(&cluster->trainers[rank], &cluster->random);
                test_trainer_step(cluster, &cluster->trainers[rank]);
                if (step == 0)
                    test_cluster_settle(cluster);
            }
            test_cluster_settle(cluster);
            for (size_t i = 0; i < TEST_TENSOR_COUNT; i++)
                assert_serial_step(cluster, i, expected[i]);
        }
        for (size_t i = 0; i < TEST_TENSOR_COUNT; i++)
            free(expected[i]);
        test_cluster_free(cluster);
    }
}

static void one_bad_value_skips_the_step_on_every_shard(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 4; shared++) {
        struct test_cluster *cluster = test_cluster_new(3, shared);
        test_cluster_join_all(cluster, 2, shared);
        test_trainer_fill(&cluster->trainers[0], 1);
        test_trainer_fill(&cluster->trainers[1], 3);
        cluster->trainers[1].gradient_buffers[1][1030] = NAN;
        step_all(cluster);
        assert_trainer_has(&cluster->trainers[0], 1, 100);
        assert_false(trainer_result(cluster->trainers[0].core)->applied);
        assert_contains(cluster->log,
                        "step 0 is skipped: rank 1 sent a gradient that is not finite");
        assert_job_has(cluster, 1, 100);

        test_trainer_fill(&cluster->trainers[1], 3);
        step_all(cluster);
        assert_trainer_has(&cluster->trainers[1], 2, 98);
        test_cluster_free(cluster);
    }
}

static void a_hundred_skips_in_a_row_are_an_error(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(1, 1);
    test_cluster_join_all(cluster, 1, 0);
    cluster->trainers[0].gradients[0] = NULL;
    test_trainer_fill(&cluster->trainers[0], INFINITY);
    for (int i = 0; i < 100; i++) {
        assert_null(trainer_failure(cluster->trainers[0].core));
        step_all(cluster);
    }
    assert_status(trainer_failure(cluster->trainers[0].core), CODE_INVALID, "100 steps in a row");
    test_cluster_free(cluster);
}

static void clips_compound_and_the_step_takes_the_latest_options(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 2);
    test_cluster_join_all(cluster, 2, 1);
    test_trainer_fill(&cluster->trainers[0], 0x1p40F);
    test_trainer_fill(&cluster->trainers[1], 0x3p40F);
    clip_all(cluster, 0x1p40, INFINITY);
    assert_true(trainer_result(cluster->trainers[1].core)->norm == 0x2p40);
    clip_all(cluster, 301032 * 0x1p39, 1);
    assert_true(trainer_result(cluster->trainers[1].core)->norm == 301032 * 0x1p40);
    struct status status;
    for (size_t rank = 0; rank < 2; rank++)
        assert_true(
            optimizer_spec_set_option(&cluster->trainers[rank].spec, 0, "lr", 0x1p-37, &status));
    step_all(cluster);
    assert_trainer_has(&cluster->trainers[0], 1, 96);
    test_cluster_free(cluster);
}

static void a_discarded_push_leaves_no_trace(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 4; shared++) {
        struct test_cluster *cluster = test_cluster_new(2, shared);
        test_cluster_join_all(cluster, 2, shared);
        test_trainer_fill(&cluster->trainers[0], NAN);
        clip_all(cluster, 1, 2);
        assert_true(isnan(trainer_result(cluster->trainers[1].core)->norm));
        for (size_t rank = 0; rank < 2; rank++) {
            trainer_discard(cluster->trainers[rank].core);
            test_trainer_fill(&cluster->trainers[rank], 5);
            test_trainer_step(cluster, &cluster->trainers[rank]);
            if (shared % 2)
                test_cluster_settle(cluster);
        }
        test_cluster_settle(cluster);
        assert_trainer_has(&cluster->trainers[1], 1, 95);
        test_cluster_free(cluster);
    }
}

static void a_read_in_the_middle_of_an_update_is_of_one_step(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 3);
    test_cluster_join_all(cluster, 1, 1);
    struct test_trainer *trainer = &cluster->trainers[0];
    test_trainer_fill(trainer, 1);
    test_trainer_step(cluster, trainer);
    for (int poll = 0; trainer_result(trainer->core)->step_count == 0; poll++) {
        assert_true(poll < 1000);
        test_cluster_poll(cluster);
    }
    shard_poll(cluster->shards[0], cluster->now_ms);
    assert_job_has(cluster, 1, 99);
    test_cluster_free(cluster);
}

static void pushed_weights_are_the_lowest_ranks_and_count_as_no_step(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 4);
    test_cluster_join_all(cluster, 2, 2);
    struct status status;
    for (size_t rank = 0; rank < 2; rank++) {
        struct test_trainer *trainer = &cluster->trainers[rank];
        test_trainer_fill(trainer, 7 + (float)rank);
        for (size_t i = 0; i < TEST_TENSOR_COUNT; i++)
            memcpy(trainer->weights[i], trainer->gradient_buffers[i],
                   TEST_ELEMENTS[i] * sizeof(float));
        assert_true(trainer_assign(trainer->core, &trainer->arrays, cluster->now_ms, &status));
    }
    test_cluster_settle(cluster);
    assert_trainer_has(&cluster->trainers[1], 0, 7);
    assert_job_has(cluster, 0, 7);
    test_cluster_free(cluster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_mix_of_transports_and_arrivals_sums_in_rank_order),
        cmocka_unit_test(one_bad_value_skips_the_step_on_every_shard),
        cmocka_unit_test(a_hundred_skips_in_a_row_are_an_error),
        cmocka_unit_test(clips_compound_and_the_step_takes_the_latest_options),
        cmocka_unit_test(a_discarded_push_leaves_no_trace),
        cmocka_unit_test(a_read_in_the_middle_of_an_update_is_of_one_step),
        cmocka_unit_test(pushed_weights_are_the_lowest_ranks_and_count_as_no_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
