/* Joining, leaving, leases and lost shards. */
#include "tests/core/rig.h"

/* Two shards and two trainers that have made one step, from 100 to 99. */
static struct rig *stepped_rig(uint64_t seed)
{
    struct rig *rig = rig_new(2, seed);
    rig_enrol_all(rig, 2, seed % 4);
    for (size_t rank = 0; rank < 2; rank++) {
        pupil_fill(&rig->pupils[rank], 1);
        pupil_step(rig, &rig->pupils[rank]);
    }
    rig_settle(rig);
    return rig;
}

static void leave_all(struct rig *rig)
{
    for (size_t i = 0; i < rig->pupil_count; i++)
        trainer_leave(rig->pupils[i].trainer, NULL);
    rig_settle(rig);
}

static void a_trainer_killed_at_any_point_leaves_a_whole_step(void **state)
{
    (void)state;
    unsigned outcomes = 0;
    for (uint64_t turns = 0; turns < 48; turns++) {
        struct rig *rig = stepped_rig(turns);
        struct pupil *survivor = &rig->pupils[turns / 4 % 2];
        struct pupil *victim = &rig->pupils[1 - turns / 4 % 2];
        pupil_step(rig, survivor);
        pupil_step(rig, victim);
        for (uint64_t turn = 0; turn < turns / 3; turn++)
            rig_turn(rig);
        pupil_kill(victim);
        rig_pass_time(rig, RIG_LEASE_MS);
        bool applied = !trainer_failure(survivor->trainer);
        if (applied)
            assert_pupil_holds(survivor, 2, 98);
        else
            assert_status(trainer_failure(survivor->trainer), CODE_ABORTED, "(pupil) is gone");
        assert_job_holds(rig, applied ? 2 : 1, applied ? 98 : 99);
        outcomes |= 1U << applied;
        rig_free(rig);
    }
    assert_int_equal(outcomes, 3);
}

static void a_frozen_trainer_is_named_when_its_lease_ends(void **state)
{
    (void)state;
    struct rig *rig = stepped_rig(0);
    rig_pass_time(rig, 500);
    rig->pupils[1].frozen = true;
    pupil_step(rig, &rig->pupils[0]);
    rig_pass_time(rig, RIG_LEASE_MS / 2);
    assert_true(trainer_is_busy(rig->pupils[0].trainer));
    rig_pass_time(rig, RIG_LEASE_MS);
    assert_status(trainer_failure(rig->pupils[0].trainer), CODE_ABORTED,
                  "rank 1 (pupil) is gone: rank 1 was silent");

    rig->pupils[1].frozen = false;
    pupil_step(rig, &rig->pupils[1]);
    rig_settle(rig);
    assert_status(trainer_failure(rig->pupils[1].trainer), CODE_ABORTED, "lease");
    assert_job_holds(rig, 1, 99);
    rig_free(rig);
}

static void a_slow_trainer_is_waited_for_and_named_but_not_put_out(void **state)
{
    (void)state;
    struct rig *rig = stepped_rig(0);
    pupil_step(rig, &rig->pupils[0]);
    rig_pass_time(rig, 31000);
    assert_contains(rig->log, "step 1 has waited 30 s for rank 1 to push");
    assert_contains(rig->log, "rank 0 has waited 30 s for rank 1 to push");
    struct message *message = rig_status(rig);
    const Wire__JobStatus *job = ((const Wire__GetStatusResponse *)message->body)->jobs[0];
    assert_int_equal(job->n_late_ranks, 1);
    assert_int_equal(job->late_ranks[0], 1);
    assert_true(job->trainers[0]->late_seconds == 0 && job->trainers[1]->late_seconds == 31);
    assert_true(job->times->straggling == 31 && job->times->computing == 0);
    message_free(message);

    pupil_step(rig, &rig->pupils[1]);
    rig_settle(rig);
    assert_pupil_holds(&rig->pupils[0], 2, 98);
    rig_free(rig);
}

static void a_lead_that_was_itself_stopped_puts_nobody_out(void **state)
{
    (void)state;
    struct rig *rig = stepped_rig(0);
    rig->now_ms += UINT64_C(10) * RIG_LEASE_MS;
    lead_poll(rig->lead, rig->now_ms);
    rig_pass_time(rig, 500);
    assert_pupil_holds(&rig->pupils[0], 1, 99);
    rig_free(rig);
}

static void trainers_that_are_all_stopped_together_keep_their_places(void **state)
{
    (void)state;
    struct rig *rig = stepped_rig(0);
    pupil_step(rig, &rig->pupils[0]);
    rig_settle(rig);
    rig->pupils[0].frozen = rig->pupils[1].frozen = true;
    rig_pass_time(rig, UINT64_C(10) * RIG_LEASE_MS);
    rig->pupils[0].frozen = false;
    rig_pass_time(rig, RIG_LEASE_MS / 2);
    rig->pupils[1].frozen = false;
    pupil_step(rig, &rig->pupils[1]);
    rig_settle(rig);
    assert_pupil_holds(&rig->pupils[0], 2, 98);
    rig_free(rig);
}

static void a_trainer_interrupted_at_any_point_is_left_with_the_jobs_step(void **state)
{
    (void)state;
    unsigned outcomes = 0;
    for (uint64_t turns = 0; turns < 48; turns++) {
        struct rig *rig = stepped_rig(turns);
        struct pupil *pupil = &rig->pupils[0];
        pupil_step(rig, pupil);
        pupil_step(rig, &rig->pupils[1]);
        for (uint64_t turn = 0; turn < turns / 3; turn++)
            rig_turn(rig);
        trainer_leave(pupil->trainer, NULL);
        rig_settle(rig);
        assert_true(trainer_is_gone(pupil->trainer));
        uint64_t steps = trainer_outcome(pupil->trainer)->step_count;
        assert_job_holds(rig, steps, 100 - (float)steps);
        for (uint64_t i = 0; i < RIG_ELEMENTS[0]; i++)
            assert_true(pupil->weights[0][i] == 100 - (float)steps);
        outcomes |= 1U << steps;
        rig_free(rig);
    }
    assert_int_equal(outcomes, 6);
}

static void resuming_a_job_that_is_not_there_says_so(void **state)
{
    (void)state;
    struct rig *rig = rig_new(1, 0);
    rig_enrol(rig, (struct enrolment){.world_size = 1, .resume = true});
    rig_settle(rig);
    assert_contains(rig->log, "nothing to resume");
    rig_free(rig);
}

static void a_tensor_that_the_job_never_received_is_neither_pulled_nor_stepped(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 0);
    struct pupil *first = rig_enrol(rig, (struct enrolment){.world_size = 1, .withholds = true});
    rig_settle(rig);
    pupil_step(rig, first);
    rig_settle(rig);
    leave_all(rig);
    struct pupil *second = rig_enrol(rig, (struct enrolment){.world_size = 1, .resume = true});
    rig_settle(rig);
    assert_pupil_holds(second, 1, 100);
    pupil_step(rig, second);
    rig_settle(rig);
    assert_status(trainer_failure(second->trainer), CODE_PRECONDITION, "no weights for 'odd'");
    rig_free(rig);
}

static void a_timeout_names_the_missing_ranks(void **state)
{
    (void)state;
    struct rig *rig = rig_new(1, 0);
    struct pupil *pupil = rig_enrol(rig, (struct enrolment){.rank = 1, .world_size = 3});
    rig_pass_time(rig, RIG_TIMEOUT_MS);
    assert_status(trainer_failure(pupil->trainer), CODE_DEADLINE, "for ranks 0, 2 to join");
    rig_free(rig);
}

static void a_job_that_has_stepped_is_joined_only_to_resume(void **state)
{
    (void)state;
    struct rig *rig = stepped_rig(0);
    leave_all(rig);
    struct pupil *fresh = rig_enrol(rig, (struct enrolment){.world_size = 1});
    rig_settle(rig);
    assert_status(trainer_failure(fresh->trainer), CODE_EXISTS, "stepwell delete");

    for (uint32_t rank = 0; rank < 3; rank++)
        rig_enrol(rig, (struct enrolment){rank, 3, .shared = rank == 1, .resume = true});
    rig_settle(rig);
    for (uint32_t rank = 0; rank < 3; rank++)
        assert_pupil_holds(&rig->pupils[3 + rank], 1, 99);
    rig_free(rig);
}

static void a_job_that_never_stepped_goes_with_its_trainers(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 0);
    rig_enrol_all(rig, 2, 0);
    leave_all(rig);
    struct message *message = rig_status(rig);
    assert_int_equal(((const Wire__GetStatusResponse *)message->body)->n_jobs, 0);
    message_free(message);
    rig_free(rig);
}

static void a_new_claimant_takes_over_a_rank_in_the_middle_of_a_round(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 4; seed++) {
        struct rig *rig = stepped_rig(seed);
        pupil_fill(&rig->pupils[1], 4);
        pupil_step(rig, &rig->pupils[1]);
        rig_settle(rig);
        struct pupil *heir = rig_enrol(rig, (struct enrolment){0, 2, .resume = true});
        rig_settle(rig);
        assert_status(trainer_failure(rig->pupils[0].trainer), CODE_ABORTED, "duplicate rank 0");
        assert_pupil_holds(heir, 1, 99);
        pupil_step(rig, heir);
        rig_settle(rig);
        assert_pupil_holds(&rig->pupils[1], 2, 97);
        rig_free(rig);
    }
}

static void a_different_model_is_refused_and_the_job_goes_on(void **state)
{
    (void)state;
    struct rig *rig = stepped_rig(0);
    struct pupil *odd = rig_enrol(rig, (struct enrolment){1, 2, .resume = true, .longer = 9});
    rig_settle(rig);
    assert_status(trainer_failure(odd->trainer), CODE_INVALID,
                  "float32 [9] 'empty' on rank 1, but float32 [0] 'empty' on rank 0");
    pupil_step(rig, &rig->pupils[0]);
    pupil_step(rig, &rig->pupils[1]);
    rig_settle(rig);
    assert_pupil_holds(&rig->pupils[1], 2, 98);
    rig_free(rig);
}

static void different_options_show_both_values(void **state)
{
    (void)state;
    struct rig *rig = stepped_rig(0);
    struct status status;
    assert_true(optimizer_spec_set_option(&rig->pupils[1].spec, 0, "lr", 0.25, &status));
    pupil_step(rig, &rig->pupils[0]);
    pupil_step(rig, &rig->pupils[1]);
    rig_settle(rig);
    const char *both = "lr of group 0 is 0.25 on rank 1, but 1 on rank 0";
    assert_status(trainer_failure(rig->pupils[1].trainer), CODE_INVALID, both);
    assert_status(trainer_failure(rig->pupils[0].trainer), CODE_ABORTED, both);
    assert_job_holds(rig, 1, 99);
    rig_free(rig);
}

static void a_lost_shard_fails_its_jobs_by_name(void **state)
{
    (void)state;
    struct rig *rig = stepped_rig(0);
    pupil_step(rig, &rig->pupils[0]);
    shard_free(rig->shards[1]);
    rig->shards[1] = NULL;
    rig_pass_time(rig, UINT64_C(3) * RIG_LEASE_MS);
    assert_status(trainer_failure(rig->pupils[1].trainer), CODE_DATA_LOSS,
                  "shard 1 (s:2) was lost");
    struct pupil *late = rig_enrol(rig, (struct enrolment){0, 2, .resume = true});
    rig_settle(rig);
    assert_status(trainer_failure(late->trainer), CODE_DATA_LOSS, "stepwell delete");
    rig_free(rig);
}

static void a_trainer_that_reaches_only_the_lead_does_not_hold_an_elastic_job_for_good(void **state)
{
    (void)state;
    struct rig *rig = rig_new(2, 0);
    struct pupil *first = rig_enrol(rig, (struct enrolment){0, 2, .min_trainers = 1});
    rig_pass_time(rig, RIG_LEASE_MS);
    rig->unreachable = true;
    struct pupil *stranded = rig_enrol(rig, (struct enrolment){1, 2, .min_trainers = 1});
    rig_settle(rig);
    pupil_fill(first, 1);
    pupil_step(rig, first);
    rig_pass_time(rig, UINT64_C(5) * RIG_LEASE_MS);
    assert_true(trainer_is_busy(first->trainer));
    rig_pass_time(rig, UINT64_C(2) * RIG_LEASE_MS);
    assert_status(trainer_failure(stranded->trainer), CODE_ABORTED, "could not reach a shard");
    assert_pupil_holds(first, 1, 99);
    rig_free(rig);
}

static void push_weights(struct rig *rig, struct pupil *pupil, float weight)
{
    for (size_t tensor = 0; tensor < RIG_TENSORS; tensor++)
        for (uint64_t i = 0; i < RIG_ELEMENTS[tensor]; i++)
            pupil->weights[tensor][i] = weight;
    struct status status;
    assert_true(trainer_assign(pupil->trainer, &pupil->arrays, rig->now_ms, &status));
}

static struct pupil *enrol_elastic(struct rig *rig, uint32_t rank, bool shared)
{
    struct pupil *pupil =
        rig_enrol(rig, (struct enrolment){rank, 2, shared, .resume = true, .min_trainers = 1});
    rig_pass_time(rig, RIG_LEASE_MS);
    pupil_fill(pupil, 1);
    return pupil;
}

/* Rank 1 has made a step alone, from 101 to 100, and rank 0 has just joined it. */
static struct rig *joined_rig(uint64_t seed)
{
    struct rig *rig = rig_new(2, seed);
    pupil_step(rig, enrol_elastic(rig, 1, seed & 1));
    rig_settle(rig);
    enrol_elastic(rig, 0, seed & 2);
    return rig;
}

static void a_newcomers_weights_are_declined_though_it_is_the_oldest_member(void **state)
{
    (void)state;
    struct rig *rig = joined_rig(0);
    struct pupil *established_member = &rig->pupils[0];
    struct pupil *newcomer = &rig->pupils[1];
    established_member->frozen = true;
    rig_pass_time(rig, UINT64_C(2) * RIG_LEASE_MS);
    established_member->frozen = false;
    pupil_step(rig, established_member);
    rig_pass_time(rig, RIG_LEASE_MS);
    push_weights(rig, newcomer, 7);
    rig_settle(rig);
    assert_true(trainer_outcome(newcomer->trainer)->declined);
    pupil_step(rig, newcomer);
    rig_settle(rig);
    assert_pupil_holds(established_member, 2, 99);
    rig_free(rig);
}

static void a_newcomers_weights_are_declined_while_the_others_sit_out(void **state)
{
    (void)state;
    struct rig *rig = joined_rig(0);
    struct status status;
    assert_true(
        trainer_sit_out(rig->pupils[0].trainer, &rig->pupils[0].arrays, rig->now_ms, &status));
    push_weights(rig, &rig->pupils[1], 7);
    rig_settle(rig);
    assert_pupil_holds(&rig->pupils[1], 1, 100);
    assert_job_holds(rig, 1, 100);
    rig_free(rig);
}

static void a_newcomers_weights_are_declined_though_the_others_push_theirs_too(void **state)
{
    (void)state;
    struct rig *rig = joined_rig(0);
    push_weights(rig, &rig->pupils[0], 7);
    push_weights(rig, &rig->pupils[1], 8);
    rig_settle(rig);
    assert_true(trainer_outcome(rig->pupils[1].trainer)->declined);
    assert_pupil_holds(&rig->pupils[1], 1, 7);
    rig_free(rig);
}

static void a_newcomer_that_was_overruled_overrules_the_next(void **state)
{
    (void)state;
    struct rig *rig = joined_rig(0);
    pupil_step(rig, &rig->pupils[0]);
    rig_settle(rig);
    rig->pupils[0].frozen = true;
    push_weights(rig, &rig->pupils[1], 7);
    rig_settle(rig);
    assert_true(trainer_outcome(rig->pupils[1].trainer)->declined);
    pupil_kill(&rig->pupils[0]);
    struct pupil *next = enrol_elastic(rig, 1, false);
    rig_settle(rig);
    push_weights(rig, next, 8);
    pupil_step(rig, &rig->pupils[1]);
    rig_settle(rig);
    assert_true(trainer_outcome(next->trainer)->declined);
    pupil_step(rig, next);
    rig_settle(rig);
    assert_pupil_holds(next, 2, 99);
    rig_free(rig);
}

static void a_newcomer_whose_step_meets_the_others_push_gets_their_weights(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 4; seed++) {
        struct rig *rig = joined_rig(seed);
        struct pupil *established_member = &rig->pupils[0];
        struct pupil *newcomer = &rig->pupils[1];
        pupil_step(rig, newcomer);
        push_weights(rig, established_member, 7);
        rig_settle(rig);
        assert_status(&trainer_outcome(newcomer->trainer)->refusal, CODE_REJOINED, "replaced");
        assert_pupil_holds(newcomer, 1, 7);

        /* Its loop may go on to the push that follows a step. */
        push_weights(rig, newcomer, 8);
        pupil_step(rig, established_member);
        rig_settle(rig);
        pupil_step(rig, newcomer);
        rig_settle(rig);
        assert_pupil_holds(newcomer, 2, 6);
        rig_free(rig);
    }
}

/* As after the lead's restart, when all that it knows of a busy trainer is its renewals. */
static void a_busy_trainer_whose_connection_drops_gets_a_moment_to_call_again(void **state)
{
    (void)state;
    struct rig *rig = rig_new(1, 0);
    Wire__RenewLease renewal = WIRE__RENEW_LEASE__INIT;
    renewal.member = 7;
    renewal.job = "job";
    struct link *renewals = rig_call_lead(rig, &METHOD_CONTROL, NULL);
    struct pupil *early = rig_enrol(rig, (struct enrolment){.world_size = 2, .min_trainers = 1});
    for (int beat = 0; beat < 4; beat++) {
        frame_send(renewals, (struct round_id){0}, &renewal.base, NULL);
        rig_pass_time(rig, RIG_LEASE_MS / 2);
    }
    link_close(renewals, NULL);
    rig_pass_time(rig, 100);
    assert_true(trainer_is_busy(early->trainer));
    rig_pass_time(rig, 300);
    assert_pupil_holds(early, 0, 100);
    rig_free(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trainer_killed_at_any_point_leaves_a_whole_step),
        cmocka_unit_test(a_frozen_trainer_is_named_when_its_lease_ends),
        cmocka_unit_test(a_slow_trainer_is_waited_for_and_named_but_not_put_out),
        cmocka_unit_test(a_lead_that_was_itself_stopped_puts_nobody_out),
        cmocka_unit_test(trainers_that_are_all_stopped_together_keep_their_places),
        cmocka_unit_test(a_trainer_interrupted_at_any_point_is_left_with_the_jobs_step),
        cmocka_unit_test(resuming_a_job_that_is_not_there_says_so),
        cmocka_unit_test(a_tensor_that_the_job_never_received_is_neither_pulled_nor_stepped),
        cmocka_unit_test(a_timeout_names_the_missing_ranks),
        cmocka_unit_test(a_job_that_has_stepped_is_joined_only_to_resume),
        cmocka_unit_test(a_job_that_never_stepped_goes_with_its_trainers),
        cmocka_unit_test(a_new_claimant_takes_over_a_rank_in_the_middle_of_a_round),
        cmocka_unit_test(a_different_model_is_refused_and_the_job_goes_on),
        cmocka_unit_test(different_options_show_both_values),
        cmocka_unit_test(
            a_trainer_that_reaches_only_the_lead_does_not_hold_an_elastic_job_for_good),
        cmocka_unit_test(a_newcomers_weights_are_declined_though_it_is_the_oldest_member),
        cmocka_unit_test(a_newcomers_weights_are_declined_while_the_others_sit_out),
        cmocka_unit_test(a_newcomers_weights_are_declined_though_the_others_push_theirs_too),
        cmocka_unit_test(a_newcomer_that_was_overruled_overrules_the_next),
        cmocka_unit_test(a_newcomer_whose_step_meets_the_others_push_gets_their_weights),
        cmocka_unit_test(a_busy_trainer_whose_connection_drops_gets_a_moment_to_call_again),
        cmocka_unit_test(a_lost_shard_fails_its_jobs_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
