/* What the host does with rules and norms: names, defaults, ranges, and norms from the network. */
#include <math.h>
#include <string.h>

#include "kernels/power.h"
#include "kernels/rules/all.h"
#include "kernels/tensor_update.h"
#include "tests/kernels/fixture.h"

static void assert_refused(const char *name, const char *settings, const char *message)
{
    double options[RULE_MAX_OPTIONS];
    struct status status;
    assert_false(rule_check(configure_rule(name, settings, options), options, &status));
    assert_int_equal(status.code, CODE_INVALID);
    assert_string_equal(status.message, message);
}

static void unknown_names_list_the_known(void **state)
{
    (void)state;
    struct status status;
    assert_null(rule_find("lion\n", &status));
    assert_non_null(strstr(status.message, "no update rule \"lion\\x0a\"; use one of sgd, adam,"));
    uint32_t index;
    assert_false(rule_find_option(rule_find("sgd", &status), "eps", &index, &status));
    assert_string_equal(status.message, "sgd has no option \"eps\"; use one of lr, momentum, "
                                        "dampening, weight_decay, nesterov, maximize");
}

static void defaults_are_torchs(void **state)
{
    (void)state;
    double options[RULE_MAX_OPTIONS];
    const double sgd[] = {1e-3, 0, 0, 0, 0, 0};
    const double adam[] = {1e-3, 0.9, 0.999, 1e-8, 0, 0, 0, 0};
    const double adamw[] = {1e-3, 0.9, 0.999, 1e-8, 1e-2, 0, 0, 1};
    configure_rule("sgd", "", options);
    assert_memory_equal(options, sgd, sizeof sgd);
    configure_rule("adam", "", options);
    assert_memory_equal(options, adam, sizeof adam);
    configure_rule("adamw", "", options);
    assert_memory_equal(options, adamw, sizeof adamw);
}

static void check_row(const char *name, uint32_t fixed_moments, uint32_t all_moments)
{
    static const double always_invalid[] = {NAN, INFINITY, -INFINITY, 1e39};
    double options[RULE_MAX_OPTIONS];
    struct status status;
    const struct rule *rule = configure_rule(name, "", options);
    assert_true(rule_check(rule, options, &status));
    assert_string_equal(rule->options[0].name, "lr");
    assert_int_equal(!rule->scalar_count, !rule->next_scalars);
    for (uint32_t i = 0; i < rule->option_count; i++) {
        for (size_t j = 0; j < COUNT_OF(always_invalid); j++)
            assert_false(rule_check_option(rule, i, always_invalid[j], &status));
        assert_int_equal(rule_check_option(rule, i, -1e-300, &status),
                         strcmp(rule->options[i].name, "t0") == 0);
    }
    /* There would be no kernel for a set of moments that the row does not allow. */
    for (uint32_t switched_on = 0; switched_on < 1U << rule->option_count; switched_on++) {
        for (uint32_t i = 0; i < rule->option_count; i++)
            options[i] = switched_on >> i & 1;
        assert_true(ROW_ALLOWS(rule_moments(rule, options), fixed_moments, all_moments));
    }
}

static void every_rule_agrees_with_its_row(void **state)
{
    (void)state;
#define CHECK_ROW(name, fixed, all) check_row(#name, fixed, all);
    FOR_EACH_RULE(CHECK_ROW)
}

static void ranges_name_the_option_and_the_remedy(void **state)
{
    (void)state;
    assert_refused("sgd", "lr=-1", "sgd's lr is -1; it must be at least 0 and finite in float32");
    assert_refused("sgd", "dampening=1.5",
                   "sgd's dampening is 1.5; it must be at least 0 and at most 1");
    assert_refused("adam", "beta2=1", "adam's beta2 is 1; it must be at least 0 and less than 1");
    assert_refused("adamw", "amsgrad=0.5", "adamw's amsgrad is 0.5; it must be 0 or 1");
    assert_refused("rprop", "eta2=1",
                   "rprop's eta1 is 0.5 and its eta2 is 1; make the first more than 0, and the "
                   "second more than 1");
    assert_refused("rprop", "step_size1=60",
                   "rprop's step_size1 is 60 and its step_size2 is 50; give the smaller first");
    assert_refused("sgd", "nesterov=1",
                   "sgd's nesterov is set with momentum 0 and dampening 0; give it a momentum "
                   "above 0 and a dampening of 0, or turn it off");
    assert_refused("sgd", "nesterov=1 momentum=0.9 dampening=0.1",
                   "sgd's nesterov is set with momentum 0.9 and dampening 0.1; give it a momentum "
                   "above 0 and a dampening of 0, or turn it off");
}

static void whole_powers_stay_accurate(void **state)
{
    (void)state;
    for (uint64_t step = 1; step < UINT64_MAX / 3; step *= 3) {
        double expected = 1 - pow(0.999, (double)step);
        assert_true(fabs(1 - whole_power(0.999, step) - expected) < 1e-12 * expected);
    }
}

static void nadams_powers_stay_accurate(void **state)
{
    (void)state;
    for (int i = 0; i < 2000; i++) {
        double exponent = 1e-9 * pow(1.02, i);
        assert_true(fabs(nadam_decay(exponent) - pow(0.96, exponent)) < 1e-15);
    }
    assert_true(nadam_decay(0) == 1 && nadam_decay(1e54) == 0);
}

static void nadams_product_is_never_a_denormal(void **state)
{
    (void)state;
    double options[RULE_MAX_OPTIONS];
    const struct rule *rule = configure_rule("nadam", "", options);
    struct rule_history history = {0};
    while (history.steps < 200) {
        history = rule_advance(rule, options, history);
        assert_int_not_equal(fpclassify(history.scalars[0]), FP_SUBNORMAL);
    }
    assert_true(history.scalars[0] == 0);
}

static void real_powers_stay_accurate(void **state)
{
    (void)state;
    static const double exponents[] = {-1e-9, -0.3, -0.8, -1, -4.5};
    for (uint64_t step = 1; step < UINT64_MAX / 3; step += step / 2 + 1) {
        for (size_t i = 0; i < COUNT_OF(exponents); i++) {
            double expected = pow((double)step, exponents[i]);
            assert_true(fabs(real_power((double)step, exponents[i]) - expected) < 1e-13 * expected);
        }
        assert_true(real_power((double)step, 0) == 1);
    }
    assert_true(real_power(1, -1e38) == 1 && real_power(2, -1e38) == 0);
}

static void whole_rules_refuse_bad_options(void **state)
{
    (void)state;
    assert_refused("muon", "ns_steps=100",
                   "muon's ns_steps is 100; it must be a whole number from 0 to 99");
    assert_refused("muon", "ns_steps=2.5",
                   "muon's ns_steps is 2.5; it must be a whole number from 0 to 99");
    assert_refused("muon", "adjust_lr_fn=3",
                   "muon's adjust_lr_fn is 3; it must be 0 (original), 1 (match_rms_adamw) or 2 "
                   "(spectral_unclamped)");
    assert_refused("muon", "ns_coefficient2=nan",
                   "muon's ns_coefficient2 is nan; it must be finite in float32");
    assert_refused("adafactor", "d=0.5", "adafactor's d is 0.5; it must be at least 1");
    assert_refused("adafactor", "beta2_decay=0.1",
                   "adafactor's beta2_decay is 0.1; it must be at most 0 and finite in float32");
}

#define SHAPE(...) \
    ((struct tensor_shape){(uint64_t[]){__VA_ARGS__}, COUNT_OF(((uint64_t[]){__VA_ARGS__}))})

static void assert_shape_refused(const char *name, struct tensor_shape shape, const char *cause)
{
    struct status status;
    assert_false(rule_check_shape(rule_find(name, &status), shape, &status));
    assert_non_null(strstr(status.message, cause));
}

static void whole_rules_refuse_shapes_that_they_cannot_step(void **state)
{
    (void)state;
    const uint64_t huge = UINT64_C(1) << 32;
    assert_shape_refused("muon", SHAPE(7), "has 1 dimension; give it to another optimizer");
    assert_shape_refused("muon", SHAPE(2, 3, 4), "has 3 dimensions");
    assert_shape_refused("muon", SHAPE(1, huge / 2), "fewer than 2^31 rows and columns");
    assert_shape_refused("adafactor", SHAPE(huge, huge, 0), "too large for adafactor");
}

static void assert_adafactors_moments(struct tensor_shape shape, uint64_t row_var, uint64_t col_var,
                                      uint64_t variance)
{
    struct status status;
    const struct rule *rule = rule_find("adafactor", &status);
    assert_true(rule_check_shape(rule, shape, &status));
    assert_int_equal(rule_shape_moments(rule, shape), shape.dimensions < 2 ? 4 : 3);
    assert_int_equal(rule_moment_elements(rule, 0, shape), row_var);
    assert_int_equal(rule_moment_elements(rule, 1, shape), col_var);
    assert_int_equal(rule_moment_elements(rule, 2, shape), variance);
}

static void adafactors_moments_have_torchs_lengths(void **state)
{
    (void)state;
    assert_adafactors_moments((struct tensor_shape){NULL, 0}, 0, 0, 1);
    assert_adafactors_moments(SHAPE(7), 0, 0, 7);
    assert_adafactors_moments(SHAPE(3, 5), 3, 5, 0);
    assert_adafactors_moments(SHAPE(0, 5), 0, 5, 0);
    assert_adafactors_moments(SHAPE(2, 7, 3, 5), 42, 70, 0);
}

static void the_largest_matrix_overflows_no_size(void **state)
{
    (void)state;
    struct status status;
    const uint64_t side = 1 << 20;
    const struct rule *muon = rule_find("muon", &status);
    struct device *device = open_device("cpu", NULL, 1);
    assert_true(rule_check_shape(muon, SHAPE(side, side), &status));
    assert_in_range(rule_work(muon, SHAPE(side, side)), UINT64_C(1) << 56, UINT64_C(1) << 60);
    assert_in_range(tensor_update_workspace_bytes(device, muon, SHAPE(side, side)),
                    16 * side * side, 17 * side * side);
    device->ops->close(device);
}

static void only_three_norms_exist(void **state)
{
    (void)state;
    enum norm_kind kind;
    assert_true(norm_kind_of(1, &kind) && kind == NORM_1);
    assert_true(norm_kind_of(2, &kind) && kind == NORM_2);
    assert_true(norm_kind_of(INFINITY, &kind) && kind == NORM_INFINITY);
    assert_false(norm_kind_of(0, &kind) || norm_kind_of(3, &kind));
    assert_false(norm_kind_of(-INFINITY, &kind) || norm_kind_of(NAN, &kind));
}

static void no_words_make_a_negative_norm(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int trial = 0; trial < 300; trial++) {
        struct norm norm;
        for (size_t i = 0; i < NORM_WORDS; i++)
            norm.words[i] = random_bits(&seed) * UINT64_C(0x100000001);
        norm_merge(&norm, &norm, (enum norm_kind)(trial % 3));
        assert_false(norm_value(&norm, (enum norm_kind)(trial % 3)) < 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unknown_names_list_the_known),
        cmocka_unit_test(defaults_are_torchs),
        cmocka_unit_test(every_rule_agrees_with_its_row),
        cmocka_unit_test(ranges_name_the_option_and_the_remedy),
        cmocka_unit_test(whole_powers_stay_accurate),
        cmocka_unit_test(nadams_powers_stay_accurate),
        cmocka_unit_test(nadams_product_is_never_a_denormal),
        cmocka_unit_test(real_powers_stay_accurate),
        cmocka_unit_test(whole_rules_refuse_bad_options),
        cmocka_unit_test(whole_rules_refuse_shapes_that_they_cannot_step),
        cmocka_unit_test(adafactors_moments_have_torchs_lengths),
        cmocka_unit_test(the_largest_matrix_overflows_no_size),
        cmocka_unit_test(only_three_norms_exist),
        cmocka_unit_test(no_words_make_a_negative_norm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
