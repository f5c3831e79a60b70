/* Tests what only the CPU device has: a choice of instructions, a pool of threads, and arithmetic
 * on its caller's thread. */
#include <dirent.h>
#include <fenv.h>
#include <float.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/thread_pool.h"
#include "tests/kernels/fixture.h"

static void bad_requests_list_the_choices(void **state)
{
    (void)state;
    struct status status;
    assert_null(device_open("tpu", 1, &status));
    assert_string_equal(status.message,
                        "there is no device \"tpu\"; use auto, cpu, or cuda:K for GPU number K");
    static const char *const misspelt[] = {"cuda", "cuda:", "cuda:-1", "cuda:0x",
                                           "cuda:4294967296"};
    for (size_t i = 0; i < COUNT_OF(misspelt); i++) {
        assert_null(device_open(misspelt[i], 1, &status));
        assert_int_equal(status.code, CODE_INVALID);
    }
    assert_null(device_open("cuda:0", 1, &status));
    assert_non_null(strstr(status.message, "this build of Stepwell has no CUDA"));
    assert_int_equal(device_gpu_count(), 0);
    assert_null(device_open("cpu", 100000, &status));
    assert_string_equal(status.message, "100000 threads are too many; ask for at most 4096");
    setenv("STEPWELL_CPU_ISA", "sse", 1);
    assert_null(device_open("auto", 1, &status));
    assert_string_equal(status.message, "STEPWELL_CPU_ISA is \"sse\"; set it to portable, avx2 or "
                                        "avx512, or unset it");
}

static int count_threads(void)
{
    DIR *folder = opendir("/proc/self/task");
    assert_non_null(folder);
    int count = 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static void one_thread_starts_no_other(void **state)
{
    (void)state;
    int before = count_threads();
    struct device *device = open_device("cpu", "portable", 1);
    assert_string_equal(device->description, "cpu (portable, 1 thread)");
    assert_int_equal(count_threads(), before);
    device->ops->close(device);
}

static void the_callers_floating_point_mode_is_neither_used_nor_changed(void **state)
{
    (void)state;
    struct device *device = open_device("cpu", NULL, 1);
    float left[] = {1, FLT_MAX};
    float right[] = {0x1p-30F, FLT_MAX};
    struct operand operands[] = {{left, DTYPE_F32, false}, {right, DTYPE_F32, false}};
    struct task task = {2, operands, .source_count = 2, .sinks = operands, .sink_count = 1};
    fesetround(FE_UPWARD);
    feclearexcept(FE_ALL_EXCEPT);
    device->ops->combine(device, &task, 1);
    int raised = fetestexcept(FE_ALL_EXCEPT);
    volatile float one = 1;
    volatile float rounded_up = one + right[0];
    volatile float denormal = one * FLT_MIN / 2;
    fesetround(FE_TONEAREST);

    assert_true(left[0] == 1);
    assert_int_equal(raised, 0);
    assert_true(rounded_up > 1);
    assert_true(denormal > 0);
    device->ops->close(device);
}

struct thread_tally {
    pthread_barrier_t everyone;
    atomic_int calls;
    atomic_int open_to_signals;
};

static void count_thread(void *context)
{
    struct thread_tally *tally = context;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    tally->calls++;
    tally->open_to_signals += !sigismember(&blocked, SIGINT) || !sigismember(&blocked, SIGTERM);
    pthread_barrier_wait(&tally->everyone);
}

static void just_the_helpers_asked_for_come_with_signals_blocked(void **state)
{
    (void)state;
    struct status status;
    struct thread_pool *pool = thread_pool_open(3, &status);
    assert_non_null(pool);
    for (unsigned round = 0; round < 200; round++) {
        unsigned helpers = round % 5;
        unsigned threads = 1 + (helpers < 3 ? helpers : 3);
        struct thread_tally tally = {0};
        pthread_barrier_init(&tally.everyone, NULL, threads);
        thread_pool_run(pool, helpers, count_thread, &tally);
        pthread_barrier_destroy(&tally.everyone);
        assert_int_equal(tally.calls, threads);
        assert_int_equal(tally.open_to_signals, 1);
    }
    thread_pool_close(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_thread_starts_no_other),
        cmocka_unit_test(bad_requests_list_the_choices),
        cmocka_unit_test(the_callers_floating_point_mode_is_neither_used_nor_changed),
        cmocka_unit_test(just_the_helpers_asked_for_come_with_signals_blocked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
