/* Tests of jobs whose tensors have different rules. Rprop's first step moves a weight by lr,
 * whatever the size of its gradient, so it is easily told from SGD's. */
#include "tests/core/test_cluster.h"

#include <math.h>

enum {
    LARGE,
    ODD,
};

static void join_two(struct test_cluster *cluster, const char *rule_0, const char *rule_1)
{
    test_cluster_join(cluster, (struct test_join_options){0, 2, .odd_rule = rule_0});
    test_cluster_settle(cluster);
    test_cluster_join(cluster, (struct test_join_options){1, 2, true, .odd_rule = rule_1});
    test_cluster_settle(cluster);
}

static void step_all(struct test_cluster *cluster, float gradient)
{
    for (size_t i = 0; i < cluster->trainer_count; i++) {
        test_trainer_fill(&cluster->trainers[i], gradient);
        test_trainer_step(cluster, &cluster->trainers[i]);
    }
    test_cluster_settle(cluster);
}

static void assert_weights(const struct test_trainer *trainer, float large, float odd)
{
    assert_null(trainer_failure(trainer->core));
    assert_all_equal(trainer->weights[LARGE], TEST_ELEMENTS[LARGE], large);
    assert_all_equal(trainer->weights[ODD], TEST_ELEMENTS[ODD], odd);
}

static void set_group(struct test_trainer *trainer, size_t tensor, int32_t group)
{
    struct status status;
    assert_true(optimizer_spec_set_group(&trainer->spec, tensor, group, &status));
}

static void two_rules_step_under_one_clip(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(3, 1);
    join_two(cluster, "asgd", "asgd");
    struct status status;
    for (size_t rank = 0; rank < 2; rank++) {
        struct test_trainer *trainer = &cluster->trainers[rank];
        assert_true(optimizer_spec_set_option(&trainer->spec, 1, "lambd", 0, &status));
        test_trainer_fill(trainer, 256);
        /* The largest element, which sets the scale for both rules, is in ASGD's tensor. */
        trainer->gradient_buffers[ODD][0] = 1024;
        test_trainer_clip(cluster, trainer, 8, INFINITY);
    }
    test_cluster_settle(cluster);
    for (size_t rank = 0; rank < 2; rank++)
        test_trainer_step(cluster, &cluster->trainers[rank]);
    test_cluster_settle(cluster);
    for (size_t rank = 0; rank < 2; rank++) {
        const struct test_trainer *trainer = &cluster->trainers[rank];
        assert_all_equal(trainer->weights[LARGE], TEST_ELEMENTS[LARGE], 98);
        assert_all_equal(trainer->weights[ODD], 1, 98);
        assert_all_equal(trainer->weights[ODD] + 1, TEST_ELEMENTS[ODD] - 1, 99.5F);
    }
    test_cluster_free(cluster);
}

static void a_frozen_tensor_may_join_either_rule_and_must_then_keep_it(void **state)
{
    (void)state;
    for (int32_t group = 0; group < 2; group++) {
        struct test_cluster *cluster = test_cluster_new(2, 2);
        struct test_trainer *trainer =
            test_cluster_join(cluster, (struct test_join_options){0, 1, .odd_rule = "rprop"});
        set_group(trainer, ODD, GROUP_NONE);
        test_cluster_settle(cluster);
        step_all(cluster, 2);
        assert_weights(trainer, 98, 100);

        set_group(trainer, ODD, group);
        step_all(cluster, 2);
        assert_weights(trainer, 96, group == 0 ? 98 : 99.75F);

        set_group(trainer, ODD, 1 - group);
        step_all(cluster, 2);
        assert_status(trainer_failure(trainer->core), CODE_PRECONDITION,
                      group == 0 ? "'odd' has the state of sgd, so rprop cannot step it"
                                 : "'odd' has the state of rprop, so sgd cannot step it");
        assert_job_has(cluster, 2, 96);
        test_cluster_free(cluster);
    }
}

static void ranks_that_start_with_different_rules_are_all_refused(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 3);
    join_two(cluster, "rprop", "asgd");
    for (size_t rank = 0; rank < 2; rank++)
        assert_status(trainer_failure(cluster->trainers[rank].core), CODE_INVALID,
                      "rank 1 steps 'odd' with asgd, but rank 0 has rprop for it");
    test_cluster_free(cluster);
}

static void ranks_that_come_to_differ_make_no_step(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 4);
    join_two(cluster, "adam", "adam");
    struct status status;
    assert_true(optimizer_spec_set_rule(&cluster->trainers[1].spec, 1, "adamw", &status));
    step_all(cluster, 1);
    assert_status(trainer_failure(cluster->trainers[1].core), CODE_INVALID,
                  "rank 1 steps group 1 with adamw, but rank 0 with adam");
    assert_non_null(trainer_failure(cluster->trainers[0].core));
    test_cluster_free(cluster);
}

static void a_resume_must_keep_the_rule_of_each_tensor_that_has_state(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 5);
    struct test_join_options options = {0, 1, .resume = true, .odd_rule = "rprop"};
    struct test_trainer *trainer = test_cluster_join(cluster, options);
    test_cluster_settle(cluster);
    step_all(cluster, 2);
    trainer_leave(trainer->core, NULL);
    test_cluster_settle(cluster);

    trainer = test_cluster_join(cluster, (struct test_join_options){0, 1, .resume = true});
    test_cluster_settle(cluster);
    assert_status(trainer_failure(trainer->core), CODE_INVALID,
                  "rank 0 steps 'odd' with sgd, but the job has rprop for it");
    trainer = test_cluster_join(cluster, options);
    test_cluster_settle(cluster);
    assert_weights(trainer, 98, 99.75F);
    test_cluster_free(cluster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_rules_step_under_one_clip),
        cmocka_unit_test(a_frozen_tensor_may_join_either_rule_and_must_then_keep_it),
        cmocka_unit_test(ranks_that_start_with_different_rules_are_all_refused),
        cmocka_unit_test(ranks_that_come_to_differ_make_no_step),
        cmocka_unit_test(a_resume_must_keep_the_rule_of_each_tensor_that_has_state),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
