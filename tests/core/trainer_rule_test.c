/* Tests of the rule "trainer", whose tensors take the lowest working member's weights with a step.
 * Here it steps the large tensor, and the shards' SGD steps the others. */
#include <math.h>

#include "tests/core/test_cluster.h"

static void hand_over_large_tensor(struct test_trainer *trainer)
{
    struct status status;
    assert_true(optimizer_spec_set_rule(&trainer->spec, 1, "trainer", &status));
    assert_true(optimizer_spec_set_group(&trainer->spec, 0, 1, &status));
}

static struct test_cluster *start(uint32_t shards, unsigned shared, const char *place)
{
    struct test_cluster *cluster = test_cluster_new(shards, shared);
    for (uint32_t rank = 0; rank < 3; rank++)
        hand_over_large_tensor(test_cluster_join(
            cluster, (struct test_join_options){rank, 3, shared >> rank & 1, .min_trainers = 1,
                                                .place = place}));
    test_cluster_settle(cluster);
    return cluster;
}

/* The large tensor's gradient is NaN, since it must not be read. */
static void step_to(struct test_cluster *cluster, size_t rank, float weight, float gradient)
{
    struct test_trainer *trainer = &cluster->trainers[rank];
    test_trainer_fill(trainer, gradient);
    for (uint64_t i = 0; i < TEST_ELEMENTS[0]; i++) {
        trainer->weights[0][i] = weight;
        trainer->gradient_buffers[0][i] = NAN;
    }
    test_trainer_step(cluster, trainer);
}

static void assert_has(const struct test_trainer *trainer, float large, float odd)
{
    assert_null(trainer_failure(trainer->core));
    assert_false(trainer_is_busy(trainer->core));
    assert_all_equal(trainer->weights[0], TEST_ELEMENTS[0], large);
    assert_all_equal(trainer->weights[1], TEST_ELEMENTS[1], odd);
}

static void every_member_gets_the_lowest_ranks_weights_even_if_they_are_not_finite(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared <= 8; shared++) {
        struct test_cluster *cluster = start(1 + shared % 3, shared, shared == 8 ? "here" : NULL);
        const float weights[] = {7, INFINITY, 1e-40F};
        for (uint64_t step = 1; step <= 3; step++) {
            for (size_t rank = 0; rank < 3; rank++)
                step_to(cluster, rank, rank == 0 ? weights[step - 1] : 8, 1);
            test_cluster_settle(cluster);
            for (size_t rank = 0; rank < 3; rank++)
                assert_has(&cluster->trainers[rank], weights[step - 1], 100 - (float)step);
            assert_job_has(cluster, step, weights[step - 1]);
        }
        test_cluster_free(cluster);
    }
}

static void the_next_rank_stands_in_for_one_that_sits_out_or_dies(void **state)
{
    (void)state;
    struct test_cluster *cluster = start(2, 2, NULL);
    struct test_trainer *trainers = cluster->trainers;
    struct status status;
    assert_true(trainer_sit_out(trainers[0].core, &trainers[0].arrays, cluster->now_ms, &status));
    step_to(cluster, 1, 11, 1);
    step_to(cluster, 2, 12, 1);
    test_cluster_settle(cluster);
    assert_has(&trainers[0], 11, 99);

    assert_true(trainer_sit_out(trainers[0].core, &trainers[0].arrays, cluster->now_ms, &status));
    step_to(cluster, 1, 21, 1);
    test_cluster_settle(cluster);
    test_trainer_kill(&trainers[1]);
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    step_to(cluster, 2, 22, 1);
    test_cluster_settle(cluster);
    assert_has(&trainers[0], 22, 98);
    assert_job_has(cluster, 2, 22);
    test_cluster_free(cluster);
}

static void a_skipped_step_leaves_the_jobs_weights(void **state)
{
    (void)state;
    struct test_cluster *cluster = start(2, 1, NULL);
    for (size_t rank = 0; rank < 3; rank++)
        step_to(cluster, rank, 5, rank == 2 ? INFINITY : 1);
    test_cluster_settle(cluster);
    assert_false(trainer_result(cluster->trainers[0].core)->applied);
    assert_job_has(cluster, 1, 100);
    test_cluster_free(cluster);
}

/* Every rank has stepped the tensor by the mean, although rank 0's own batch did not reach it. */
static void the_weights_are_taken_even_if_the_lowest_rank_has_no_gradient(void **state)
{
    (void)state;
    struct test_cluster *cluster = start(2, 1, NULL);
    cluster->trainers[0].gradients[0] = NULL;
    for (size_t rank = 0; rank < 3; rank++)
        step_to(cluster, rank, 6, 1);
    test_cluster_settle(cluster);
    assert_job_has(cluster, 1, 6);
    test_cluster_free(cluster);
}

/* The newcomer sits out an edit instead, and that writes only the odd tensor. */
static void a_newcomers_declined_step_does_not_leave_it_with_its_own_weights(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 0);
    struct test_trainer *trainers = cluster->trainers;
    test_cluster_join(cluster, (struct test_join_options){0, 2, .min_trainers = 1});
    test_cluster_pass_time(cluster, TEST_LEASE_MS + 100);
    test_cluster_join(cluster, (struct test_join_options){1, 2, .resume = true, .min_trainers = 1});
    test_cluster_settle(cluster);
    for (size_t rank = 0; rank < 2; rank++)
        hand_over_large_tensor(&trainers[rank]);
    step_to(cluster, 1, 6, 1);
    test_trainer_edit(cluster, &trainers[0], ODD_TENSOR, 50);
    test_cluster_settle(cluster);
    assert_int_equal(trainer_result(trainers[1].core)->refusal.code, CODE_REJOINED);
    assert_has(&trainers[1], 100, 50);
    test_cluster_free(cluster);
}

static void a_clip_an_option_and_a_rounding_weight_dtype_are_refused(void **state)
{
    (void)state;
    struct test_cluster *cluster = start(1, 0, NULL);
    struct test_trainer *trainer = &cluster->trainers[0];
    struct status status;
    assert_false(trainer_clip(trainer->core, &trainer->arrays, 1, 2, cluster->now_ms, &status));
    assert_status(&status, CODE_UNSUPPORTED, "reduce the gradients, and clip their means");
    assert_false(optimizer_spec_set_option(&trainer->spec, 1, "lr", 1, &status));
    assert_status(&status, CODE_INVALID, "has no options");
    assert_true(optimizer_spec_check_weight_dtype(&trainer->spec, DTYPE_F32, &status));
    assert_false(optimizer_spec_check_weight_dtype(&trainer->spec, DTYPE_BF16, &status));
    assert_status(&status, CODE_UNSUPPORTED, "leave weight_dtype unset");
    test_cluster_free(cluster);
}

static void a_tensor_that_the_trainers_have_stepped_takes_no_other_rule(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    struct test_trainer *trainer = &cluster->trainers[0];
    test_cluster_join_all(cluster, 1, 0);
    hand_over_large_tensor(trainer);
    step_to(cluster, 0, 5, 1);
    test_cluster_settle(cluster);
    struct status status;
    assert_true(optimizer_spec_set_group(&trainer->spec, 0, 0, &status));
    step_to(cluster, 0, 6, 1);
    test_cluster_settle(cluster);
    assert_status(trainer_failure(trainer->core), CODE_PRECONDITION,
                  "has the state of an optimizer that runs in the trainers");
    assert_job_has(cluster, 1, 5);
    test_cluster_free(cluster);
}

static void give_the_trainers_group_to_sgd(Wire__Frame *frame)
{
    if (frame->body_case == WIRE__FRAME__BODY_PLAN)
        frame->plan->ready->tensor_groups[0] = 0;
}

static void a_shard_takes_no_pushed_weights_for_a_gradient(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    test_cluster_join_all(cluster, 1, 0);
    test_trainer_fill(&cluster->trainers[0], 1);
    cluster->trainers[0].gradients[0] = NULL;
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_settle(cluster);
    cluster->trainers[0].gradients[0] = cluster->trainers[0].gradient_buffers[0];
    hand_over_large_tensor(&cluster->trainers[0]);
    cluster->tampered_method = &METHOD_FOLLOW;
    cluster->tamper = give_the_trainers_group_to_sgd;
    step_to(cluster, 0, 5, 1);
    test_cluster_settle(cluster);
    assert_status(trainer_failure(cluster->trainers[0].core), CODE_INVALID,
                  "Push and Ready must agree");
    assert_job_has(cluster, 1, 100);
    test_cluster_free(cluster);
}

/* Reduces a gradient of 2 for the large tensor. */
static void reduce_on_all(struct test_cluster *cluster)
{
    for (size_t rank = 0; rank < 3; rank++) {
        test_trainer_fill(&cluster->trainers[rank], 1 + (float)rank);
        test_trainer_reduce(cluster, &cluster->trainers[rank], LARGE_TENSOR);
    }
    test_cluster_settle(cluster);
}

static void step_on_all(struct test_cluster *cluster)
{
    for (size_t rank = 0; rank < 3; rank++)
        step_to(cluster, rank, 7, 1);
    test_cluster_settle(cluster);
}

/* A request that comes after a step's reduce is answered by the next step. */
static void the_gradient_norms_include_those_of_the_reduce(void **state)
{
    (void)state;
    for (uint64_t step = 1; step <= 2; step++) {
        struct test_cluster *cluster = start(2, 2, NULL);
        if (step == 2)
            reduce_on_all(cluster);
        Wire__GetGradientNormsRequest request = WIRE__GET_GRADIENT_NORMS_REQUEST__INIT;
        struct link *call =
            test_cluster_call_lead(cluster, &METHOD_GET_GRADIENT_NORMS, &request.base);
        test_cluster_settle(cluster);
        if (step == 2)
            step_on_all(cluster);
        reduce_on_all(cluster);
        step_on_all(cluster);

        assert_non_null(call->waiting);
        const Wire__GetGradientNormsResponse *norms = link_peek(call);
        double large_square = 4 * (double)TEST_ELEMENTS[0];
        double other_squares = (double)(TEST_ELEMENTS[1] + TEST_ELEMENTS[2]);
        assert_int_equal(norms->step, step);
        assert_string_equal(norms->tensors[0]->tensor, "large");
        assert_true(fabs(norms->tensors[0]->norm - sqrt(large_square)) < 1e-6);
        assert_true(fabs(norms->norm - sqrt(large_square + other_squares)) < 1e-6);
        link_close(call, NULL);
        test_cluster_free(cluster);
    }
}

static void a_read_of_a_moment_is_told_where_the_state_is(void **state)
{
    (void)state;
    struct test_cluster *cluster = start(1, 0, NULL);
    step_on_all(cluster);
    Wire__ReadTensorRequest request = WIRE__READ_TENSOR_REQUEST__INIT;
    request.tensor = "large";
    request.moment = "z";
    struct link *call = test_cluster_call_lead(cluster, &METHOD_READ_TENSOR, &request.base);
    test_cluster_settle(cluster);
    assert_status(&call->status, CODE_NOT_FOUND, "tensors that ListTensors marks `optimizer`");
    link_close(call, NULL);
    test_cluster_free(cluster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_member_gets_the_lowest_ranks_weights_even_if_they_are_not_finite),
        cmocka_unit_test(the_next_rank_stands_in_for_one_that_sits_out_or_dies),
        cmocka_unit_test(a_skipped_step_leaves_the_jobs_weights),
        cmocka_unit_test(the_weights_are_taken_even_if_the_lowest_rank_has_no_gradient),
        cmocka_unit_test(a_newcomers_declined_step_does_not_leave_it_with_its_own_weights),
        cmocka_unit_test(a_clip_an_option_and_a_rounding_weight_dtype_are_refused),
        cmocka_unit_test(a_tensor_that_the_trainers_have_stepped_takes_no_other_rule),
        cmocka_unit_test(a_shard_takes_no_pushed_weights_for_a_gradient),
        cmocka_unit_test(the_gradient_norms_include_those_of_the_reduce),
        cmocka_unit_test(a_read_of_a_moment_is_told_where_the_state_is),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
