/* Tests the CPU device with a BLAS that is absent or wrong. This program's dlopen() and dlsym() go
 * through the functions below. */
#include <dlfcn.h>
#include <stdlib.h>

#include "kernels/cpu/blas.h"
#include "kernels/tensor_update.h"
#include "tests/kernels/fixture.h"

void *__real_dlopen(const char *path, int flags);
void *__wrap_dlopen(const char *path, int flags);
void *__real_dlsym(void *library, const char *name);
void *__wrap_dlsym(void *library, const char *name);

static const char *substitute; /* the library that is opened instead, if not NULL */
static bool sgemm_is_wrong;
static unsigned opened;
static struct blas real;

void *__wrap_dlopen(const char *path, int flags)
{
    opened++;
    return __real_dlopen(substitute ? substitute : path, flags);
}

static void sgemm_without_last_term(int order, int transpose_a, int transpose_b, int m, int n,
                                    int k, float alpha, const float *a, int lda, const float *b,
                                    int ldb, float beta, float *c, int ldc)
{
    real.sgemm(order, transpose_a, transpose_b, m, n, k - 1, alpha, a, lda, b, ldb, beta, c, ldc);
}

void *__wrap_dlsym(void *library, const char *name)
{
    void *address = __real_dlsym(library, name);
    if (sgemm_is_wrong && strcmp(name, "cblas_sgemm") == 0) {
        struct blas wrong = {.sgemm = sgemm_without_last_term};
        memcpy(&real.sgemm, &address, sizeof address);
        memcpy(&address, &wrong.sgemm, sizeof address);
    }
    return address;
}

static bool ready(struct device *device, const char *rule, struct status *status)
{
    return tensor_update_ready(device, rule_find(rule, status), status);
}

static void assert_muon_is_refused(struct device *device, const char *cause, const char *remedy)
{
    struct status status;
    assert_false(ready(device, "muon", &status));
    assert_int_equal(status.code, CODE_PRECONDITION);
    assert_non_null(strstr(status.message, "muon multiplies matrices, but OpenBLAS"));
    assert_non_null(strstr(status.message, cause));
    assert_non_null(strstr(status.message, remedy));
}

static void only_muon_loads_the_library_and_only_once(void **state)
{
    (void)state;
    struct status status;
    struct device *device = open_device("cpu", NULL, 1);
    opened = 0;
    assert_true(ready(device, "adamw", &status));
    assert_true(ready(device, "adafactor", &status));
    assert_true(device_check(device, &status));
    assert_int_equal(opened, 0);
    assert_true(ready(device, "muon", &status));
    assert_int_not_equal(opened, 0);
    opened = 0;
    assert_true(ready(device, "muon", &status));
    assert_int_equal(opened, 0);
    device->ops->close(device);
}

static void a_missing_library_can_be_installed_with_no_restart(void **state)
{
    (void)state;
    struct status status;
    struct device *device = open_device("cpu", NULL, 1);
    substitute = "/absent/libopenblas.so.0";
    assert_muon_is_refused(device, "No such file", "apt-get install libopenblas0");
    substitute = "libm.so.6";
    assert_muon_is_refused(device, "undefined symbol", "apt-get install libopenblas0");
    substitute = NULL;
    assert_true(ready(device, "muon", &status));
    device->ops->close(device);
}

static void a_library_that_multiplies_wrongly_is_refused_each_time(void **state)
{
    (void)state;
    struct device *device = open_device("cpu", NULL, 2);
    sgemm_is_wrong = true;
    for (int attempt = 0; attempt < 2; attempt++)
        assert_muon_is_refused(device, "wrong result", "OPENBLAS_CORETYPE");
    sgemm_is_wrong = false;
    device->ops->close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_muon_loads_the_library_and_only_once),
        cmocka_unit_test(a_missing_library_can_be_installed_with_no_restart),
        cmocka_unit_test(a_library_that_multiplies_wrongly_is_refused_each_time),
    };
    blas_prepare_environment();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
