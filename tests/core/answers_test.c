/* Tests of answers that are malformed, or whose meaning this release does not know. The receiver
 * must report such an answer, and never mistake it for a valid one. */
#include "tests/core/test_cluster.h"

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

static void plant_weights_kind(Wire__Frame *frame)
{
    if (frame->body_case == WIRE__FRAME__BODY_WEIGHTS)
        frame->weights->kind = (Wire__Weights__Kind)planted;
}

static void assert_step_fails(const struct rpc_method *method, void (*tamper)(Wire__Frame *),
                              const char *cause)
{
    static const int32_t unknown[] = {9, INT32_MAX, -1};
    for (size_t i = 0; i < sizeof unknown / sizeof *unknown; i++) {
        struct test_cluster *cluster = test_cluster_new(1, i);
        struct test_trainer *trainer = &cluster->trainers[0];
        test_cluster_join_all(cluster, 1, 0);
        planted = unknown[i];
        cluster->tampered_method = method;
        cluster->tamper = tamper;
        test_trainer_fill(trainer, 1);
        test_trainer_step(cluster, trainer);
        test_cluster_settle(cluster);
        assert_non_null(trainer_failure(trainer->core));
        assert_contains(trainer_failure(trainer->core)->message, cause);
        assert_true(trainer->weights[0][0] == 100);
        test_cluster_free(cluster);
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
    assert_step_fails(&METHOD_EXCHANGE, plant_weights_kind, "unknown kind");
}

static void a_shard_does_not_take_an_unknown_verdict_for_a_skip(void **state)
{
    (void)state;
    assert_step_fails(&METHOD_FOLLOW, plant_verdict, "unknown verdict");
}

/* ---- Answers to the calls other than a step */

static enum answer_flaw {
    NO_COMPARISON,
    TOO_MANY_VALUES,
    OTHER_TOPIC,
    NEGATIVE_NORM,
    NORM_UNASKED,
    OTHER_GOAL,
    SHORT_PRESENT,
    SHORT_ASSIGNED,
} flaw;

static void plant_flaw(Wire__Frame *frame)
{
    static Wire__Comparison__Value value = WIRE__COMPARISON__VALUE__INIT;
    static Wire__Comparison__Value *values[MAX_DISTINCT_VALUES + 1];
    if (frame->body_case == WIRE__FRAME__BODY_OPEN && flaw == SHORT_ASSIGNED)
        frame->open->assigned.len = 0;
    if (frame->body_case != WIRE__FRAME__BODY_DECISION)
        return;
    Wire__Decision *decision = frame->decision;
    switch (flaw) {
    case NO_COMPARISON:
        decision->comparison = NULL;
        break;
    case TOO_MANY_VALUES:
        for (size_t i = 0; i <= MAX_DISTINCT_VALUES; i++)
            values[i] = &value;
        decision->comparison->values = values;
        decision->comparison->n_values = MAX_DISTINCT_VALUES + 1;
        break;
    case OTHER_TOPIC:
        if (decision->comparison)
            decision->comparison->topic++;
        break;
    case NEGATIVE_NORM:
        decision->norm = -1;
        break;
    case NORM_UNASKED:
        decision->verdict = WIRE__DECISION__VERDICT__VERDICT_MEASURED;
        decision->passed_on = true;
        break;
    case OTHER_GOAL:
        decision->goal = WIRE__GOAL__GOAL_ASSIGN;
        break;
    case SHORT_PRESENT:
        decision->present.len = 0;
        break;
    case SHORT_ASSIGNED:
        break;
    }
}

static void begin_call(struct test_cluster *cluster, struct test_trainer *trainer, Wire__Goal goal)
{
    if (goal == WIRE__GOAL__GOAL_COMPARE)
        test_trainer_compare(cluster, trainer, "value", "");
    else if (goal == WIRE__GOAL__GOAL_REDUCE)
        test_trainer_reduce(cluster, trainer, ALL_TENSORS);
    else if (goal == WIRE__GOAL__GOAL_STORE)
        test_trainer_store(cluster, trainer, ODD_TENSOR, 1);
    else if (goal == WIRE__GOAL__GOAL_MEASURE)
        test_trainer_clip(cluster, trainer, 1, 2);
    else
        test_trainer_step(cluster, trainer);
}

static void a_trainer_refuses_a_malformed_answer_to_any_call(void **state)
{
    (void)state;
    static const struct {
        Wire__Goal goal;
        enum answer_flaw flaw;
        const char *cause;
    } cases[] = {
        {WIRE__GOAL__GOAL_COMPARE, NO_COMPARISON, "with no comparison"},
        {WIRE__GOAL__GOAL_COMPARE, TOO_MANY_VALUES, "too long a one"},
        {WIRE__GOAL__GOAL_COMPARE, OTHER_TOPIC, "for another topic"},
        {WIRE__GOAL__GOAL_COMPARE, NORM_UNASKED, "unknown verdict"},
        {WIRE__GOAL__GOAL_MEASURE, NEGATIVE_NORM, "or is negative"},
        {WIRE__GOAL__GOAL_STEP, NORM_UNASKED, "a norm that was not asked for"},
        {WIRE__GOAL__GOAL_REDUCE, NORM_UNASKED, "a norm that was not asked for"},
        {WIRE__GOAL__GOAL_REDUCE, OTHER_TOPIC, "for another topic"},
        {WIRE__GOAL__GOAL_REDUCE, OTHER_GOAL, "for another call"},
        {WIRE__GOAL__GOAL_REDUCE, SHORT_PRESENT, "for another model"},
        {WIRE__GOAL__GOAL_STORE, OTHER_GOAL, "for another call"},
        {WIRE__GOAL__GOAL_STORE, SHORT_ASSIGNED, "'open' frame arrived for another model"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct test_cluster *cluster = test_cluster_new(1, i);
        struct test_trainer *trainer = &cluster->trainers[0];
        test_cluster_join_all(cluster, 1, 0);
        flaw = cases[i].flaw;
        cluster->tampered_method = &METHOD_CONTROL;
        cluster->tamper = plant_flaw;
        test_trainer_fill(trainer, 1);
        begin_call(cluster, trainer, cases[i].goal);
        test_cluster_settle(cluster);
        assert_non_null(trainer_failure(trainer->core));
        assert_status(trainer_failure(trainer->core), CODE_INVALID, cases[i].cause);
        assert_true(trainer->weights[0][0] == 100);
        test_cluster_free(cluster);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trainer_refuses_an_unknown_verdict),
        cmocka_unit_test(a_trainer_refuses_an_unknown_goal),
        cmocka_unit_test(a_trainer_refuses_a_decision_for_another_model),
        cmocka_unit_test(a_trainer_refuses_an_unknown_kind_of_weights),
        cmocka_unit_test(a_shard_does_not_take_an_unknown_verdict_for_a_skip),
        cmocka_unit_test(a_trainer_refuses_a_malformed_answer_to_any_call),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
