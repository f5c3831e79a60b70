/* Which moments and scalars a state from outside may bring for a rule. */
#include <math.h>
#include <string.h>

#include "common/model/record.h"
#include "tests/kernels/fixture.h"

/* Checks the record of one tensor that has its weights and this set of moments. The status is empty
 * if the record passes. */
static struct status check(const char *rule, uint32_t moments, float *scalars, size_t scalar_count)
{
    Wire__Tensor tensor = WIRE__TENSOR__INIT;
    tensor.name = "w";
    struct model model = {.tensors = (Wire__Tensor *[]){&tensor}, .count = 1};
    Wire__Record record = WIRE__RECORD__INIT;
    record.steps = &(uint64_t){1};
    record.n_steps = 1;
    record.arrays = (ProtobufCBinaryData){1, &(uint8_t){(uint8_t)(1 | moments << 1)}};
    record.scalars = scalars;
    record.n_scalars = scalar_count;
    struct status status = {0};
    record.rules = (ProtobufCBinaryData){1, &(uint8_t){rule_number(rule_find(rule, &status))}};
    bool passed = record_check_counters(&record, &model, &status);
    assert_int_equal(passed, status.code == 0);
    return status;
}

static void assert_says(struct status status, const char *part)
{
    assert_non_null(strstr(status.message, part));
}

static void only_optional_moments_may_be_missing(void **state)
{
    (void)state;
    for (uint32_t set = 0; set < 8; set++)
        assert_int_equal(check("rmsprop", set, NULL, 0).code == 0, set == 0 || set % 2 == 1);
    assert_says(check("rmsprop", 4, NULL, 0), "'w' lacks 'square_avg'");
    assert_says(check("adam", 1, NULL, 0), "'w' lacks 'exp_avg_sq'");
    assert_says(check("adagrad", 3, NULL, 0), "more moments than adagrad");
    assert_says(check("adam", 0x43, NULL, 0), "more moments than adam");
}

static void a_scalar_comes_with_the_moments_and_in_range(void **state)
{
    (void)state;
    assert_int_equal(check("nadam", 0, NULL, 0).code, 0);
    assert_int_equal(check("nadam", 3, (float[]){0.5F, 0}, 2).code, 0);
    assert_says(check("nadam", 3, NULL, 0), "'w' lacks 'mu_product'");
    assert_says(check("nadam", 3, (float[]){1.5F, 0}, 2), "mu_product of 'w' is 1.5");
    assert_says(check("nadam", 3, (float[]){NAN, 0}, 2), "at least 0 and at most 1");
    assert_says(check("nadam", 3, &(float){0}, 1), "each of 1 tensors");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_optional_moments_may_be_missing),
        cmocka_unit_test(a_scalar_comes_with_the_moments_and_in_range),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
