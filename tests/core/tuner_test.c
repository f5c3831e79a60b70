/* Tests of the tuner, against steps whose length is a known function of its settings. */
#include "server/lead/job/tuner.h"

#include "tests/check.h"

typedef uint64_t cost_function(struct tuning tuning, uint64_t step);

static struct tuning tune_until_settled(enum distance distance, struct tuner_setup setup,
                                        cost_function *cost)
{
    struct tuner tuner = {0};
    setup.autotune = true;
    assert_true(tuner_note_distance(&tuner, &setup, "job", distance));
    assert_false(tuner_note_distance(&tuner, &setup, "job", distance));
    uint64_t now_ms = 1;
    for (uint64_t step = 0; !tuner.settled; step++) {
        assert_in_range(step, 0, 50);
        if (setup.fusion_bytes)
            assert_int_equal(tuner.current.fusion_bytes, setup.fusion_bytes);
        now_ms += cost(tuner.current, step);
        tuner_count_step(&tuner, step, now_ms);
    }
    assert_false(tuner_count_step(&tuner, 100, now_ms + 1000));
    return tuner.current;
}

static uint64_t busy_processor(struct tuning tuning, uint64_t step)
{
    (void)step;
    return 100U + 20U * tuning.early_weights + 20U * tuning.early_push +
           (8U << 20) / tuning.fusion_bytes;
}

static void an_overlap_that_costs_time_is_switched_off_and_messages_grow(void **state)
{
    (void)state;
    struct tuning kept =
        tune_until_settled(DISTANCE_NETWORK, (struct tuner_setup){0}, busy_processor);
    assert_false(kept.early_weights || kept.early_push);
    assert_int_equal(kept.fusion_bytes, 2 << 20);
}

static void what_the_user_has_fixed_stays(void **state)
{
    (void)state;
    struct tuner_setup setup = {.fusion_bytes = 64 << 10, .early = EARLY_PUSH};
    struct tuning kept = tune_until_settled(DISTANCE_NETWORK, setup, busy_processor);
    assert_true(kept.early_push && !kept.early_weights);
}

static void without_autotune_the_settings_never_change(void **state)
{
    (void)state;
    struct tuner tuner = {0};
    struct tuner_setup setup = {0};
    assert_true(tuner_note_distance(&tuner, &setup, "job", DISTANCE_NETWORK));
    for (uint64_t step = 0; step < 50; step++)
        assert_false(tuner_count_step(&tuner, step, 1000 * step));
    assert_true(tuner.current.early_weights && tuner.current.early_push);
}

static uint64_t slow_link(struct tuning tuning, uint64_t step)
{
    (void)step;
    return tuning.early_weights ? 110 : 200;
}

static void an_overlap_that_pays_is_switched_on(void **state)
{
    (void)state;
    struct tuning kept = tune_until_settled(DISTANCE_LOOPBACK, (struct tuner_setup){0}, slow_link);
    assert_true(kept.early_weights && !kept.early_push);
}

static void overlaps_are_still_tried_when_the_user_has_fixed_a_small_message_size(void **state)
{
    (void)state;
    struct tuner_setup setup = {.fusion_bytes = 64 << 10};
    assert_true(tune_until_settled(DISTANCE_LOOPBACK, setup, slow_link).early_weights);
}

static uint64_t slow_start_and_a_pause(struct tuning tuning, uint64_t step)
{
    if (step < 6)
        return 500;
    if (step == 12)
        return 60000;
    return tuning.early_weights ? 100 : 110;
}

static void neither_a_slow_start_nor_a_pause_passes_for_a_gain(void **state)
{
    (void)state;
    assert_true(
        tune_until_settled(DISTANCE_NETWORK, (struct tuner_setup){0}, slow_start_and_a_pause)
            .early_weights);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_overlap_that_costs_time_is_switched_off_and_messages_grow),
        cmocka_unit_test(what_the_user_has_fixed_stays),
        cmocka_unit_test(without_autotune_the_settings_never_change),
        cmocka_unit_test(an_overlap_that_pays_is_switched_on),
        cmocka_unit_test(overlaps_are_still_tried_when_the_user_has_fixed_a_small_message_size),
        cmocka_unit_test(neither_a_slow_start_nor_a_pause_passes_for_a_gain),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
