/* Members whose calls differ: the words of the error, and what a newcomer may not decide. */
#include <math.h>

#include "tests/core/rig.h"

static struct rig *two_established_members(uint32_t world_size, uint32_t min_trainers)
{
    struct rig *rig = rig_new(2, 0);
    for (uint32_t rank = world_size - 2; rank < world_size; rank++)
        pupil_fill(
            rig_enrol(rig, (struct enrolment){rank, world_size, .min_trainers = min_trainers}), 6);
    rig_pass_time(rig, world_size > 2 ? RIG_LEASE_MS + 100 : 0);
    return rig;
}

/* It joins two veterans, as rank 0 of 3. */
static struct pupil *add_newcomer(struct rig *rig)
{
    struct pupil *pupil =
        rig_enrol(rig, (struct enrolment){0, 3, .resume = true, .min_trainers = 1});
    pupil_fill(pupil, 6);
    rig_settle(rig);
    return pupil;
}

static void step_all(struct rig *rig)
{
    for (size_t i = 0; i < rig->pupil_count; i++)
        if (rig->pupils[i].trainer)
            pupil_step(rig, &rig->pupils[i]);
    rig_settle(rig);
}

static void push_all_weights(struct rig *rig, struct pupil *pupil)
{
    struct status status;
    assert_true(trainer_assign(pupil->trainer, &pupil->arrays, rig->now_ms, &status));
}

/* Rank 1 is put out, rank 0 is told why, and the job is as it was. */
static void assert_mismatch(struct rig *rig, const char *words)
{
    rig_settle(rig);
    assert_status(trainer_failure(rig->pupils[1].trainer), CODE_INVALID, words);
    assert_status(trainer_failure(rig->pupils[0].trainer), CODE_ABORTED, words);
    rig_free(rig);
}

static void a_reduce_that_meets_another_call_names_both(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(2, 0);
    pupil_step(rig, &rig->pupils[0]);
    pupil_reduce(rig, &rig->pupils[1], RIG_ALL);
    assert_mismatch(rig, "rank 1 called reduce_gradients, but rank 0 called step; all ranks must "
                         "make the same calls with the same settings");
    rig = two_established_members(2, 0);
    pupil_reduce(rig, &rig->pupils[0], RIG_ALL);
    pupil_clip(rig, &rig->pupils[1], INFINITY, 2);
    assert_mismatch(rig, "rank 1 called clip_grad_norm, but rank 0 called reduce_gradients");
}

static void selections_that_differ_name_a_tensor(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(2, 0);
    pupil_reduce(rig, &rig->pupils[0], RIG_ALL);
    pupil_reduce(rig, &rig->pupils[1], RIG_LARGE);
    assert_mismatch(rig, "only one of ranks 1 and 0 reduces the gradient of 'odd'");
    rig = two_established_members(2, 0);
    pupil_edit(rig, &rig->pupils[0], RIG_LARGE, 1);
    pupil_edit(rig, &rig->pupils[1], RIG_LARGE | RIG_ODD, 1);
    assert_mismatch(rig, "only one of ranks 1 and 0 pushes the weights of 'odd'");
    rig = two_established_members(2, 0);
    pupil_edit(rig, &rig->pupils[0], RIG_LARGE, 1);
    push_all_weights(rig, &rig->pupils[1]);
    assert_mismatch(rig, "rank 1 called push_weights for all tensors, but rank 0 for a selection");
}

static void clips_that_differ_name_a_tensor_and_both_factors(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(2, 0);
    pupil_scale(&rig->pupils[0], RIG_ODD, 0.5);
    pupil_scale(&rig->pupils[1], RIG_ODD, 0.25);
    step_all(rig);
    assert_mismatch(rig,
                    "rank 1 clips the gradient of 'odd' by a factor of 0.25, but rank 0 by 0.5; "
                    "all ranks must clip the same tensors to the same max_norm, by the norm "
                    "of the mean gradient");
    rig = two_established_members(2, 0);
    pupil_clip_some(rig, &rig->pupils[0], RIG_LARGE, (6 + 1e-6) / 2);
    pupil_clip_some(rig, &rig->pupils[1], RIG_ODD, (6 + 1e-6) / 2);
    while (trainer_is_busy(rig->pupils[0].trainer))
        rig_turn(rig);
    pupil_step(rig, &rig->pupils[0]);
    rig_settle(rig);
    pupil_step(rig, &rig->pupils[1]);
    assert_mismatch(rig,
                    "rank 1 clips the gradient of 'large' by a factor of 1, but rank 0 by 0.5");
}

/* The oldest member has no gradient for the odd tensor, and leaves it out of its list. */
static void a_newcomers_factor_binds_no_established_member(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(3, 1);
    struct pupil *newcomer = add_newcomer(rig);
    rig->pupils[0].gradients[1] = NULL;
    pupil_scale(&rig->pupils[0], RIG_ALL & ~RIG_ODD, 0.5);
    pupil_scale(&rig->pupils[1], RIG_ALL, 0.5);
    pupil_scale(newcomer, RIG_ALL, 0.25);
    pupil_scale(newcomer, RIG_ALL, NAN);
    step_all(rig);
    for (size_t i = 0; i < 3; i++) {
        assert_null(trainer_failure(rig->pupils[i].trainer));
        assert_all(rig->pupils[i].weights[0], RIG_ELEMENTS[0], 98);
        assert_all(rig->pupils[i].weights[1], RIG_ELEMENTS[1], 99);
    }
    rig_free(rig);
}

static void a_newcomers_objection_fails_only_its_own_call(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(3, 1);
    struct pupil *newcomer = add_newcomer(rig);
    pupil_step(rig, &rig->pupils[0]);
    pupil_step(rig, &rig->pupils[1]);
    pupil_compare(rig, newcomer, "", "it has drifted");
    rig_settle(rig);
    assert_status(&trainer_outcome(newcomer->trainer)->refusal, CODE_INVALID, "it has drifted");
    pupil_step(rig, newcomer);
    rig_settle(rig);
    for (size_t i = 0; i < 3; i++)
        assert_pupil_holds(&rig->pupils[i], 1, 95);
    rig_free(rig);
}

static void a_newcomers_store_is_declined_while_a_established_member_works(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(3, 1);
    struct pupil *newcomer = add_newcomer(rig);
    pupil_store(rig, newcomer, RIG_ALL, 50);
    rig_settle(rig);
    assert_true(trainer_outcome(newcomer->trainer)->declined);
    assert_job_holds(rig, 0, 101);
    rig_free(rig);
}

static void a_newcomers_set_up_is_not_taken_for_the_others_edit(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(3, 1);
    struct pupil *newcomer = add_newcomer(rig);
    newcomer->weights[1][0] = 7;
    push_all_weights(rig, newcomer);
    pupil_edit(rig, &rig->pupils[0], RIG_LARGE, 50);
    pupil_edit(rig, &rig->pupils[1], RIG_LARGE, 50);
    rig_settle(rig);
    assert_true(trainer_outcome(newcomer->trainer)->declined);
    assert_all(newcomer->weights[0], RIG_ELEMENTS[0], 50);
    assert_all(newcomer->weights[1], RIG_ELEMENTS[1], 101);
    assert_job_holds(rig, 0, 50);
    rig_free(rig);
}

static void a_member_that_was_put_out_does_not_count_until_it_has_stepped_again(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(2, 1);
    rig->pupils[0].frozen = true;
    rig_pass_time(rig, 2 * RIG_LEASE_MS);
    rig->pupils[0].frozen = false;
    for (uint32_t counted = 1; counted <= 2; counted++) {
        rig_pass_time(rig, 200);
        pupil_compare(rig, &rig->pupils[0], "one", "");
        pupil_compare(rig, &rig->pupils[1], "other", "");
        rig_settle(rig);
        const Wire__Comparison *comparison = trainer_comparison(rig->pupils[0].trainer);
        assert_int_equal(comparison->n_ranks, counted);
        assert_int_equal(comparison->ranks[counted - 1], 1);
        step_all(rig);
    }
    rig_free(rig);
}

/* A newcomer's gradient is 12, so the mean is 8 with it and 6 without. */
static void a_newcomer_takes_part_in_a_reduce_until_that_is_confirmed(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(3, 1);
    pupil_reduce(rig, &rig->pupils[0], RIG_ALL);
    pupil_reduce(rig, &rig->pupils[1], RIG_ALL);
    while (trainer_trace(rig->pupils[1].trainer).phase != TRACE_COLLECTING)
        rig_turn(rig);
    struct pupil *newcomer = add_newcomer(rig);
    pupil_fill(newcomer, 12);
    pupil_reduce(rig, newcomer, RIG_ALL);
    rig_settle(rig);
    for (size_t i = 0; i < 3; i++) {
        assert_pupil_holds(&rig->pupils[i], 0, 101);
        assert_all(rig->pupils[i].room[0], RIG_ELEMENTS[0], 8);
    }
    rig_free(rig);
}

/* Rank 1 confirms a mean that it shared with rank 0, which has reduced alone since. */
static void members_that_hold_different_means_reduce_again(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(2, 1);
    struct pupil *first = &rig->pupils[0];
    struct pupil *second = &rig->pupils[1];
    pupil_fill(second, 10);
    pupil_reduce(rig, first, RIG_ALL);
    pupil_reduce(rig, second, RIG_ALL);
    while (trainer_trace(second->trainer).phase != TRACE_COLLECTING)
        rig_turn(rig);
    while (trainer_trace(second->trainer).phase == TRACE_COLLECTING)
        rig_turn(rig);
    second->frozen = true;
    rig_pass_time(rig, 2 * RIG_LEASE_MS);
    assert_all(first->room[0], RIG_ELEMENTS[0], 8);
    pupil_fill(first, 2);
    pupil_reduce(rig, first, RIG_ALL);
    while (trainer_trace(first->trainer).phase != TRACE_COLLECTING)
        rig_turn(rig);
    first->frozen = true;
    second->frozen = false;
    rig_pass_time(rig, 200);
    first->frozen = false;
    rig_settle(rig);
    assert_all(first->room[0], RIG_ELEMENTS[0], 6);
    assert_all(second->room[0], RIG_ELEMENTS[0], 6);
    rig_free(rig);
}

static void a_clip_that_an_objection_fails_leaves_the_gradients_free(void **state)
{
    (void)state;
    struct rig *rig = two_established_members(2, 0);
    pupil_clip(rig, &rig->pupils[0], 1, 2);
    pupil_compare(rig, &rig->pupils[1], "", "stop");
    rig_settle(rig);
    assert_status(&trainer_outcome(rig->pupils[0].trainer)->refusal, CODE_INVALID, "stop");
    rig->pupils[0].gradients[1] = NULL;
    step_all(rig);
    assert_all(rig->pupils[0].weights[0], RIG_ELEMENTS[0], 94);
    assert_all(rig->pupils[0].weights[1], RIG_ELEMENTS[1], 97);
    rig_free(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reduce_that_meets_another_call_names_both),
        cmocka_unit_test(selections_that_differ_name_a_tensor),
        cmocka_unit_test(clips_that_differ_name_a_tensor_and_both_factors),
        cmocka_unit_test(a_newcomers_factor_binds_no_established_member),
        cmocka_unit_test(a_newcomers_objection_fails_only_its_own_call),
        cmocka_unit_test(a_newcomers_store_is_declined_while_a_established_member_works),
        cmocka_unit_test(a_newcomers_set_up_is_not_taken_for_the_others_edit),
        cmocka_unit_test(a_member_that_was_put_out_does_not_count_until_it_has_stepped_again),
        cmocka_unit_test(a_newcomer_takes_part_in_a_reduce_until_that_is_confirmed),
        cmocka_unit_test(members_that_hold_different_means_reduce_again),
        cmocka_unit_test(a_clip_that_an_objection_fails_leaves_the_gradients_free),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
