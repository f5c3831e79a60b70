/* Teams, and jobs that go on without a lost trainer. */
#include <math.h>
#include <stdlib.h>

#include "client/core/reduce_layout.h"
#include "common/base/bits.h"
#include "tests/core/rig.h"

/* Ranks 0 to 2 are co-located; rank 3 is elsewhere. Rank r's gradient is 12(r + 1). */
static void enrol(struct rig *rig, uint32_t world_size, uint32_t min_trainers, unsigned shared)
{
    for (uint32_t rank = 0; rank < world_size; rank++) {
        struct pupil *pupil = rig_enrol(
            rig, (struct enrolment){rank, world_size, .shared = shared >> rank & 1,
                                    .min_trainers = min_trainers, .place = rank < 3 ? "a" : "b"});
        pupil_fill(pupil, 12 * (float)(rank + 1));
    }
}

static void begin_steps(struct rig *rig)
{
    for (size_t i = 0; i < rig->pupil_count; i++)
        if (rig->pupils[i].trainer)
            pupil_step(rig, &rig->pupils[i]);
}

static void step_all(struct rig *rig)
{
    begin_steps(rig);
    rig_settle(rig);
}

static void assert_all_hold(const struct rig *rig, uint64_t step_count, float weight)
{
    for (size_t i = 0; i < rig->pupil_count; i++)
        if (rig->pupils[i].trainer)
            assert_pupil_holds(&rig->pupils[i], step_count, weight);
}

static void assert_teamed(struct rig *rig, size_t index, uint32_t ranks, const char *reason)
{
    struct message *message = rig_status(rig);
    const Wire__TrainerStatus *trainer =
        ((const Wire__GetStatusResponse *)message->body)->jobs[0]->trainers[index];
    assert_int_equal(trainer->nccl_ranks, ranks);
    assert_contains(trainer->nccl_reason, reason);
    message_free(message);
}

static void a_team_and_an_outsider_step_on_the_mean_of_all(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 16; shared += 3) {
        struct rig *rig = rig_new(1 + shared % RIG_SHARDS, shared);
        enrol(rig, 4, 0, shared);
        rig_settle(rig);
        assert_teamed(rig, 2, 3, "");
        assert_teamed(rig, 3, 0, "no other trainer");
        step_all(rig);
        assert_all_hold(rig, 1, 70);

        for (size_t i = 0; i < RIG_TENSORS; i++)
            rig->pupils[1].gradients[i] = NULL;
        for (size_t rank = 0; rank < 4; rank++)
            pupil_clip(rig, &rig->pupils[rank], INFINITY, INFINITY);
        rig_settle(rig);
        assert_true(trainer_outcome(rig->pupils[0].trainer)->norm == 24);
        step_all(rig);
        assert_all_hold(rig, 2, 46);
        assert_teamed(rig, 0, 3, "");
        rig_free(rig);
    }
}

static void every_element_comes_back_to_its_own_place(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 1);
    enrol(rig, 2, 0, 1);
    rig_settle(rig);
    for (size_t i = 0; i < RIG_TENSORS; i++) {
        for (uint64_t k = 0; k < RIG_ELEMENTS[i]; k++) {
            rig->pupils[0].storage[i][k] = (float)(k + i);
            rig->pupils[1].storage[i][k] = (float)(3 * (k + i));
        }
    }
    step_all(rig);
    for (size_t rank = 0; rank < 2; rank++)
        for (size_t i = 0; i < RIG_TENSORS; i++)
            for (uint64_t k = 0; k < RIG_ELEMENTS[i]; k++)
                assert_true(rig->pupils[rank].weights[i][k] == 100 - (float)(2 * (k + i)));
    rig_free(rig);
}

static void the_sender_of_a_bad_value_is_named_and_not_its_carrier(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 8; shared += 7) {
        struct rig *rig = rig_new(2, shared);
        enrol(rig, 3, 0, shared);
        rig_settle(rig);
        pupil_fill(&rig->pupils[1], NAN);
        step_all(rig);
        assert_contains(rig->log, "step 0 is skipped: rank 1 sent");
        for (size_t rank = 0; rank < 3; rank++)
            pupil_fill(&rig->pupils[rank], 2e35F);
        step_all(rig);
        assert_contains(rig->log, "step 1 is skipped: the gradients' sum is not finite");
        assert_all_hold(rig, 2, 100);
        rig_free(rig);
    }
}

static void a_failure_at_any_call_costs_no_step(void **state)
{
    (void)state;
    for (uint64_t call = 1;; call++) {
        struct rig *rig = rig_new(2, call);
        enrol(rig, 3, 0, call % 8);
        struct relay *relay = &rig->relays[call % 3];
        relay->failing_call = call;
        rig_settle(rig);
        step_all(rig);
        assert_all_hold(rig, 1, 76);
        bool fired = relay->calls >= call;
        if (fired)
            assert_teamed(rig, 0, 0, "the relay failed");
        step_all(rig);
        assert_all_hold(rig, 2, 52);
        rig_free(rig);
        if (!fired) {
            assert_true(call > 8);
            return;
        }
    }
}

static void survivors_go_on_whenever_a_teammate_dies(void **state)
{
    (void)state;
    unsigned outcomes = 0;
    for (uint64_t turns = 0; turns < 90; turns++) {
        struct rig *rig = rig_new(2, turns);
        enrol(rig, 3, 2, turns % 8);
        rig_settle(rig);
        begin_steps(rig);
        for (uint64_t turn = 0; turn < turns; turn++)
            rig_turn(rig);
        size_t victim = turns % 3;
        pupil_kill(&rig->pupils[victim]);
        /* A team is busy for as long as it waits, so nothing settles until the lead has given up.
         */
        for (uint64_t end_ms = rig->now_ms + RIG_LEASE_MS / 2; rig->now_ms < end_ms;
             rig->now_ms += 10)
            rig_turn(rig);
        rig_settle(rig);
        bool counted = trainer_outcome(rig->pupils[(victim + 1) % 3].trainer)->rank_count == 3;
        float without = 30 - 6 * (float)victim;
        float weight = 100 - (counted ? 24 : without);
        assert_all_hold(rig, 1, weight);
        step_all(rig);
        assert_all_hold(rig, 2, weight - without);
        assert_teamed(rig, 0, 2, "");
        outcomes |= 1U << counted;
        rig_free(rig);
    }
    assert_int_equal(outcomes, 3);
}

static void below_the_minimum_a_job_pauses_until_a_newcomer_arrives(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 0);
    enrol(rig, 2, 2, 1);
    rig_settle(rig);
    step_all(rig);
    pupil_kill(&rig->pupils[1]);
    begin_steps(rig);
    rig_pass_time(rig, 31000);
    assert_contains(rig->log, "for rank 1 to join (it has 1, and min_trainers is 2)");

    struct pupil *newcomer =
        rig_enrol(rig, (struct enrolment){1, 2, .resume = true, .min_trainers = 2, .place = "a"});
    rig_settle(rig);
    assert_pupil_holds(newcomer, 1, 82);
    pupil_step(rig, newcomer);
    rig_settle(rig);
    assert_all_hold(rig, 2, 76);
    rig_free(rig);
}

static void a_newcomer_can_clip_after_the_others_have(void **state)
{
    (void)state;
    for (uint32_t rank = 0; rank < 2; rank++) {
        struct rig *rig = rig_new(2, rank);
        struct enrolment enrolment = {1 - rank, 2, .resume = true, .min_trainers = 1, .place = "a"};
        struct pupil *first = rig_enrol(rig, enrolment);
        rig_pass_time(rig, RIG_LEASE_MS + 100);
        pupil_fill(first, 6);
        pupil_clip(rig, first, INFINITY, INFINITY);
        rig_settle(rig);
        enrolment.rank = rank;
        struct pupil *newcomer = rig_enrol(rig, enrolment);
        pupil_step(rig, first);
        lead_poll(rig->lead, rig->now_ms);
        rig_settle(rig);
        pupil_fill(newcomer, 2);
        pupil_clip(rig, newcomer, INFINITY, INFINITY);
        rig_settle(rig);
        assert_true(trainer_outcome(newcomer->trainer)->norm == 4);
        pupil_step(rig, newcomer);
        rig_settle(rig);
        assert_all_hold(rig, 1, 97 - (float)rank);
        rig_free(rig);
    }
}

static void teammates_each_get_the_whole_mean_and_then_step_as_a_team(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 16; shared += 5) {
        struct rig *rig = rig_new(1 + shared % 3, shared);
        enrol(rig, 4, 0, shared);
        rig_settle(rig);
        for (size_t rank = 0; rank < 4; rank++)
            pupil_reduce(rig, &rig->pupils[rank], RIG_ALL);
        rig_settle(rig);
        assert_all_hold(rig, 0, 100);
        for (size_t rank = 0; rank < 4; rank++) {
            for (size_t i = 0; i < RIG_TENSORS; i++)
                assert_all(rig->pupils[rank].room[i], RIG_ELEMENTS[i], 30);
            pupil_fill(&rig->pupils[rank], 30);
        }
        step_all(rig);
        assert_all_hold(rig, 1, 70);
        assert_teamed(rig, 0, 3, "");
        rig_free(rig);
    }
}

static void a_teammate_stores_at_any_point_of_the_others_next_step(void **state)
{
    (void)state;
    for (uint64_t turns = 0; turns < 4; turns++) {
        struct rig *rig = rig_new(2, turns);
        enrol(rig, 3, 0, (unsigned)turns * 2);
        rig_settle(rig);
        step_all(rig);
        pupil_step(rig, &rig->pupils[0]);
        pupil_step(rig, &rig->pupils[2]);
        for (uint64_t turn = 0; turn < turns; turn++)
            rig_turn(rig);
        pupil_store(rig, &rig->pupils[1], RIG_ALL, 50);
        rig_settle(rig);
        assert_pupil_holds(&rig->pupils[1], 1, 50);
        assert_job_holds(rig, 1, 50);
        assert_all(rig->pupils[0].weights[0], RIG_ELEMENTS[0], 76);
        pupil_step(rig, &rig->pupils[1]);
        rig_settle(rig);
        assert_all_hold(rig, 2, 26);
        assert_teamed(rig, 0, 3, "");
        rig_free(rig);
    }
}

static void a_store_and_a_joining_teammate_do_not_wait_for_each_other(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 0);
    struct enrolment enrolment = {0, 2, .resume = true, .min_trainers = 1, .place = "a"};
    struct pupil *first = rig_enrol(rig, enrolment);
    rig_pass_time(rig, RIG_LEASE_MS + 100);
    enrolment.rank = 1;
    struct pupil *newcomer = rig_enrol(rig, enrolment);
    lead_poll(rig->lead, rig->now_ms);
    pupil_store(rig, first, RIG_ALL, 50);
    rig_settle(rig);
    assert_pupil_holds(newcomer, 0, 100);
    assert_job_holds(rig, 0, 50);
    step_all(rig);
    assert_all_hold(rig, 1, 50);
    assert_teamed(rig, 1, 2, "");
    rig_free(rig);
}

static void teammates_compare_while_another_waits_for_the_plan(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 0);
    enrol(rig, 3, 0, 5);
    rig_settle(rig);
    pupil_compare(rig, &rig->pupils[0], "one", "");
    pupil_step(rig, &rig->pupils[1]);
    pupil_compare(rig, &rig->pupils[2], "other", "");
    rig_settle(rig);
    assert_true(trainer_is_busy(rig->pupils[1].trainer));
    for (size_t rank = 0; rank < 3; rank += 2) {
        const Wire__Comparison *comparison = trainer_comparison(rig->pupils[rank].trainer);
        assert_int_equal(comparison->n_values, 2);
        assert_memory_equal(comparison->values[1]->value.data, "other", 5);
        assert_int_equal(comparison->n_silent_ranks, 1);
        assert_int_equal(comparison->silent_ranks[0], 1);
    }
    pupil_compare(rig, &rig->pupils[0], "", "they differ");
    pupil_step(rig, &rig->pupils[2]);
    rig_settle(rig);
    for (size_t rank = 0; rank < 3; rank++)
        assert_status(&trainer_outcome(rig->pupils[rank].trainer)->refusal, CODE_INVALID,
                      "they differ");
    step_all(rig);
    assert_all_hold(rig, 1, 76);
    assert_teamed(rig, 0, 3, "");
    rig_free(rig);
}

/* The mean is 24. The first clip halves the odd tensor, and the second then halves all. */
static void a_team_clips_overlapping_subsets(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 8; shared += 7) {
        struct rig *rig = rig_new(2, shared);
        enrol(rig, 3, 0, shared);
        rig_settle(rig);
        for (size_t rank = 0; rank < 3; rank++)
            pupil_clip_some(rig, &rig->pupils[rank], RIG_ODD, (24 + 1e-6) / 2);
        rig_settle(rig);
        pupil_clip_some(rig, &rig->pupils[1], RIG_ODD, INFINITY);
        for (size_t rank = 0; rank < 3; rank += 2)
            pupil_clip_some(rig, &rig->pupils[rank], RIG_ALL, (24 + 1e-6) / 2);
        rig_settle(rig);
        assert_true(trainer_outcome(rig->pupils[1].trainer)->norm == 12);
        pupil_clip_some(rig, &rig->pupils[1], RIG_ALL, (24 + 1e-6) / 2);
        rig_settle(rig);
        step_all(rig);
        for (size_t rank = 0; rank < 3; rank++) {
            assert_all(rig->pupils[rank].weights[0], RIG_ELEMENTS[0], 88);
            assert_all(rig->pupils[rank].weights[1], RIG_ELEMENTS[1], 94);
        }
        assert_teamed(rig, 0, 3, "");
        rig_free(rig);
    }
}

static bool has_lost_norm;

/* The lowest rank's is the first to be sent. */
static void lose_first_norm(Wire__Frame *frame)
{
    static Wire__Tuning tuning = WIRE__TUNING__INIT;
    if (frame->body_case != WIRE__FRAME__BODY_DECISION || has_lost_norm)
        return;
    has_lost_norm = true;
    tuning.fusion_bytes = FUSION_BYTES;
    frame->body_case = WIRE__FRAME__BODY_TUNING;
    frame->tuning = &tuning;
}

static void a_lost_norm_reaches_a_teammate_that_waits_for_the_plan(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 0);
    enrol(rig, 2, 0, 1);
    rig_settle(rig);
    rig->tampered = &METHOD_CONTROL;
    rig->tamper = lose_first_norm;
    for (size_t rank = 0; rank < 2; rank++)
        pupil_clip_some(rig, &rig->pupils[rank], RIG_ALL, (18 + 1e-6) / 2);
    rig_settle(rig);
    assert_true(trainer_is_busy(rig->pupils[0].trainer));
    pupil_edit(rig, &rig->pupils[1], RIG_ALL, 50);
    rig_settle(rig);
    assert_true(trainer_outcome(rig->pupils[0].trainer)->norm == 18);
    pupil_edit(rig, &rig->pupils[0], RIG_ALL, 50);
    rig_settle(rig);
    step_all(rig);
    assert_all_hold(rig, 1, 41);
    assert_teamed(rig, 0, 2, "");
    rig_free(rig);
}

static void a_job_starts_short_handed_only_after_a_lease(void **state)
{
    (void)state;
    struct rig *rig = rig_new(1, 0);
    struct pupil *pupil = rig_enrol(rig, (struct enrolment){1, 3, .min_trainers = 1});
    rig_pass_time(rig, RIG_LEASE_MS / 2);
    assert_true(trainer_is_busy(pupil->trainer));
    rig_pass_time(rig, RIG_LEASE_MS);
    assert_pupil_holds(pupil, 0, 101);
    rig_free(rig);
}

/* How many of each of four shards' buckets the member carries. */
static void count_carried(const char *const *shard_gpus, uint32_t index, size_t counts[4])
{
    struct model model = {0};
    struct status status;
    Wire__Tensor tensor = WIRE__TENSOR__INIT;
    tensor.name = "w";
    tensor.dtype = WIRE__DTYPE__DTYPE_FLOAT32;
    tensor.shape = (uint64_t[]){UINT64_C(40) * BUCKET_ELEMENTS};
    tensor.n_shape = 1;
    assert_true(model_add(&model, &tensor, &status));
    Wire__Map *map = map_make(&model, (const uint8_t[]){1}, 4);
    struct shard_layout layouts[4];
    for (uint32_t shard = 0; shard < 4; shard++)
        assert_true(shard_layout_make(&layouts[shard], &model, map, shard, &status));
    struct exchange exchange = {.model = &model, .layouts = layouts, .shard_count = 4};
    struct reduce_layout_setup setup = {&exchange, shard_gpus, (const char *[]){"a", "b", "c", "d"},
                                        4, index};
    struct reduce_layout reduce_layout;
    assert_true(reduce_layout_make(&reduce_layout, &setup, &status));
    for (uint32_t shard = 0; shard < 4; shard++) {
        counts[shard] = 0;
        for (size_t bucket = 0; bucket < layouts[shard].bucket_count; bucket++)
            counts[shard] += bits_has(reduce_layout.shards[shard].carried, bucket);
        shard_layout_free(&layouts[shard]);
    }
    reduce_layout_free(&reduce_layout);
    free(map);
    model_free(&model);
}

static void carrying_is_even_and_prefers_the_shards_own_gpu(void **state)
{
    (void)state;
    size_t counts[4];
    for (uint32_t index = 0; index < 4; index++) {
        count_carried((const char *[]){"d", "c", "b", "a"}, index, counts);
        assert_int_equal(counts[3 - index], 10);
        count_carried((const char *[]){"a", "a", "", "x"}, index, counts);
        assert_int_equal(counts[0] + counts[1] + counts[2] + counts[3], 10);
        assert_int_equal(counts[0], index == 0 ? 10 : 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_team_and_an_outsider_step_on_the_mean_of_all),
        cmocka_unit_test(every_element_comes_back_to_its_own_place),
        cmocka_unit_test(the_sender_of_a_bad_value_is_named_and_not_its_carrier),
        cmocka_unit_test(a_failure_at_any_call_costs_no_step),
        cmocka_unit_test(survivors_go_on_whenever_a_teammate_dies),
        cmocka_unit_test(below_the_minimum_a_job_pauses_until_a_newcomer_arrives),
        cmocka_unit_test(a_newcomer_can_clip_after_the_others_have),
        cmocka_unit_test(teammates_each_get_the_whole_mean_and_then_step_as_a_team),
        cmocka_unit_test(a_teammate_stores_at_any_point_of_the_others_next_step),
        cmocka_unit_test(a_store_and_a_joining_teammate_do_not_wait_for_each_other),
        cmocka_unit_test(teammates_compare_while_another_waits_for_the_plan),
        cmocka_unit_test(a_team_clips_overlapping_subsets),
        cmocka_unit_test(a_lost_norm_reaches_a_teammate_that_waits_for_the_plan),
        cmocka_unit_test(a_job_starts_short_handed_only_after_a_lease),
        cmocka_unit_test(carrying_is_even_and_prefers_the_shards_own_gpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
