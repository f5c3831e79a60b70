/* Tests of members whose calls differ: what the error says, and what a newcomer may not decide. */
#include <math.h>

#include "tests/core/test_cluster.h"

/* Starts a job with the two highest ranks. Their gradients are 6. */
static struct test_cluster *two_established_members(uint32_t world_size, uint32_t min_trainers)
{
    struct test_cluster *cluster = test_cluster_new(2, 0);
    for (uint32_t rank = world_size - 2; rank < world_size; rank++) {
        struct test_join_options options = {rank, world_size, .min_trainers = min_trainers};
        test_trainer_fill(test_cluster_join(cluster, options), 6);
    }
    test_cluster_pass_time(cluster, world_size > 2 ? TEST_LEASE_MS + 100 : 0);
    return cluster;
}

/* Adds rank 0 of 3 to a job that has two established members. */
static struct test_trainer *add_newcomer(struct test_cluster *cluster)
{
    struct test_trainer *trainer = test_cluster_join(
        cluster, (struct test_join_options){0, 3, .resume = true, .min_trainers = 1});
    test_trainer_fill(trainer, 6);
    test_cluster_settle(cluster);
    return trainer;
}

static void step_all(struct test_cluster *cluster)
{
    for (size_t i = 0; i < cluster->trainer_count; i++)
        if (cluster->trainers[i].core)
            test_trainer_step(cluster, &cluster->trainers[i]);
    test_cluster_settle(cluster);
}

static void push_all_weights(struct test_cluster *cluster, struct test_trainer *trainer)
{
    struct status status;
    assert_true(trainer_assign(trainer->core, &trainer->arrays, cluster->now_ms, &status));
}

/* Asserts that rank 1 is expelled and that rank 0 is told why. Frees the cluster. */
static void assert_mismatch(struct test_cluster *cluster, const char *words)
{
    test_cluster_settle(cluster);
    assert_status(trainer_failure(cluster->trainers[1].core), CODE_INVALID, words);
    assert_status(trainer_failure(cluster->trainers[0].core), CODE_ABORTED, words);
    test_cluster_free(cluster);
}

static void a_reduce_that_meets_another_call_names_both(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(2, 0);
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_trainer_reduce(cluster, &cluster->trainers[1], ALL_TENSORS);
    assert_mismatch(cluster,
                    "rank 1 called reduce_gradients, but rank 0 called step; all ranks must "
                    "make the same calls with the same settings");
    cluster = two_established_members(2, 0);
    test_trainer_reduce(cluster, &cluster->trainers[0], ALL_TENSORS);
    test_trainer_clip(cluster, &cluster->trainers[1], INFINITY, 2);
    assert_mismatch(cluster, "rank 1 called clip_grad_norm, but rank 0 called reduce_gradients");
}

static void selections_that_differ_name_a_tensor(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(2, 0);
    test_trainer_reduce(cluster, &cluster->trainers[0], ALL_TENSORS);
    test_trainer_reduce(cluster, &cluster->trainers[1], LARGE_TENSOR);
    assert_mismatch(cluster, "only one of ranks 1 and 0 reduces the gradient of 'odd'");
    cluster = two_established_members(2, 0);
    test_trainer_edit(cluster, &cluster->trainers[0], LARGE_TENSOR, 1);
    test_trainer_edit(cluster, &cluster->trainers[1], LARGE_TENSOR | ODD_TENSOR, 1);
    assert_mismatch(cluster, "only one of ranks 1 and 0 pushes the weights of 'odd'");
    cluster = two_established_members(2, 0);
    test_trainer_edit(cluster, &cluster->trainers[0], LARGE_TENSOR, 1);
    push_all_weights(cluster, &cluster->trainers[1]);
    assert_mismatch(cluster,
                    "rank 1 called push_weights for all tensors, but rank 0 for a selection");
}

static void clips_that_differ_name_a_tensor_and_both_factors(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(2, 0);
    test_trainer_scale(&cluster->trainers[0], ODD_TENSOR, 0.5);
    test_trainer_scale(&cluster->trainers[1], ODD_TENSOR, 0.25);
    step_all(cluster);
    assert_mismatch(cluster,
                    "rank 1 clips the gradient of 'odd' by a factor of 0.25, but rank 0 by 0.5; "
                    "all ranks must clip the same tensors to the same max_norm, by the norm "
                    "of the mean gradient");
    cluster = two_established_members(2, 0);
    test_trainer_clip_some(cluster, &cluster->trainers[0], LARGE_TENSOR, (6 + 1e-6) / 2);
    test_trainer_clip_some(cluster, &cluster->trainers[1], ODD_TENSOR, (6 + 1e-6) / 2);
    while (trainer_is_busy(cluster->trainers[0].core))
        test_cluster_poll(cluster);
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_settle(cluster);
    test_trainer_step(cluster, &cluster->trainers[1]);
    assert_mismatch(cluster,
                    "rank 1 clips the gradient of 'large' by a factor of 1, but rank 0 by 0.5");
}

/* The oldest member has no gradient for the odd tensor, and leaves it out of its list. */
static void a_newcomers_factor_binds_no_established_member(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(3, 1);
    struct test_trainer *newcomer = add_newcomer(cluster);
    cluster->trainers[0].gradients[1] = NULL;
    test_trainer_scale(&cluster->trainers[0], ALL_TENSORS & ~ODD_TENSOR, 0.5);
    test_trainer_scale(&cluster->trainers[1], ALL_TENSORS, 0.5);
    test_trainer_scale(newcomer, ALL_TENSORS, 0.25);
    test_trainer_scale(newcomer, ALL_TENSORS, NAN);
    step_all(cluster);
    for (size_t i = 0; i < 3; i++) {
        assert_null(trainer_failure(cluster->trainers[i].core));
        assert_all_equal(cluster->trainers[i].weights[0], TEST_ELEMENTS[0], 98);
        assert_all_equal(cluster->trainers[i].weights[1], TEST_ELEMENTS[1], 99);
    }
    test_cluster_free(cluster);
}

static void give_weight(struct test_trainer *trainer, double weight)
{
    trainer->arrays.weighted = true;
    trainer->arrays.gradient_weight = weight;
}

static void a_gradient_with_no_weight_beside_a_weighted_one_names_both(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(2, 0);
    give_weight(&cluster->trainers[0], 2.5);
    step_all(cluster);
    assert_mismatch(cluster,
                    "rank 0 called step with a weight of 2.5, but rank 1 called step with none");

    /* A member that waits through a norm has its gradient in that mean too. */
    cluster = two_established_members(2, 0);
    give_weight(&cluster->trainers[1], 3);
    test_trainer_clip(cluster, &cluster->trainers[0], INFINITY, 2);
    test_trainer_step(cluster, &cluster->trainers[1]);
    assert_mismatch(cluster, "but rank 0 called clip_grad_norm with none");
}

/* The shards divide the gradients, and the lead divides their norms. */
static void norms_are_of_the_same_mean_as_the_step(void **state)
{
    (void)state;
    const struct {
        double weights[2]; /* negative for none */
        bool second_has_gradients;
        float mean;
    } cases[] = {
        {{1, 3}, true, 3},     {{0.5, 0}, true, 6},   {{-1, 0}, true, 6},
        {{0.5, -1}, false, 6}, {{1, 3}, false, 1.5F}, {{0, 0}, true, 0},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct test_cluster *cluster = two_established_members(2, 0);
        test_trainer_fill(&cluster->trainers[1], 2);
        for (size_t tensor = 0; !cases[i].second_has_gradients && tensor < TEST_TENSOR_COUNT;
             tensor++)
            cluster->trainers[1].gradients[tensor] = NULL;
        for (size_t rank = 0; rank < 2; rank++) {
            if (cases[i].weights[rank] >= 0)
                give_weight(&cluster->trainers[rank], cases[i].weights[rank]);
            test_trainer_clip(cluster, &cluster->trainers[rank], 100, INFINITY);
        }
        Wire__GetGradientNormsRequest request = WIRE__GET_GRADIENT_NORMS_REQUEST__INIT;
        struct link *call =
            test_cluster_call_lead(cluster, &METHOD_GET_GRADIENT_NORMS, &request.base);
        test_cluster_settle(cluster);
        double mean = (double)cases[i].mean;
        assert_true(trainer_result(cluster->trainers[0].core)->norm == mean);
        step_all(cluster);
        assert_trainer_has(&cluster->trainers[1], 1, 100 - cases[i].mean);
        const Wire__GetGradientNormsResponse *norms = link_peek(call);
        double elements = (double)(TEST_ELEMENTS[0] + TEST_ELEMENTS[1] + TEST_ELEMENTS[2]);
        assert_true(fabs(norms->norm - mean * sqrt(elements)) < 1e-6);
        link_close(call, NULL);
        test_cluster_free(cluster);
    }
}

/* Two members that push nothing agree on any reduce, so only a third shows that one is late. */
static void a_newcomers_earlier_reduce_is_declined_beside_a_senior_of_weight_0(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(3, 1);
    struct test_trainer *newcomer = add_newcomer(cluster);
    for (size_t i = 0; i < 2; i++) {
        give_weight(&cluster->trainers[i], i == 0 ? 0 : 2);
        test_trainer_reduce(cluster, &cluster->trainers[i], ODD_TENSOR);
    }
    give_weight(newcomer, 0);
    test_trainer_reduce(cluster, newcomer, LARGE_TENSOR);
    test_cluster_settle(cluster);
    assert_null(trainer_failure(newcomer->core));
    assert_status(&trainer_result(newcomer->core)->refusal, CODE_REJOINED, "was not made");
    assert_false(trainer_is_busy(cluster->trainers[0].core));
    test_cluster_free(cluster);
}

static void a_newcomer_with_no_weight_gives_way(void **state)
{
    (void)state;
    for (int clips = 0; clips < 2; clips++) {
        struct test_cluster *cluster = two_established_members(3, 1);
        struct test_trainer *newcomer = add_newcomer(cluster);
        /* The most senior member has a weight of 0, which goes with the plain mean too. */
        for (size_t i = 0; i < 2; i++) {
            give_weight(&cluster->trainers[i], i == 0 ? 0 : 2);
            test_trainer_step(cluster, &cluster->trainers[i]);
        }
        /* A script may give its weight only to the step, so a plain clip is just late. */
        if (clips)
            test_trainer_clip(cluster, newcomer, 1, 2);
        else
            test_trainer_step(cluster, newcomer);
        test_cluster_settle(cluster);
        assert_trainer_has(&cluster->trainers[0], 1, 95);
        if (clips)
            assert_status(&trainer_result(newcomer->core)->refusal, CODE_REJOINED, "was not made");
        else
            assert_status(trainer_failure(newcomer->core), CODE_INVALID,
                          "rank 0 called step with none");
        test_cluster_free(cluster);
    }
}

static void a_newcomers_objection_fails_only_its_own_call(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(3, 1);
    struct test_trainer *newcomer = add_newcomer(cluster);
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_trainer_step(cluster, &cluster->trainers[1]);
    test_trainer_compare(cluster, newcomer, "", "it has drifted");
    test_cluster_settle(cluster);
    assert_status(&trainer_result(newcomer->core)->refusal, CODE_INVALID, "it has drifted");
    test_trainer_step(cluster, newcomer);
    test_cluster_settle(cluster);
    for (size_t i = 0; i < 3; i++)
        assert_trainer_has(&cluster->trainers[i], 1, 95);
    test_cluster_free(cluster);
}

static void a_newcomers_store_is_declined_while_an_established_member_works(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(3, 1);
    struct test_trainer *newcomer = add_newcomer(cluster);
    test_trainer_store(cluster, newcomer, ALL_TENSORS, 50);
    test_cluster_settle(cluster);
    assert_true(trainer_result(newcomer->core)->declined);
    assert_job_has(cluster, 0, 101);
    test_cluster_free(cluster);
}

static void a_newcomers_set_up_is_not_taken_for_the_others_edit(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(3, 1);
    struct test_trainer *newcomer = add_newcomer(cluster);
    newcomer->weights[1][0] = 7;
    push_all_weights(cluster, newcomer);
    test_trainer_edit(cluster, &cluster->trainers[0], LARGE_TENSOR, 50);
    test_trainer_edit(cluster, &cluster->trainers[1], LARGE_TENSOR, 50);
    test_cluster_settle(cluster);
    assert_true(trainer_result(newcomer->core)->declined);
    assert_all_equal(newcomer->weights[0], TEST_ELEMENTS[0], 50);
    assert_all_equal(newcomer->weights[1], TEST_ELEMENTS[1], 101);
    assert_job_has(cluster, 0, 50);
    test_cluster_free(cluster);
}

static void an_expelled_member_does_not_count_until_it_has_stepped_again(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(2, 1);
    cluster->trainers[0].frozen = true;
    test_cluster_pass_time(cluster, 2 * TEST_LEASE_MS);
    cluster->trainers[0].frozen = false;
    for (uint32_t counted = 1; counted <= 2; counted++) {
        test_cluster_pass_time(cluster, 200);
        test_trainer_compare(cluster, &cluster->trainers[0], "one", "");
        test_trainer_compare(cluster, &cluster->trainers[1], "other", "");
        test_cluster_settle(cluster);
        const Wire__Comparison *comparison = trainer_comparison(cluster->trainers[0].core);
        assert_int_equal(comparison->n_ranks, counted);
        assert_int_equal(comparison->ranks[counted - 1], 1);
        step_all(cluster);
    }
    test_cluster_free(cluster);
}

/* A newcomer's gradient is 12, so the mean is 8 with it and 6 without. */
static void a_newcomer_takes_part_in_a_reduce_until_that_is_confirmed(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(3, 1);
    test_trainer_reduce(cluster, &cluster->trainers[0], ALL_TENSORS);
    test_trainer_reduce(cluster, &cluster->trainers[1], ALL_TENSORS);
    while (trainer_trace(cluster->trainers[1].core).phase != TRACE_COLLECTING)
        test_cluster_poll(cluster);
    struct test_trainer *newcomer = add_newcomer(cluster);
    test_trainer_fill(newcomer, 12);
    test_trainer_reduce(cluster, newcomer, ALL_TENSORS);
    test_cluster_settle(cluster);
    for (size_t i = 0; i < 3; i++) {
        assert_trainer_has(&cluster->trainers[i], 0, 101);
        assert_all_equal(cluster->trainers[i].mean_buffers[0], TEST_ELEMENTS[0], 8);
    }
    test_cluster_free(cluster);
}

/* Rank 1 confirms a mean that it shared with rank 0, which has reduced alone since. */
static void members_that_have_different_means_reduce_again(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(2, 1);
    struct test_trainer *first = &cluster->trainers[0];
    struct test_trainer *second = &cluster->trainers[1];
    test_trainer_fill(second, 10);
    test_trainer_reduce(cluster, first, ALL_TENSORS);
    test_trainer_reduce(cluster, second, ALL_TENSORS);
    while (trainer_trace(second->core).phase != TRACE_COLLECTING)
        test_cluster_poll(cluster);
    while (trainer_trace(second->core).phase == TRACE_COLLECTING)
        test_cluster_poll(cluster);
    second->frozen = true;
    test_cluster_pass_time(cluster, 2 * TEST_LEASE_MS);
    assert_all_equal(first->mean_buffers[0], TEST_ELEMENTS[0], 8);
    test_trainer_fill(first, 2);
    test_trainer_reduce(cluster, first, ALL_TENSORS);
    while (trainer_trace(first->core).phase != TRACE_COLLECTING)
        test_cluster_poll(cluster);
    first->frozen = true;
    second->frozen = false;
    test_cluster_pass_time(cluster, 200);
    first->frozen = false;
    test_cluster_settle(cluster);
    assert_all_equal(first->mean_buffers[0], TEST_ELEMENTS[0], 6);
    assert_all_equal(second->mean_buffers[0], TEST_ELEMENTS[0], 6);
    test_cluster_free(cluster);
}

static void a_clip_that_an_objection_fails_leaves_the_gradients_free(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_established_members(2, 0);
    test_trainer_clip(cluster, &cluster->trainers[0], 1, 2);
    test_trainer_compare(cluster, &cluster->trainers[1], "", "stop");
    test_cluster_settle(cluster);
    assert_status(&trainer_result(cluster->trainers[0].core)->refusal, CODE_INVALID, "stop");
    cluster->trainers[0].gradients[1] = NULL;
    step_all(cluster);
    assert_all_equal(cluster->trainers[0].weights[0], TEST_ELEMENTS[0], 94);
    assert_all_equal(cluster->trainers[0].weights[1], TEST_ELEMENTS[1], 97);
    test_cluster_free(cluster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reduce_that_meets_another_call_names_both),
        cmocka_unit_test(selections_that_differ_name_a_tensor),
        cmocka_unit_test(clips_that_differ_name_a_tensor_and_both_factors),
        cmocka_unit_test(a_newcomers_factor_binds_no_established_member),
        cmocka_unit_test(a_gradient_with_no_weight_beside_a_weighted_one_names_both),
        cmocka_unit_test(norms_are_of_the_same_mean_as_the_step),
        cmocka_unit_test(a_newcomers_earlier_reduce_is_declined_beside_a_senior_of_weight_0),
        cmocka_unit_test(a_newcomer_with_no_weight_gives_way),
        cmocka_unit_test(a_newcomers_objection_fails_only_its_own_call),
        cmocka_unit_test(a_newcomers_store_is_declined_while_an_established_member_works),
        cmocka_unit_test(a_newcomers_set_up_is_not_taken_for_the_others_edit),
        cmocka_unit_test(an_expelled_member_does_not_count_until_it_has_stepped_again),
        cmocka_unit_test(a_newcomer_takes_part_in_a_reduce_until_that_is_confirmed),
        cmocka_unit_test(members_that_have_different_means_reduce_again),
        cmocka_unit_test(a_clip_that_an_objection_fails_leaves_the_gradients_free),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
