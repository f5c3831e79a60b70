/* Answers with a meaning that this release does not know. Whoever gets one says so, and never
 * takes it for another. */
#include "tests/core/rig.h"

static int32_t planted;

static void plant_verdict(Wire__Frame *frame)
{
    if (frame->body_case == WIRE__FRAME__BODY_DECISION)
        frame->decision->verdict = (Wire__Decision__Verdict)planted;
}

static void plant_bare_verdict(Wire__Frame *frame)
{
    if (frame->body_case == WIRE__FRAME__BODY_DECISION)
        *frame->decision = (Wire__Decision)WIRE__DECISION__INIT;
    plant_verdict(frame);
}

static void plant_goal(Wire__Frame *frame)
{
    if (frame->body_case == WIRE__FRAME__BODY_DECISION)
        frame->decision->goal = (Wire__Goal)planted;
}

static void cut_present(Wire__Frame *frame)
{
    if (frame->body_case == WIRE__FRAME__BODY_DECISION)
        frame->decision->present.len = 0;
}

static void plant_kind(Wire__Frame *frame)
{
    if (frame->body_case == WIRE__FRAME__BODY_WEIGHTS)
        frame->weights->kind = (Wire__Weights__Kind)planted;
}

static void assert_step_fails(const struct rpc_method *method, void (*tamper)(Wire__Frame *),
                              const char *cause)
{
    static const int32_t unknown[] = {9, INT32_MAX, -1};
    for (size_t i = 0; i < sizeof unknown / sizeof *unknown; i++) {
        struct rig *rig = rig_new(1, i);
        struct pupil *pupil = &rig->pupils[0];
        rig_enrol_all(rig, 1, 0);
        planted = unknown[i];
        rig->tampered = method;
        rig->tamper = tamper;
        pupil_fill(pupil, 1);
        pupil_step(rig, pupil);
        rig_settle(rig);
        assert_non_null(trainer_failure(pupil->trainer));
        assert_contains(trainer_failure(pupil->trainer)->message, cause);
        assert_true(pupil->weights[0][0] == 100);
        rig_free(rig);
    }
}

static void a_trainer_refuses_an_unknown_verdict(void **state)
{
    (void)state;
    assert_step_fails(&METHOD_CONTROL, plant_bare_verdict, "unknown verdict");
    assert_step_fails(&METHOD_CONTROL, plant_verdict, "unknown verdict");
}

static void a_trainer_refuses_an_unknown_goal(void **state)
{
    (void)state;
    assert_step_fails(&METHOD_CONTROL, plant_goal, "unknown verdict or goal");
}

static void a_trainer_refuses_a_decision_for_another_model(void **state)
{
    (void)state;
    assert_step_fails(&METHOD_CONTROL, cut_present, "for another model");
}

static void a_trainer_refuses_an_unknown_kind_of_weights(void **state)
{
    (void)state;
    assert_step_fails(&METHOD_EXCHANGE, plant_kind, "unknown kind");
}

static void a_shard_does_not_take_an_unknown_verdict_for_a_skip(void **state)
{
    (void)state;
    assert_step_fails(&METHOD_FOLLOW, plant_verdict, "unknown verdict");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trainer_refuses_an_unknown_verdict),
        cmocka_unit_test(a_trainer_refuses_an_unknown_goal),
        cmocka_unit_test(a_trainer_refuses_a_decision_for_another_model),
        cmocka_unit_test(a_trainer_refuses_an_unknown_kind_of_weights),
        cmocka_unit_test(a_shard_does_not_take_an_unknown_verdict_for_a_skip),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
