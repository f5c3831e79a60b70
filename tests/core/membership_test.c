/* Tests of joining, leaving, leases and lost shards. */
#include "server/lead/job/job.h"
#include "tests/core/test_cluster.h"

/* Returns a cluster of two shards and two trainers that have made one step, from 100 to 99. */
static struct test_cluster *stepped_cluster(uint64_t seed)
{
    struct test_cluster *cluster = test_cluster_new(2, seed);
    test_cluster_join_all(cluster, 2, seed % 4);
    for (size_t rank = 0; rank < 2; rank++) {
        test_trainer_fill(&cluster->trainers[rank], 1);
        test_trainer_step(cluster, &cluster->trainers[rank]);
    }
    test_cluster_settle(cluster);
    return cluster;
}

static void leave_all(struct test_cluster *cluster)
{
    for (size_t i = 0; i < cluster->trainer_count; i++)
        trainer_leave(cluster->trainers[i].core, NULL);
    test_cluster_settle(cluster);
}

static void a_trainer_killed_at_any_point_leaves_a_whole_step(void **state)
{
    (void)state;
    unsigned outcomes = 0;
    for (uint64_t polls = 0; polls < 48; polls++) {
        struct test_cluster *cluster = stepped_cluster(polls);
        struct test_trainer *survivor = &cluster->trainers[polls / 4 % 2];
        struct test_trainer *victim = &cluster->trainers[1 - polls / 4 % 2];
        test_trainer_step(cluster, survivor);
        test_trainer_step(cluster, victim);
        for (uint64_t poll = 0; poll < polls / 3; poll++)
            test_cluster_poll(cluster);
        test_trainer_kill(victim);
        test_cluster_pass_time(cluster, TEST_LEASE_MS);
        bool applied = !trainer_failure(survivor->core);
        if (applied)
            assert_trainer_has(survivor, 2, 98);
        else
            assert_status(trainer_failure(survivor->core), CODE_ABORTED, "(test) is gone");
        assert_job_has(cluster, applied ? 2 : 1, applied ? 98 : 99);
        outcomes |= 1U << applied;
        test_cluster_free(cluster);
    }
    assert_int_equal(outcomes, 3);
}

static void a_frozen_trainer_is_named_when_its_lease_ends(void **state)
{
    (void)state;
    struct test_cluster *cluster = stepped_cluster(0);
    test_cluster_pass_time(cluster, 500);
    cluster->trainers[1].frozen = true;
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_pass_time(cluster, TEST_LEASE_MS / 2);
    assert_true(trainer_is_busy(cluster->trainers[0].core));
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    assert_status(trainer_failure(cluster->trainers[0].core), CODE_ABORTED,
                  "rank 1 (test) is gone: rank 1 was silent");

    cluster->trainers[1].frozen = false;
    test_trainer_step(cluster, &cluster->trainers[1]);
    test_cluster_settle(cluster);
    assert_status(trainer_failure(cluster->trainers[1].core), CODE_ABORTED, "lease");
    assert_job_has(cluster, 1, 99);
    test_cluster_free(cluster);
}

static void a_frozen_elastic_trainer_returns_to_a_lead_that_nobody_would_restart(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    struct test_trainer *trainers = cluster->trainers;
    for (uint32_t rank = 0; rank < 2; rank++)
        test_cluster_join(cluster, (struct test_join_options){rank, 2, .min_trainers = 1});
    test_cluster_settle(cluster);
    test_cluster_job(cluster)->cluster->setup.final = true;
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    trainers[1].frozen = true;
    test_trainer_step(cluster, &trainers[0]);
    test_cluster_pass_time(cluster, UINT64_C(2) * TEST_LEASE_MS);

    trainers[1].frozen = false;
    test_trainer_step(cluster, &trainers[1]);
    test_cluster_pass_time(cluster, 200);
    assert_null(trainer_failure(trainers[1].core));
    assert_status(&trainer_result(trainers[1].core)->refusal, CODE_REJOINED, "to step 1");
    test_cluster_free(cluster);
}

static void a_slow_trainer_is_waited_for_and_named_but_not_expelled(void **state)
{
    (void)state;
    struct test_cluster *cluster = stepped_cluster(0);
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_pass_time(cluster, 31000);
    assert_contains(cluster->log, "step 1 has waited 30 s for rank 1 to push");
    assert_contains(cluster->log, "rank 0 has waited 30 s for rank 1 to push");
    struct message *message = test_cluster_status(cluster);
    const Wire__JobStatus *job = ((const Wire__GetStatusResponse *)message->body)->jobs[0];
    assert_int_equal(job->n_late_ranks, 1);
    assert_int_equal(job->late_ranks[0], 1);
    assert_true(job->trainers[0]->late_seconds == 0 && job->trainers[1]->late_seconds == 31);
    assert_true(job->times->straggling == 31 && job->times->computing == 0);
    message_free(message);

    test_trainer_step(cluster, &cluster->trainers[1]);
    test_cluster_settle(cluster);
    assert_trainer_has(&cluster->trainers[0], 2, 98);
    test_cluster_free(cluster);
}

static void a_lead_that_was_itself_stopped_expels_nobody(void **state)
{
    (void)state;
    struct test_cluster *cluster = stepped_cluster(0);
    cluster->now_ms += UINT64_C(10) * TEST_LEASE_MS;
    lead_poll(cluster->lead, cluster->now_ms);
    test_cluster_pass_time(cluster, 500);
    assert_trainer_has(&cluster->trainers[0], 1, 99);
    test_cluster_free(cluster);
}

static void trainers_that_are_all_stopped_together_stay_members(void **state)
{
    (void)state;
    struct test_cluster *cluster = stepped_cluster(0);
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_settle(cluster);
    cluster->trainers[0].frozen = cluster->trainers[1].frozen = true;
    test_cluster_pass_time(cluster, UINT64_C(10) * TEST_LEASE_MS);
    cluster->trainers[0].frozen = false;
    test_cluster_pass_time(cluster, TEST_LEASE_MS / 2);
    cluster->trainers[1].frozen = false;
    test_trainer_step(cluster, &cluster->trainers[1]);
    test_cluster_settle(cluster);
    assert_trainer_has(&cluster->trainers[0], 2, 98);
    test_cluster_free(cluster);
}

static void a_trainer_interrupted_at_any_point_is_left_with_the_jobs_step(void **state)
{
    (void)state;
    unsigned outcomes = 0;
    for (uint64_t polls = 0; polls < 48; polls++) {
        struct test_cluster *cluster = stepped_cluster(polls);
        struct test_trainer *trainer = &cluster->trainers[0];
        test_trainer_step(cluster, trainer);
        test_trainer_step(cluster, &cluster->trainers[1]);
        for (uint64_t poll = 0; poll < polls / 3; poll++)
            test_cluster_poll(cluster);
        trainer_leave(trainer->core, NULL);
        test_cluster_settle(cluster);
        assert_true(trainer_is_gone(trainer->core));
        uint64_t steps = trainer_result(trainer->core)->step_count;
        assert_job_has(cluster, steps, 100 - (float)steps);
        for (uint64_t i = 0; i < TEST_ELEMENTS[0]; i++)
            assert_true(trainer->weights[0][i] == 100 - (float)steps);
        outcomes |= 1U << steps;
        test_cluster_free(cluster);
    }
    assert_int_equal(outcomes, 6);
}

static void resuming_a_job_that_is_not_there_says_so(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    test_cluster_join(cluster, (struct test_join_options){.world_size = 1, .resume = true});
    test_cluster_settle(cluster);
    assert_contains(cluster->log, "nothing to resume");
    test_cluster_free(cluster);
}

static void a_tensor_that_the_job_never_received_is_neither_pulled_nor_stepped(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 0);
    struct test_trainer *first = test_cluster_join(
        cluster, (struct test_join_options){.world_size = 1, .freezes_odd_tensor = true});
    test_cluster_settle(cluster);
    test_trainer_step(cluster, first);
    test_cluster_settle(cluster);
    leave_all(cluster);
    struct test_trainer *second =
        test_cluster_join(cluster, (struct test_join_options){.world_size = 1, .resume = true});
    test_cluster_settle(cluster);
    assert_trainer_has(second, 1, 100);
    test_trainer_step(cluster, second);
    test_cluster_settle(cluster);
    assert_status(trainer_failure(second->core), CODE_PRECONDITION, "no weights for 'odd'");
    test_cluster_free(cluster);
}

static void a_timeout_names_the_missing_ranks(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    struct test_trainer *trainer =
        test_cluster_join(cluster, (struct test_join_options){.rank = 1, .world_size = 3});
    test_cluster_pass_time(cluster, TEST_TIMEOUT_MS);
    assert_status(trainer_failure(trainer->core), CODE_DEADLINE, "for ranks 0, 2 to join");
    test_cluster_free(cluster);
}

static void a_job_that_has_stepped_is_joined_only_to_resume(void **state)
{
    (void)state;
    struct test_cluster *cluster = stepped_cluster(0);
    leave_all(cluster);
    struct test_trainer *fresh =
        test_cluster_join(cluster, (struct test_join_options){.world_size = 1});
    test_cluster_settle(cluster);
    assert_status(trainer_failure(fresh->core), CODE_EXISTS, "stepwell delete");

    for (uint32_t rank = 0; rank < 3; rank++)
        test_cluster_join(cluster,
                          (struct test_join_options){rank, 3, .shared = rank == 1, .resume = true});
    test_cluster_settle(cluster);
    for (uint32_t rank = 0; rank < 3; rank++)
        assert_trainer_has(&cluster->trainers[3 + rank], 1, 99);
    test_cluster_free(cluster);
}

/* Has a lone trainer of this run join and, if it may, make a step. Returns the join's error. */
static enum code step_in_run(struct test_cluster *cluster, uint64_t run, bool resume)
{
    struct test_trainer *trainer = test_cluster_join(
        cluster, (struct test_join_options){.world_size = 1, .resume = resume, .run = run});
    test_cluster_settle(cluster);
    if (trainer_failure(trainer->core))
        return trainer_failure(trainer->core)->code;
    test_trainer_step(cluster, trainer);
    test_cluster_settle(cluster);
    test_trainer_kill(trainer);
    return CODE_OK;
}

static void a_job_belongs_to_the_run_that_last_stepped_it(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    assert_int_equal(step_in_run(cluster, 7, false), CODE_OK);
    assert_int_equal(step_in_run(cluster, 8, false), CODE_EXISTS);
    assert_int_equal(step_in_run(cluster, 7, false), CODE_OK);
    assert_int_equal(step_in_run(cluster, 8, true), CODE_OK);
    assert_int_equal(step_in_run(cluster, 7, false), CODE_EXISTS);
    assert_job_has(cluster, 3, 100);
    test_cluster_free(cluster);
}

static struct test_trainer *join_needing_two(struct test_cluster *cluster, uint32_t rank)
{
    struct test_trainer *trainer = test_cluster_join(
        cluster, (struct test_join_options){rank, 3, .resume = true, .min_trainers = 2});
    test_trainer_fill(trainer, 1);
    test_cluster_settle(cluster);
    return trainer;
}

static void a_job_that_has_stepped_admits_at_once_and_only_its_steps_wait(void **state)
{
    (void)state;
    struct test_cluster *cluster = stepped_cluster(0);
    leave_all(cluster);
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    struct test_trainer *first = join_needing_two(cluster, 2);
    assert_trainer_has(first, 1, 99);
    test_trainer_step(cluster, first);
    test_cluster_pass_time(cluster, 2 * (uint64_t)TEST_LEASE_MS);
    assert_true(trainer_is_busy(first->core));

    /* With a quorum, the third rank still has a lease in which to come for the first step. */
    test_trainer_step(cluster, join_needing_two(cluster, 0));
    test_cluster_pass_time(cluster, TEST_LEASE_MS / 2);
    assert_true(trainer_is_busy(first->core));
    test_cluster_pass_time(cluster, TEST_LEASE_MS / 2);
    assert_trainer_has(first, 2, 98);
    test_cluster_free(cluster);
}

static void a_survivors_comparison_needs_no_quorum_but_the_first_to_gather_waits(void **state)
{
    (void)state;
    struct test_cluster *cluster = stepped_cluster(0);
    leave_all(cluster);
    struct test_trainer *survivor = join_needing_two(cluster, 0);
    test_trainer_compare(cluster, survivor, "value", "");
    test_cluster_pass_time(cluster, 2 * (uint64_t)TEST_LEASE_MS);
    assert_true(trainer_is_busy(survivor->core));
    struct test_trainer *victim = join_needing_two(cluster, 1);
    test_trainer_compare(cluster, victim, "value", "");
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    assert_int_equal(trainer_comparison(survivor->core)->n_ranks, 2);

    test_trainer_kill(victim);
    test_trainer_compare(cluster, survivor, "value", "");
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    assert_trainer_has(survivor, 1, 99);
    assert_int_equal(trainer_comparison(survivor->core)->n_ranks, 1);
    test_trainer_step(cluster, survivor);
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    assert_true(trainer_is_busy(survivor->core));
    test_cluster_free(cluster);
}

static void a_job_that_never_stepped_goes_with_its_trainers(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 0);
    test_cluster_join_all(cluster, 2, 0);
    leave_all(cluster);
    struct message *message = test_cluster_status(cluster);
    assert_int_equal(((const Wire__GetStatusResponse *)message->body)->n_jobs, 0);
    message_free(message);
    test_cluster_free(cluster);
}

static void a_new_trainer_takes_over_a_rank_in_the_middle_of_a_round(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 4; seed++) {
        struct test_cluster *cluster = stepped_cluster(seed);
        test_trainer_fill(&cluster->trainers[1], 4);
        test_trainer_step(cluster, &cluster->trainers[1]);
        test_cluster_settle(cluster);
        struct test_trainer *replacement =
            test_cluster_join(cluster, (struct test_join_options){0, 2, .resume = true});
        test_cluster_settle(cluster);
        assert_status(trainer_failure(cluster->trainers[0].core), CODE_ABORTED, "duplicate rank 0");
        assert_trainer_has(replacement, 1, 99);
        test_trainer_step(cluster, replacement);
        test_cluster_settle(cluster);
        assert_trainer_has(&cluster->trainers[1], 2, 97);
        test_cluster_free(cluster);
    }
}

static void a_different_model_is_refused_and_the_job_goes_on(void **state)
{
    (void)state;
    struct test_cluster *cluster = stepped_cluster(0);
    struct test_trainer *odd = test_cluster_join(
        cluster, (struct test_join_options){1, 2, .resume = true, .extra_elements = 9});
    test_cluster_settle(cluster);
    assert_status(trainer_failure(odd->core), CODE_INVALID,
                  "float32 [9] 'empty' on rank 1, but float32 [0] 'empty' on rank 0");
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_trainer_step(cluster, &cluster->trainers[1]);
    test_cluster_settle(cluster);
    assert_trainer_has(&cluster->trainers[1], 2, 98);
    test_cluster_free(cluster);
}

static void different_options_show_both_values(void **state)
{
    (void)state;
    struct test_cluster *cluster = stepped_cluster(0);
    struct status status;
    assert_true(optimizer_spec_set_option(&cluster->trainers[1].spec, 0, "lr", 0.25, &status));
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_trainer_step(cluster, &cluster->trainers[1]);
    test_cluster_settle(cluster);
    const char *both = "lr of group 0 is 0.25 on rank 1, but 1 on rank 0";
    assert_status(trainer_failure(cluster->trainers[1].core), CODE_INVALID, both);
    assert_status(trainer_failure(cluster->trainers[0].core), CODE_ABORTED, both);
    assert_job_has(cluster, 1, 99);
    test_cluster_free(cluster);
}

static void a_lost_shard_fails_its_jobs_by_name(void **state)
{
    (void)state;
    struct test_cluster *cluster = stepped_cluster(0);
    test_trainer_step(cluster, &cluster->trainers[0]);
    shard_free(cluster->shards[1]);
    cluster->shards[1] = NULL;
    test_cluster_pass_time(cluster, UINT64_C(3) * TEST_LEASE_MS);
    assert_status(trainer_failure(cluster->trainers[1].core), CODE_DATA_LOSS,
                  "shard 1 (s:2) was lost");
    struct test_trainer *late =
        test_cluster_join(cluster, (struct test_join_options){0, 2, .resume = true});
    test_cluster_settle(cluster);
    assert_status(trainer_failure(late->core), CODE_DATA_LOSS, "stepwell delete");
    test_cluster_free(cluster);
}

static void a_trainer_that_reaches_only_the_lead_cannot_stall_an_elastic_job(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 0);
    struct test_trainer *first =
        test_cluster_join(cluster, (struct test_join_options){0, 2, .min_trainers = 1});
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    cluster->shards_unreachable = true;
    struct test_trainer *stranded =
        test_cluster_join(cluster, (struct test_join_options){1, 2, .min_trainers = 1});
    test_cluster_settle(cluster);
    test_trainer_fill(first, 1);
    test_trainer_step(cluster, first);
    test_cluster_pass_time(cluster, UINT64_C(5) * TEST_LEASE_MS);
    assert_true(trainer_is_busy(first->core));
    test_cluster_pass_time(cluster, UINT64_C(2) * TEST_LEASE_MS);
    assert_status(trainer_failure(stranded->core), CODE_ABORTED, "could not reach a shard");
    assert_trainer_has(first, 1, 99);
    test_cluster_free(cluster);
}

static void push_weights(struct test_cluster *cluster, struct test_trainer *trainer, float weight)
{
    for (size_t tensor = 0; tensor < TEST_TENSOR_COUNT; tensor++)
        for (uint64_t i = 0; i < TEST_ELEMENTS[tensor]; i++)
            trainer->weights[tensor][i] = weight;
    struct status status;
    assert_true(trainer_assign(trainer->core, &trainer->arrays, cluster->now_ms, &status));
}

static struct test_trainer *join_elastic(struct test_cluster *cluster, uint32_t rank, bool shared)
{
    struct test_trainer *trainer = test_cluster_join(
        cluster, (struct test_join_options){rank, 2, shared, .resume = true, .min_trainers = 1});
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    test_trainer_fill(trainer, 1);
    return trainer;
}

/* Returns a job in which rank 1 has made a step alone, from 101 to 100, and rank 0 has just joined.
 */
static struct test_cluster *cluster_with_newcomer(uint64_t seed)
{
    struct test_cluster *cluster = test_cluster_new(2, seed);
    test_trainer_step(cluster, join_elastic(cluster, 1, seed & 1));
    test_cluster_settle(cluster);
    join_elastic(cluster, 0, seed & 2);
    return cluster;
}

static void a_newcomers_weights_are_declined_though_it_is_the_oldest_member(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_with_newcomer(0);
    struct test_trainer *established = &cluster->trainers[0];
    struct test_trainer *newcomer = &cluster->trainers[1];
    established->frozen = true;
    test_cluster_pass_time(cluster, UINT64_C(2) * TEST_LEASE_MS);
    established->frozen = false;
    test_trainer_step(cluster, established);
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    push_weights(cluster, newcomer, 7);
    test_cluster_settle(cluster);
    assert_true(trainer_result(newcomer->core)->declined);
    test_trainer_step(cluster, newcomer);
    test_cluster_settle(cluster);
    assert_trainer_has(established, 2, 99);
    test_cluster_free(cluster);
}

static void a_newcomers_weights_are_declined_while_the_others_sit_out(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_with_newcomer(0);
    struct status status;
    assert_true(trainer_sit_out(cluster->trainers[0].core, &cluster->trainers[0].arrays,
                                cluster->now_ms, &status));
    push_weights(cluster, &cluster->trainers[1], 7);
    test_cluster_settle(cluster);
    assert_trainer_has(&cluster->trainers[1], 1, 100);
    assert_job_has(cluster, 1, 100);
    test_cluster_free(cluster);
}

static void a_newcomers_weights_are_declined_though_the_others_push_theirs_too(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_with_newcomer(0);
    push_weights(cluster, &cluster->trainers[0], 7);
    push_weights(cluster, &cluster->trainers[1], 8);
    test_cluster_settle(cluster);
    assert_true(trainer_result(cluster->trainers[1].core)->declined);
    assert_trainer_has(&cluster->trainers[1], 1, 7);
    test_cluster_free(cluster);
}

static void a_newcomer_that_was_declined_prevails_over_the_next(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_with_newcomer(0);
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_settle(cluster);
    cluster->trainers[0].frozen = true;
    push_weights(cluster, &cluster->trainers[1], 7);
    test_cluster_settle(cluster);
    assert_true(trainer_result(cluster->trainers[1].core)->declined);
    test_trainer_kill(&cluster->trainers[0]);
    struct test_trainer *next = join_elastic(cluster, 1, false);
    test_cluster_settle(cluster);
    push_weights(cluster, next, 8);
    test_trainer_step(cluster, &cluster->trainers[1]);
    test_cluster_settle(cluster);
    assert_true(trainer_result(next->core)->declined);
    test_trainer_step(cluster, next);
    test_cluster_settle(cluster);
    assert_trainer_has(next, 2, 99);
    test_cluster_free(cluster);
}

static void a_newcomer_whose_step_meets_the_others_push_gets_their_weights(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 4; seed++) {
        struct test_cluster *cluster = cluster_with_newcomer(seed);
        struct test_trainer *established = &cluster->trainers[0];
        struct test_trainer *newcomer = &cluster->trainers[1];
        test_trainer_step(cluster, newcomer);
        push_weights(cluster, established, 7);
        test_cluster_settle(cluster);
        assert_status(&trainer_result(newcomer->core)->refusal, CODE_REJOINED, "replaced");
        assert_trainer_has(newcomer, 1, 7);

        /* The newcomer's training loop may go on to the push that follows a step. */
        push_weights(cluster, newcomer, 8);
        test_trainer_step(cluster, established);
        test_cluster_settle(cluster);
        test_trainer_step(cluster, newcomer);
        test_cluster_settle(cluster);
        assert_trainer_has(newcomer, 2, 6);
        test_cluster_free(cluster);
    }
}

/* This is the case after a restart, when the lead knows a busy trainer only by its lease renewals.
 */
static void a_busy_trainer_whose_connection_drops_gets_a_moment_to_call_again(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    Wire__RenewLease renewal = WIRE__RENEW_LEASE__INIT;
    renewal.member = 7;
    renewal.job = "job";
    struct link *renewals = test_cluster_call_lead(cluster, &METHOD_CONTROL, NULL);
    struct test_trainer *early =
        test_cluster_join(cluster, (struct test_join_options){.world_size = 2, .min_trainers = 1});
    for (int renewals_sent = 0; renewals_sent < 4; renewals_sent++) {
        frame_send(renewals, (struct round_id){0}, &renewal.base, NULL);
        test_cluster_pass_time(cluster, TEST_LEASE_MS / 2);
    }
    link_close(renewals, NULL);
    test_cluster_pass_time(cluster, 100);
    assert_true(trainer_is_busy(early->core));
    test_cluster_pass_time(cluster, 300);
    assert_trainer_has(early, 0, 100);
    test_cluster_free(cluster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trainer_killed_at_any_point_leaves_a_whole_step),
        cmocka_unit_test(a_frozen_trainer_is_named_when_its_lease_ends),
        cmocka_unit_test(a_frozen_elastic_trainer_returns_to_a_lead_that_nobody_would_restart),
        cmocka_unit_test(a_slow_trainer_is_waited_for_and_named_but_not_expelled),
        cmocka_unit_test(a_lead_that_was_itself_stopped_expels_nobody),
        cmocka_unit_test(trainers_that_are_all_stopped_together_stay_members),
        cmocka_unit_test(a_trainer_interrupted_at_any_point_is_left_with_the_jobs_step),
        cmocka_unit_test(resuming_a_job_that_is_not_there_says_so),
        cmocka_unit_test(a_tensor_that_the_job_never_received_is_neither_pulled_nor_stepped),
        cmocka_unit_test(a_timeout_names_the_missing_ranks),
        cmocka_unit_test(a_job_that_has_stepped_is_joined_only_to_resume),
        cmocka_unit_test(a_job_belongs_to_the_run_that_last_stepped_it),
        cmocka_unit_test(a_job_that_has_stepped_admits_at_once_and_only_its_steps_wait),
        cmocka_unit_test(a_survivors_comparison_needs_no_quorum_but_the_first_to_gather_waits),
        cmocka_unit_test(a_job_that_never_stepped_goes_with_its_trainers),
        cmocka_unit_test(a_new_trainer_takes_over_a_rank_in_the_middle_of_a_round),
        cmocka_unit_test(a_different_model_is_refused_and_the_job_goes_on),
        cmocka_unit_test(different_options_show_both_values),
        cmocka_unit_test(a_trainer_that_reaches_only_the_lead_cannot_stall_an_elastic_job),
        cmocka_unit_test(a_newcomers_weights_are_declined_though_it_is_the_oldest_member),
        cmocka_unit_test(a_newcomers_weights_are_declined_while_the_others_sit_out),
        cmocka_unit_test(a_newcomers_weights_are_declined_though_the_others_push_theirs_too),
        cmocka_unit_test(a_newcomer_that_was_declined_prevails_over_the_next),
        cmocka_unit_test(a_newcomer_whose_step_meets_the_others_push_gets_their_weights),
        cmocka_unit_test(a_busy_trainer_whose_connection_drops_gets_a_moment_to_call_again),
        cmocka_unit_test(a_lost_shard_fails_its_jobs_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
