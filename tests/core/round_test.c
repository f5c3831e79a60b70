/* Rounds: what is summed, in which order, and what each verdict does. */
#include <math.h>
#include <stdlib.h>

#include "tests/core/rig.h"

static void step_all(struct rig *rig)
{
    for (size_t i = 0; i < rig->pupil_count; i++)
        pupil_step(rig, &rig->pupils[i]);
    rig_settle(rig);
}

static void clip_all(struct rig *rig, double max_norm, double norm_type)
{
    for (size_t i = 0; i < rig->pupil_count; i++)
        pupil_clip(rig, &rig->pupils[i], max_norm, norm_type);
    rig_settle(rig);
}

/* Magnitudes far apart, so that any other order of adding gives other bits. Some are absent. */
static void draw_gradients(struct pupil *pupil, uint64_t *random)
{
    for (size_t i = 0; i < RIG_TENSORS; i++) {
        pupil->gradients[i] = next_random(random) % 4 ? pupil->storage[i] : NULL;
        for (uint64_t k = 0; k < RIG_ELEMENTS[i]; k++) {
            uint64_t bits = next_random(random);
            pupil->storage[i][k] = (float)(int16_t)bits / (float)(1 << (bits >> 60)) / 3;
        }
    }
}

static void assert_serial_step(const struct rig *rig, size_t tensor, float *expected)
{
    for (uint64_t k = 0; k < RIG_ELEMENTS[tensor]; k++) {
        float sum = 0;
        for (size_t rank = 0; rank < rig->pupil_count; rank++)
            if (rig->pupils[rank].gradients[tensor])
                sum += rig->pupils[rank].storage[tensor][k];
        expected[k] -= sum / (float)rig->pupil_count;
    }
    for (size_t rank = 0; rank < rig->pupil_count; rank++)
        assert_true(memcmp(rig->pupils[rank].weights[tensor], expected,
                           RIG_ELEMENTS[tensor] * sizeof(float)) == 0);
}

static void any_mix_of_transports_and_arrivals_sums_in_rank_order(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 16; shared++) {
        struct rig *rig = rig_new(1 + shared % RIG_SHARDS, shared);
        rig_enrol_all(rig, 4, shared);
        float *expected[RIG_TENSORS];
        for (size_t i = 0; i < RIG_TENSORS; i++) {
            expected[i] = calloc(RIG_ELEMENTS[i] + 1, sizeof(float));
            memcpy(expected[i], rig->pupils[0].weights[i], RIG_ELEMENTS[i] * sizeof(float));
        }
        for (int step = 0; step < 2; step++) {
            for (size_t rank = 4; rank-- > 0;) {
                draw_gradients(&rig->pupils[rank], &rig->random);
                pupil_step(rig, &rig->pupils[rank]);
                if (step == 0)
                    rig_settle(rig);
            }
            rig_settle(rig);
            for (size_t i = 0; i < RIG_TENSORS; i++)
                assert_serial_step(rig, i, expected[i]);
        }
        for (size_t i = 0; i < RIG_TENSORS; i++)
            free(expected[i]);
        rig_free(rig);
    }
}

static void one_bad_value_skips_the_step_on_every_shard(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 4; shared++) {
        struct rig *rig = rig_new(3, shared);
        rig_enrol_all(rig, 2, shared);
        pupil_fill(&rig->pupils[0], 1);
        pupil_fill(&rig->pupils[1], 3);
        rig->pupils[1].storage[1][1030] = NAN;
        step_all(rig);
        assert_pupil_holds(&rig->pupils[0], 1, 100);
        assert_false(trainer_outcome(rig->pupils[0].trainer)->applied);
        assert_contains(rig->log, "step 0 is skipped: rank 1 sent a gradient that is not finite");
        assert_job_holds(rig, 1, 100);

        pupil_fill(&rig->pupils[1], 3);
        step_all(rig);
        assert_pupil_holds(&rig->pupils[1], 2, 98);
        rig_free(rig);
    }
}

static void a_hundred_skips_in_a_row_are_an_error(void **state)
{
    (void)state;
    struct rig *rig = rig_new(1, 1);
    rig_enrol_all(rig, 1, 0);
    rig->pupils[0].gradients[0] = NULL;
    pupil_fill(&rig->pupils[0], INFINITY);
    for (int i = 0; i < 100; i++) {
        assert_null(trainer_failure(rig->pupils[0].trainer));
        step_all(rig);
    }
    assert_status(trainer_failure(rig->pupils[0].trainer), CODE_INVALID, "100 steps in a row");
    rig_free(rig);
}

static void clips_compound_and_the_step_takes_the_latest_options(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 2);
    rig_enrol_all(rig, 2, 1);
    pupil_fill(&rig->pupils[0], 0x1p40F);
    pupil_fill(&rig->pupils[1], 0x3p40F);
    clip_all(rig, 0x1p40, INFINITY);
    assert_true(trainer_outcome(rig->pupils[1].trainer)->norm == 0x2p40);
    clip_all(rig, 301032 * 0x1p39, 1);
    assert_true(trainer_outcome(rig->pupils[1].trainer)->norm == 301032 * 0x1p40);
    struct status status;
    for (size_t rank = 0; rank < 2; rank++)
        assert_true(optimizer_spec_set_option(&rig->pupils[rank].spec, 0, "lr", 0x1p-37, &status));
    step_all(rig);
    assert_pupil_holds(&rig->pupils[0], 1, 96);
    rig_free(rig);
}

static void a_discarded_push_leaves_no_trace(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 4; shared++) {
        struct rig *rig = rig_new(2, shared);
        rig_enrol_all(rig, 2, shared);
        pupil_fill(&rig->pupils[0], NAN);
        clip_all(rig, 1, 2);
        assert_true(isnan(trainer_outcome(rig->pupils[1].trainer)->norm));
        for (size_t rank = 0; rank < 2; rank++) {
            trainer_discard(rig->pupils[rank].trainer);
            pupil_fill(&rig->pupils[rank], 5);
            pupil_step(rig, &rig->pupils[rank]);
            if (shared % 2)
                rig_settle(rig);
        }
        rig_settle(rig);
        assert_pupil_holds(&rig->pupils[1], 1, 95);
        rig_free(rig);
    }
}

static void a_read_in_the_middle_of_an_update_is_of_one_step(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 3);
    rig_enrol_all(rig, 1, 1);
    struct pupil *pupil = &rig->pupils[0];
    pupil_fill(pupil, 1);
    pupil_step(rig, pupil);
    for (int turn = 0; trainer_outcome(pupil->trainer)->step_count == 0; turn++) {
        assert_true(turn < 1000);
        rig_turn(rig);
    }
    shard_poll(rig->shards[0], rig->now_ms);
    assert_job_holds(rig, 1, 99);
    rig_free(rig);
}

static void pushed_weights_are_the_lowest_ranks_and_count_as_no_step(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 4);
    rig_enrol_all(rig, 2, 2);
    struct status status;
    for (size_t rank = 0; rank < 2; rank++) {
        struct pupil *pupil = &rig->pupils[rank];
        pupil_fill(pupil, 7 + (float)rank);
        for (size_t i = 0; i < RIG_TENSORS; i++)
            memcpy(pupil->weights[i], pupil->storage[i], RIG_ELEMENTS[i] * sizeof(float));
        assert_true(trainer_assign(pupil->trainer, &pupil->arrays, rig->now_ms, &status));
    }
    rig_settle(rig);
    assert_pupil_holds(&rig->pupils[1], 0, 7);
    assert_job_holds(rig, 0, 7);
    rig_free(rig);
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
