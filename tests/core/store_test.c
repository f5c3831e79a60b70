/* What a store waits for, and what it leaves alone. */
#include "tests/core/rig.h"

static struct rig *begin_step_of_two(unsigned shared)
{
    struct rig *rig = rig_new(2, shared);
    rig_enrol_all(rig, 2, shared);
    for (size_t rank = 0; rank < 2; rank++) {
        pupil_fill(&rig->pupils[rank], 1);
        pupil_step(rig, &rig->pupils[rank]);
    }
    while (!trainer_has_weights(rig->pupils[1].trainer, 0))
        rig_turn(rig);
    rig->pupils[1].frozen = true;
    rig_settle(rig);
    assert_true(trainer_is_busy(rig->pupils[1].trainer));
    return rig;
}

static void a_store_names_the_member_that_it_waits_for(void **state)
{
    (void)state;
    struct rig *rig = begin_step_of_two(0);
    pupil_store(rig, &rig->pupils[0], RIG_ALL, 50);
    rig_settle(rig);
    struct message *message = rig_status(rig);
    assert_string_equal(((const Wire__GetStatusResponse *)message->body)->jobs[0]->waiting_for,
                        "rank 1 to receive the job's weights, ahead of a store");
    message_free(message);
    assert_job_holds(rig, 1, 99);
    rig->pupils[1].frozen = false;
    rig_settle(rig);
    assert_pupil_holds(&rig->pupils[1], 1, 99);
    assert_job_holds(rig, 1, 50);
    rig_free(rig);
}

static void weights_that_are_collected_quietly_let_a_store_go_on(void **state)
{
    (void)state;
    struct rig *rig = begin_step_of_two(0);
    pupil_store(rig, &rig->pupils[0], RIG_ALL, 50);
    while (trainer_has_quiet_work(rig->pupils[1].trainer)) {
        trainer_poll_quietly(rig->pupils[1].trainer, rig->now_ms);
        rig_turn(rig);
    }
    rig_settle(rig);
    assert_pupil_holds(&rig->pupils[0], 1, 50);
    rig->pupils[1].frozen = false;
    rig_settle(rig);
    assert_pupil_holds(&rig->pupils[1], 1, 99);
    rig_free(rig);
}

/* It may be at a barrier, waiting for the rank that stores. */
static void a_member_that_leaves_its_step_unfinished_delays_a_store_by_half_a_lease(void **state)
{
    (void)state;
    struct rig *rig = begin_step_of_two(3);
    pupil_store(rig, &rig->pupils[0], RIG_ALL, 50);
    rig_pass_time(rig, RIG_LEASE_MS / 2);
    assert_pupil_holds(&rig->pupils[0], 1, 50);
    rig->pupils[1].frozen = false;
    rig_settle(rig);
    assert_pupil_holds(&rig->pupils[1], 1, 99);
    rig_free(rig);
}

/* The odd tensor's momentum is 1 after the first step, and so 1.5 after the second. */
static void a_dropped_tensor_keeps_its_moments(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 0);
    struct pupil *pupil = &rig->pupils[0];
    struct status status;
    rig_enrol_all(rig, 1, 0);
    assert_true(optimizer_spec_set_option(&pupil->spec, 0, "momentum", 0.5, &status));
    pupil_fill(pupil, 1);
    pupil_step(rig, pupil);
    rig_settle(rig);
    struct arrays none = pupil->arrays;
    none.selected = (const bool[RIG_TENSORS]){false};
    struct store_request request = {.dropped = (const bool[RIG_TENSORS]){false, true}};
    assert_true(trainer_store(pupil->trainer, &none, &request, rig->now_ms, &status));
    rig_settle(rig);
    pupil_store(rig, pupil, RIG_ODD, 99);
    rig_settle(rig);
    pupil_step(rig, pupil);
    rig_settle(rig);
    assert_pupil_holds(pupil, 2, 97.5F);
    rig_free(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_store_names_the_member_that_it_waits_for),
        cmocka_unit_test(weights_that_are_collected_quietly_let_a_store_go_on),
        cmocka_unit_test(a_member_that_leaves_its_step_unfinished_delays_a_store_by_half_a_lease),
        cmocka_unit_test(a_dropped_tensor_keeps_its_moments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
