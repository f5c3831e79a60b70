/* What the device suite cannot see of the CUDA device: how it treats its caller's thread and
 * stream, and what it asks of CUDA. This runs on the stand-in, so none of it is a result on a GPU.
 */
#include <stdlib.h>
#include <string.h>

#include <sys/mman.h>

#include <cuda_runtime_api.h>

#include "common/model/payload_io.h"
#include "tests/kernels/fixture.h"
#include "tests/standin/standin.h"

enum {
    COUNT = 4096,
    BYTES = COUNT * sizeof(float),
};

static int start_afresh(void **state)
{
    (void)state;
    unsetenv("STANDIN_FAIL");
    standin_restart();
    return 0;
}

static void inject(const char *failure)
{
    setenv("STANDIN_FAIL", failure, 1);
    standin_restart();
}

static void close_and_assert_nothing_is_held(struct device *device)
{
    device->ops->close(device);
    struct standin_counters held = standin_count();
    assert_int_equal(held.allocations + held.registrations + held.handles + held.reservations, 0);
    assert_int_equal(held.streams + held.events, 0);
}

static int current_gpu(void)
{
    int ordinal = -1;
    assert_int_equal(cudaGetDevice(&ordinal), cudaSuccess);
    return ordinal;
}

static void leaves_other_gpus_and_the_callers_choice_alone(void **state)
{
    (void)state;
    uint64_t contexts = standin_count().contexts;
    assert_int_equal(cudaSetDevice(1), cudaSuccess);
    struct device *device = open_device("cuda:2", NULL, 1);
    struct test_array array = array_of(device, ON_DEVICE, DTYPE_F32, 1, &(float){1});
    assert_int_equal(current_gpu(), 1);
    device->ops->borrow(device, NULL);
    queue_addition(device, array.operand, array.operand, 1);
    assert_int_equal(current_gpu(), 2);
    device->ops->give_back(device);
    assert_array_holds(&array, &(float){2});
    array_free(&array);

    void *foreign;
    assert_int_equal(cudaMalloc(&foreign, BYTES), cudaSuccess);
    assert_false(device->ops->reaches(device, foreign, BYTES));
    assert_int_equal(cudaFree(foreign), cudaSuccess);
    close_and_assert_nothing_is_held(device);
    assert_int_equal(current_gpu(), 1);
    assert_int_equal(standin_count().contexts - contexts, 2);
}

static bool is_released(void *released)
{
    return *(bool *)released;
}

static void assert_stays_working(struct device *device, uint64_t mark)
{
    struct status status;
    for (int poll = 0; poll < 100; poll++)
        assert_int_equal(device->ops->progress(device, mark, false, &status), DEVICE_WORKING);
}

static void a_call_is_one_launch_behind_the_callers_work(void **state)
{
    (void)state;
    static float values[COUNT];
    static struct task tasks[BATCH_TASKS];
    static struct operand operands[BATCH_TASKS];
    struct device *device = open_device("cuda:0", NULL, 1);
    for (size_t i = 0; i < BATCH_TASKS; i++) {
        values[i] = 1;
        operands[i] = (struct operand){&values[i], DTYPE_F32, false};
        tasks[i] = (struct task){1, .sinks = &operands[i], .sink_count = 1};
    }
    struct standin_counters before = standin_count();
    bool released = false;
    device->ops->borrow(device, NULL);
    standin_enqueue(NULL, is_released, &released);
    device->ops->combine(device, tasks, BATCH_TASKS);
    device->ops->give_back(device);
    assert_stays_working(device, device->ops->mark(device));
    released = true;
    finish(device);
    assert_true(values[0] == 0 && values[BATCH_TASKS - 1] == 0);
    struct standin_counters after = standin_count();
    assert_int_equal(after.launches - before.launches, 1);
    assert_int_equal(after.device_syncs, before.device_syncs);
    assert_int_equal(after.allocations, before.allocations);
    assert_int_equal(after.pageable_copies, before.pageable_copies);
    close_and_assert_nothing_is_held(device);
}

static bool set_last_byte(void *memory)
{
    ((char *)standin_reach(memory, BYTES))[BYTES - 1] = 1;
    return true;
}

static void checksums_are_one_launch_behind_the_callers_work(void **state)
{
    (void)state;
    enum {
        RANGES = 65536
    };
    static struct byte_range ranges[RANGES];
    static uint64_t checksums[RANGES];
    struct device *device = open_device("cuda:0", NULL, 1);
    struct status status;
    char *memory = device->ops->allocate(device, BYTES, &status);
    ranges[0] = (struct byte_range){memory, 1};
    ranges[1] = (struct byte_range){memory + 1, 1};
    ranges[RANGES - 1] = (struct byte_range){memory + BYTES - 1, 1};
    struct standin_counters before = standin_count();
    device->ops->borrow(device, NULL);
    standin_enqueue(NULL, set_last_byte, memory);
    assert_true(device_checksums(device, ranges, RANGES, checksums, &status));
    device->ops->give_back(device);
    assert_int_equal(checksums[0], checksums[1]);
    assert_int_not_equal(checksums[0], checksums[RANGES - 1]);
    struct standin_counters after = standin_count();
    assert_int_equal(after.launches - before.launches, 1);
    assert_int_equal(after.device_syncs, before.device_syncs);
    assert_int_equal(after.allocations, before.allocations);
    assert_int_equal(after.pageable_copies, before.pageable_copies);
    device->ops->release(device, memory, BYTES);
    close_and_assert_nothing_is_held(device);
}

/* Returns the bytes that came back through the ring. */
static uint64_t double_in_pinned_memory(uint64_t locked_blocks)
{
    const size_t mapped_bytes = 64 << 20;
    struct device *device = open_device("cuda:0", NULL, 1);
    float *memory =
        mmap(NULL, mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    device->ops->pin(device, memory, mapped_bytes);
    uint64_t before = standin_count().bytes_to_host;
    memory[COUNT - 1] = 3;
    struct operand operand = {memory, DTYPE_F32, false};
    queue_addition(device, operand, operand, COUNT);
    assert_int_equal(standin_count().registrations, locked_blocks);
    device->ops->unpin(device, memory);
    assert_true(memory[COUNT - 1] == 6);
    munmap(memory, mapped_bytes);
    close_and_assert_nothing_is_held(device);
    return standin_count().bytes_to_host - before;
}

static void pins_only_what_it_touches_and_copies_if_it_cannot(void **state)
{
    (void)state;
    assert_int_equal(double_in_pinned_memory(1), 0);
    inject("cudaHostRegister:1+");
    assert_int_equal(double_in_pinned_memory(0), BYTES);
}

static void a_mark_covers_the_callers_own_work_on_a_borrowed_stream(void **state)
{
    (void)state;
    struct device *device = open_device("cuda:0", NULL, 1);
    bool released = false;
    device->ops->borrow(device, NULL);
    standin_enqueue(NULL, is_released, &released);
    uint64_t mark = device->ops->mark(device);
    device->ops->give_back(device);
    assert_stays_working(device, mark);
    released = true;
    struct status status;
    assert_true(device_wait(device, mark, &status));
    close_and_assert_nothing_is_held(device);
}

static void a_stream_of_another_gpu_is_named_as_the_cause(void **state)
{
    (void)state;
    cudaStream_t foreign;
    assert_int_equal(cudaSetDevice(1), cudaSuccess);
    assert_int_equal(cudaStreamCreateWithFlags(&foreign, cudaStreamNonBlocking), cudaSuccess);
    struct device *device = open_device("cuda:0", NULL, 1);
    struct operand value = {&(float){1}, DTYPE_F32, false};
    struct status status;
    device->ops->borrow(device, foreign);
    assert_false(device_copy(device, value, value, 1, &status));
    device->ops->give_back(device);
    assert_non_null(strstr(status.message, "the stream is not one of cuda:0's"));
    assert_int_equal(cudaStreamDestroy(foreign), cudaSuccess);
    close_and_assert_nothing_is_held(device);
}

static void a_first_launch_that_fails_is_reported(void **state)
{
    (void)state;
    inject("cudaLaunchKernel:1");
    struct device *device = open_device("cuda:0", NULL, 1);
    struct operand value = {&(float){1}, DTYPE_F32, false};
    for (int repeat = 0; repeat < 2; repeat++) {
        struct status status = {0};
        assert_false(device_copy(device, value, value, 1, &status));
        assert_non_null(strstr(status.message, "cuda:0 failed while launching a kernel"));
        assert_null(device->ops->allocate(device, BYTES, &status));
        assert_int_equal(status.code, CODE_INTERNAL);
    }
    device->ops->close(device);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup(name, start_afresh)
    const struct CMUnitTest tests[] = {
        TEST(leaves_other_gpus_and_the_callers_choice_alone),
        TEST(a_call_is_one_launch_behind_the_callers_work),
        TEST(checksums_are_one_launch_behind_the_callers_work),
        TEST(pins_only_what_it_touches_and_copies_if_it_cannot),
        TEST(a_first_launch_that_fails_is_reported),
        TEST(a_mark_covers_the_callers_own_work_on_a_borrowed_stream),
        TEST(a_stream_of_another_gpu_is_named_as_the_cause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
