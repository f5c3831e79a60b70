/* Plants illegal states in a trainer, and checks that each one trips the invariant that forbids it,
 * and that the trainer then changes nothing in the job. */
#include "client/core/invariants.h"
#include "client/core/trainer_state.h"
#include "tests/core/test_cluster.h"

/* Joins two trainers, and makes one step. Trainers that give a `place` form a team. */
static struct test_cluster *start_job(const char *place)
{
    struct test_cluster *cluster = test_cluster_new(2, 1);
    for (uint32_t rank = 0; rank < 2; rank++) {
        struct test_join_options options = {.rank = rank, .world_size = 2, .place = place};
        test_trainer_fill(test_cluster_join(cluster, options), 1);
    }
    test_cluster_settle(cluster);
    for (size_t i = 0; i < 2; i++)
        test_trainer_step(cluster, &cluster->trainers[i]);
    test_cluster_settle(cluster);
    assert_trainer_has(&cluster->trainers[0], 1, 99);
    return cluster;
}

/* Asserts that rank 0 has failed for the `invariant`, and the job is as start_job() left it. */
static void assert_failed_for(struct test_cluster *cluster, const char *invariant)
{
    struct test_trainer *trainer = &cluster->trainers[0];
    const struct status *failure = trainer_failure(trainer->core);
    assert_non_null(failure);
    assert_int_equal(failure->code, CODE_INTERNAL);
    assert_contains(failure->message, invariant);
    test_cluster_settle(cluster);
    assert_all_equal(trainer->weights[0], TEST_ELEMENTS[0], 99);
    assert_job_has(cluster, 1, 99);
}

static void plant_stray_collection(struct trainer *trainer)
{
    trainer->channels[1].phase = SHARD_CHANNEL_COLLECTING;
}

static void plant_stray_early_push(struct trainer *trainer)
{
    trainer->channels[0].phase = SHARD_CHANNEL_PUSHING_EARLY;
}

static void plant_channel_without_transport(struct trainer *trainer)
{
    trainer->channels[0].phase = SHARD_CHANNEL_AWAITING_OFFER;
}

static void plant_overrun(struct trainer *trainer)
{
    trainer->channels[0].next = trainer->channels[0].layout->bucket_count + 1;
}

static void plant_void_early_push(struct trainer *trainer)
{
    trainer->early_push.state = EARLY_PUSH_UNVERIFIED;
    trainer->push_is_void = true;
}

static void plant_phantom_clip(struct trainer *trainer)
{
    trainer->clips.applied = 1;
}

static void plant_unnamed_team(struct trainer *trainer)
{
    trainer->team_id = 0;
}

static void plant_stray_all_gather(struct trainer *trainer)
{
    team_all_gather(trainer->team);
}

static void an_illegal_state_between_calls_ends_the_trainer_at_its_next_poll(void **state)
{
    (void)state;
    static const struct {
        void (*plant)(struct trainer *trainer);
        const char *place;
        const char *invariant;
    } cases[] = {
        {plant_stray_collection, NULL, "a channel writes the caller's memory only while"},
        {plant_stray_early_push, NULL, "a channel pushes early only as part of an early push"},
        {plant_channel_without_transport, NULL, "every channel has a transport"},
        {plant_overrun, NULL, "a channel stays within its shard's buckets"},
        {plant_void_early_push, NULL, "an early push stops when it is taken back"},
        {plant_phantom_clip, NULL, "every applied clip is one of the step's clips"},
        {plant_unnamed_team, "a", "a team is one that the lead has named"},
        {plant_stray_all_gather, "a", "a team finishes its all-gather before the call returns"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct test_cluster *cluster = start_job(cases[i].place);
        struct trainer *trainer = cluster->trainers[0].core;
        assert_null(trainer_broken_invariant(trainer));
        cases[i].plant(trainer);
        trainer_poll(trainer, cluster->now_ms);
        assert_failed_for(cluster, cases[i].invariant);
        test_cluster_free(cluster);
    }
}

static void a_step_on_an_unverified_early_push_is_not_applied(void **state)
{
    (void)state;
    struct test_cluster *cluster = start_job(NULL);
    struct trainer *trainer = cluster->trainers[0].core;
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_settle(cluster);
    assert_int_equal(trainer->phase, PHASE_PUSHING);

    trainer->early_push.state = EARLY_PUSH_UNVERIFIED;
    test_cluster_settle(cluster);
    assert_failed_for(cluster, "an early push is verified before the lead is asked to use it");

    /* The other member's step is aborted, with the same reason. */
    test_trainer_step(cluster, &cluster->trainers[1]);
    test_cluster_settle(cluster);
    const struct status *failure = trainer_failure(cluster->trainers[1].core);
    assert_non_null(failure);
    assert_contains(failure->message, "an early push is verified");
    test_cluster_free(cluster);
}

static void an_illegal_move_is_not_made_and_nothing_more_is_pushed(void **state)
{
    (void)state;
    struct test_cluster *cluster = start_job(NULL);
    struct trainer *trainer = cluster->trainers[0].core;
    test_trainer_step(cluster, &cluster->trainers[1]);
    test_cluster_settle(cluster);

    /* Rank 0's push is all that the step still needs. */
    test_trainer_step(cluster, &cluster->trainers[0]);
    trainer_set_phase(trainer, PHASE_ALL_GATHERING);
    assert_int_equal(trainer->phase, PHASE_STARTING);
    test_cluster_settle(cluster);
    assert_failed_for(cluster, "a trainer never goes from starting to all-gathering");
    test_cluster_free(cluster);
}

static void a_trainer_that_has_ended_stays_ended(void **state)
{
    (void)state;
    struct test_cluster *cluster = start_job(NULL);
    struct trainer *trainer = cluster->trainers[0].core;
    plant_phantom_clip(trainer);
    test_cluster_settle(cluster);

    test_trainer_store(cluster, &cluster->trainers[0], ODD_TENSOR, 7);
    test_cluster_settle(cluster);
    assert_false(trainer_is_busy(trainer));
    assert_failed_for(cluster, "every applied clip is one of the step's clips");
    test_cluster_free(cluster);
}

static void the_quiet_poll_checks_the_invariants_too(void **state)
{
    (void)state;
    struct test_cluster *cluster = start_job(NULL);
    struct trainer *trainer = cluster->trainers[0].core;
    plant_void_early_push(trainer);
    trainer_poll_quietly(trainer, cluster->now_ms);
    assert_failed_for(cluster, "an early push stops when it is taken back");
    test_cluster_free(cluster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_illegal_state_between_calls_ends_the_trainer_at_its_next_poll),
        cmocka_unit_test(a_step_on_an_unverified_early_push_is_not_applied),
        cmocka_unit_test(an_illegal_move_is_not_made_and_nothing_more_is_pushed),
        cmocka_unit_test(a_trainer_that_has_ended_stays_ended),
        cmocka_unit_test(the_quiet_poll_checks_the_invariants_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
