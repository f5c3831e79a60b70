/* The stand-in is strict: each mistake that it is there to catch is made here, and caught. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/standin/probes.h"
#include "tests/standin/standin.h"

#include "tests/check.h"

#define assert_ok(call) assert_int_equal(call, 0)

enum {
    WORDS = PROBE_THREADS,
    BYTES = WORDS * sizeof(uint32_t),
    GRANULE = 2 << 20,
};

static const CUmemAllocationProp shareable = {
    .type = CU_MEM_ALLOCATION_TYPE_PINNED,
    .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE},
};

/* What each test starts with. `pinned` counts from 1, and `result` is zero. */
static uint32_t *on_device, *pinned, *result;
static cudaStream_t stream, other;
static cudaEvent_t event;

static int set_up(void **state)
{
    (void)state;
    assert_ok(cudaMalloc((void **)&on_device, BYTES));
    assert_ok(cudaHostAlloc((void **)&pinned, BYTES, 0));
    assert_ok(cudaHostAlloc((void **)&result, BYTES, 0));
    assert_ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    assert_ok(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    assert_ok(cudaEventCreateWithFlags(&event, 0));
    for (uint32_t i = 0; i < WORDS; i++) {
        pinned[i] = i + 1;
        result[i] = 0;
    }
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    cudaFree(on_device);
    cudaFreeHost(pinned);
    cudaFreeHost(result);
    cudaStreamDestroy(stream);
    cudaStreamDestroy(other);
    cudaEventDestroy(event);
    unsetenv("STANDIN_FAIL");
    unsetenv("STANDIN_NO_PEERS");
    unsetenv("STANDIN_NO_SHARING");
    standin_restart();
    struct standin_counters left = standin_count();
    return left.device_bytes || left.allocations || left.streams || left.events || left.handles ||
           left.reservations || left.registrations;
}

static void restart_with(const char *variable, const char *value)
{
    setenv(variable, value, true);
    standin_restart();
}

static cudaError_t launch(enum probe probe, uint32_t *to, const uint32_t *from, unsigned threads)
{
    struct probe_parameter parameter = {probe, to, from};
    return cudaLaunchKernel(probe_address(), (dim3){1, 1, 1}, (dim3){threads, 1, 1},
                            (void *[]){&parameter}, 0, stream);
}

static void run(enum probe probe, uint32_t *to, const uint32_t *from, unsigned threads)
{
    assert_ok(launch(probe, to, from, threads));
    assert_ok(cudaStreamSynchronize(stream));
}

static void copy(void *to, const void *from, cudaStream_t on)
{
    assert_ok(cudaMemcpyAsync(to, from, BYTES, cudaMemcpyDefault, on));
}

static CUresult grant(const uint32_t *mapped, int gpu, CUmemAccess_flags flags)
{
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu}, flags};
    return cuMemSetAccess((uintptr_t)mapped, GRANULE, &access, 1);
}

static uint32_t *map(CUmemGenericAllocationHandle handle, CUmemAccess_flags flags)
{
    CUdeviceptr address;
    assert_ok(cuMemAddressReserve(&address, GRANULE, 0, 0, 0));
    assert_ok(cuMemMap(address, GRANULE, 0, handle, 0));
    assert_ok(cuMemRelease(handle));
    assert_ok(grant((uint32_t *)(uintptr_t)address, 0, flags));
    return (uint32_t *)(uintptr_t)address;
}

static void unmap(const uint32_t *mapped)
{
    assert_ok(cuMemUnmap((uintptr_t)mapped, GRANULE));
    assert_ok(cuMemAddressFree((uintptr_t)mapped, GRANULE));
}

/* ---- Mistakes that end the process */

static void *read_word(void *word)
{
    result[0] = *(volatile uint32_t *)word;
    return NULL;
}

static void host_reads_device_memory(void)
{
    run(PROBE_COPY, on_device, pinned, WORDS);
    read_word(on_device);
}

static void host_function_reads_device_memory(void)
{
    assert_ok(launch(PROBE_COPY, on_device, pinned, WORDS));
    assert_ok(cudaLaunchHostFunc(stream, (cudaHostFn_t)(void (*)(void))read_word, on_device));
    assert_ok(cudaStreamSynchronize(stream));
}

static void another_thread_reads_device_memory(void)
{
    pthread_t thread;
    run(PROBE_COPY, on_device, pinned, WORDS);
    assert_ok(pthread_create(&thread, NULL, read_word, on_device));
    pthread_join(thread, NULL);
}

static void kernel_reads_pageable_memory(void)
{
    static uint32_t pageable[WORDS];
    run(PROBE_COPY, on_device, pageable, WORDS);
}

static void kernel_writes_one_word_too_far(void)
{
    run(PROBE_COPY, on_device + 1, pinned, WORDS);
}

static void kernel_reads_freed_memory(void)
{
    assert_ok(cudaFree(on_device));
    run(PROBE_COPY, result, on_device, WORDS);
}

static void kernel_outlives_a_registration(void)
{
    static uint32_t registered[WORDS];
    assert_ok(cudaHostRegister(registered, BYTES, 0));
    assert_ok(launch(PROBE_COPY, on_device, registered, WORDS));
    assert_ok(cudaHostUnregister(registered));
    assert_ok(cudaStreamSynchronize(stream));
}

static void kernel_reads_another_gpu(void)
{
    assert_ok(cudaSetDevice(1));
    assert_ok(cudaStreamCreate(&stream));
    run(PROBE_COPY, result, on_device, WORDS);
}

static void kernel_writes_a_read_only_mapping(void)
{
    CUmemGenericAllocationHandle handle;
    assert_ok(cuMemCreate(&handle, GRANULE, &shareable, 0));
    run(PROBE_COPY, map(handle, CU_MEM_ACCESS_FLAGS_PROT_READ), pinned, WORDS);
}

static void kernel_loads_a_misaligned_vector(void)
{
    run(PROBE_COPY_VECTORS, on_device, pinned + 2, 1);
}

static void kernel_shuffles_with_half_a_warp(void)
{
    run(PROBE_SHUFFLE_ALONE, NULL, NULL, WORDS);
}

static void copy_has_the_wrong_direction(void)
{
    cudaMemcpy(on_device, pinned, BYTES, cudaMemcpyDeviceToHost);
}

static void stream_is_used_once_destroyed(void)
{
    assert_ok(cudaStreamDestroy(stream));
    cudaStreamQuery(stream);
}

#define MISTAKE(name, message) \
    {                          \
#name, name, message   \
    }

static const struct mistake {
    const char *name;
    void (*make)(void);
    const char *message; /* part of the abort's message, or NULL for a segmentation fault */
} mistakes[] = {
    MISTAKE(host_reads_device_memory, NULL),
    MISTAKE(host_function_reads_device_memory, NULL),
    MISTAKE(another_thread_reads_device_memory, NULL),
    MISTAKE(kernel_reads_pageable_memory, "pageable"),
    MISTAKE(kernel_writes_one_word_too_far, "wrote 4 bytes"),
    MISTAKE(kernel_reads_freed_memory, "freed"),
    MISTAKE(kernel_outlives_a_registration, "pageable"),
    MISTAKE(kernel_reads_another_gpu, "on GPU 1 read"),
    MISTAKE(kernel_writes_a_read_only_mapping, "no such access"),
    MISTAKE(kernel_loads_a_misaligned_vector, "misaligned"),
    MISTAKE(kernel_shuffles_with_half_a_warp, "never came"),
    MISTAKE(copy_has_the_wrong_direction, "of kind"),
    MISTAKE(stream_is_used_once_destroyed, "destroyed"),
};

static int make_mistake(const char *name)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    signal(SIGSEGV, SIG_DFL);
    set_up(NULL);
    for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; i++)
        if (strcmp(mistakes[i].name, name) == 0)
            mistakes[i].make();
    return 0;
}

/* Makes the mistake in a new run of this program, since CUDA does not survive a fork. Returns the
 * wait status, and puts the run's standard error in `output`. */
static int outcome_of(const struct mistake *mistake, char *output, size_t size)
{
    FILE *errors = tmpfile();
    assert_non_null(errors);
    pid_t child = fork();
    if (child == 0) {
        dup2(fileno(errors), STDERR_FILENO);
        _exit(execl("/proc/self/exe", "standin_test", mistake->name, NULL));
    }
    int outcome;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_true(pread(fileno(errors), output, size - 1, 0) >= 0);
    fclose(errors);
    return outcome;
}

static void each_mistake_ends_the_process(void **state)
{
    (void)state;
    for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; i++) {
        char output[512] = "";
        int outcome = outcome_of(&mistakes[i], output, sizeof output);
        const char *message = mistakes[i].message;
        if (!WIFSIGNALED(outcome) || WTERMSIG(outcome) != (message ? SIGABRT : SIGSEGV))
            fail_msg("%s ended with status %d: %s", mistakes[i].name, outcome, output);
        assert_contains(output, message ? message : "");
    }
}

/* ---- Streams */

static void work_waits_until_it_is_asked_for_twice(void **state)
{
    (void)state;
    assert_ok(launch(PROBE_COPY, result, pinned, WORDS));
    assert_int_equal(cudaStreamQuery(stream), cudaErrorNotReady);
    assert_int_equal(result[0], 0);
    assert_ok(cudaStreamQuery(stream));
    assert_memory_equal(result, pinned, BYTES);
}

static void pinned_sources_are_read_late_and_pageable_ones_at_once(void **state)
{
    (void)state;
    copy(on_device, pinned, NULL);
    pinned[0] = 7;
    assert_ok(cudaMemcpy(result, on_device, BYTES, cudaMemcpyDeviceToHost));
    assert_int_equal(result[0], 7);

    uint32_t pageable[WORDS] = {8};
    copy(on_device, pageable, NULL);
    pageable[0] = 9;
    assert_ok(cudaMemcpy(result, on_device, BYTES, cudaMemcpyDeviceToHost));
    assert_int_equal(result[0], 8);
}

static void a_stream_sees_only_what_it_waited_for(void **state)
{
    (void)state;
    copy(on_device, pinned, other);
    assert_ok(cudaEventRecord(event, other));
    assert_ok(cudaMemsetAsync(on_device, 0, BYTES, other));
    run(PROBE_COPY, result, on_device, WORDS);
    assert_int_equal(result[0], 0xdbdbdbdb);

    assert_ok(cudaStreamWaitEvent(stream, event, 0));
    assert_ok(cudaEventRecord(event, other));
    run(PROBE_COPY, result, on_device, WORDS);
    assert_memory_equal(result, pinned, BYTES);
}

static void the_default_stream_waits_only_for_blocking_streams(void **state)
{
    (void)state;
    cudaStream_t blocking;
    assert_ok(cudaStreamCreate(&blocking));
    copy(on_device, pinned, blocking);
    assert_ok(cudaMemsetAsync(on_device, 0, BYTES, stream));
    copy(result, on_device, NULL);
    assert_ok(cudaEventRecord(event, blocking));
    assert_ok(cudaEventSynchronize(event));
    assert_memory_equal(result, pinned, BYTES);
    assert_ok(cudaStreamDestroy(blocking));
}

static bool write_on_third_poll(void *polls)
{
    if (++*(int *)polls < 3)
        return false;
    *(uint32_t *)standin_reach(on_device, BYTES) = 42;
    return true;
}

static void an_unfinished_poll_blocks_its_stream_but_not_a_query(void **state)
{
    (void)state;
    int polls = 0;
    standin_enqueue(stream, write_on_third_poll, &polls);
    copy(result, on_device, stream);
    while (polls == 0)
        assert_int_equal(cudaStreamQuery(stream), cudaErrorNotReady);
    assert_ok(cudaStreamSynchronize(stream));
    assert_int_equal(result[0], 42);
}

/* ---- The grid */

static void warps_and_blocks_cooperate_only_through_barriers(void **state)
{
    (void)state;
    run(PROBE_SUM, &result[0], pinned, WORDS);
    assert_int_equal(result[0], WORDS * (WORDS + 1) / 2);
    run(PROBE_SUM_UNFENCED, &result[1], pinned, WORDS);
    assert_int_not_equal(result[1], result[0]);
}

static void kernels_flush_denormals(void **state)
{
    (void)state;
    pinned[0] = 0x00800000;
    pinned[1] = 0x01000000;
    run(PROBE_HALVE, result, pinned, 2);
    assert_int_equal(result[0], 0);
    assert_int_equal(result[1], 0x00800000);
}

static void launches_keep_to_their_limits(void **state)
{
    (void)state;
    assert_int_equal(launch(PROBE_COPY, result, pinned, 0), cudaErrorInvalidConfiguration);
    assert_int_equal(launch(PROBE_COPY, result, pinned, WORDS + 1), cudaErrorInvalidConfiguration);
    assert_ok(cudaSetDevice(1));
    assert_int_equal(launch(PROBE_COPY, result, pinned, 1), cudaErrorInvalidResourceHandle);
    assert_int_equal(cudaEventRecord(event, NULL), cudaErrorInvalidResourceHandle);
}

/* ---- Memory and failures */

static uint32_t word_seen_by_an_importer(void)
{
    CUmemGenericAllocationHandle handle;
    int descriptor;
    assert_ok(cuMemCreate(&handle, GRANULE, &shareable, 0));
    assert_ok(cuMemExportToShareableHandle(&descriptor, handle, shareable.requestedHandleTypes, 0));
    uint32_t *exported = map(handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    run(PROBE_COPY, exported, pinned, WORDS);
    unmap(exported);

    assert_ok(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)descriptor,
                                             shareable.requestedHandleTypes));
    close(descriptor);
    uint32_t *imported = map(handle, CU_MEM_ACCESS_FLAGS_PROT_READ);
    run(PROBE_COPY, result, imported, WORDS);
    unmap(imported);
    return result[0];
}

static void a_descriptor_carries_memory_unless_told_not_to(void **state)
{
    (void)state;
    assert_int_equal(word_seen_by_an_importer(), pinned[0]);
    restart_with("STANDIN_NO_SHARING", "1");
    assert_int_not_equal(word_seen_by_an_importer(), pinned[0]);
}

static void mappings_keep_to_granules_and_peers(void **state)
{
    (void)state;
    CUmemGenericAllocationHandle handle;
    assert_int_equal(cuMemCreate(&handle, GRANULE / 2, &shareable, 0), CUDA_ERROR_INVALID_VALUE);
    assert_ok(cuMemCreate(&handle, GRANULE, &shareable, 0));
    uint32_t *mapped = map(handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    assert_ok(grant(mapped, 1, CU_MEM_ACCESS_FLAGS_PROT_READ));
    restart_with("STANDIN_NO_PEERS", "1");
    assert_int_equal(grant(mapped, 2, CU_MEM_ACCESS_FLAGS_PROT_READ), CUDA_ERROR_INVALID_DEVICE);
    unmap(mapped);
}

static void a_copy_stays_within_one_registration(void **state)
{
    (void)state;
    static char halves[BYTES];
    assert_ok(cudaHostRegister(halves, BYTES / 2, 0));
    assert_int_equal(cudaHostRegister(halves, BYTES, 0), cudaErrorHostMemoryAlreadyRegistered);
    assert_int_equal(cudaMemcpy(on_device, halves, BYTES, cudaMemcpyDefault),
                     cudaErrorInvalidValue);
    assert_ok(cudaHostUnregister(halves));
}

static void freeing_counts_as_a_wait_for_the_whole_gpu(void **state)
{
    (void)state;
    void *memory;
    uint64_t before = standin_count().device_syncs;
    assert_ok(cudaMalloc(&memory, 1));
    copy(result, pinned, stream);
    assert_ok(cudaFree(memory));
    assert_int_equal(standin_count().device_syncs, before + 1);
    assert_memory_equal(result, pinned, BYTES);
}

static void a_failed_launch_is_sticky_and_a_failed_allocation_is_not(void **state)
{
    (void)state;
    void *memory;
    restart_with("STANDIN_FAIL", "cudaMalloc:1,cudaLaunchKernel:2");
    assert_int_equal(cudaMalloc(&memory, 1), cudaErrorMemoryAllocation);
    run(PROBE_COPY, on_device, pinned, WORDS);
    assert_int_equal(launch(PROBE_COPY, on_device, pinned, WORDS), cudaErrorLaunchFailure);
    assert_int_equal(cudaGetLastError(), cudaErrorLaunchFailure);
    assert_int_equal(cudaMalloc(&memory, 1), cudaErrorLaunchFailure);
}

int main(int count, char **arguments)
{
    if (count > 1)
        return make_mistake(arguments[1]);
#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest cases[] = {
        cmocka_unit_test(each_mistake_ends_the_process),
        CASE(work_waits_until_it_is_asked_for_twice),
        CASE(pinned_sources_are_read_late_and_pageable_ones_at_once),
        CASE(a_stream_sees_only_what_it_waited_for),
        CASE(the_default_stream_waits_only_for_blocking_streams),
        CASE(an_unfinished_poll_blocks_its_stream_but_not_a_query),
        CASE(warps_and_blocks_cooperate_only_through_barriers),
        CASE(kernels_flush_denormals),
        CASE(launches_keep_to_their_limits),
        CASE(a_descriptor_carries_memory_unless_told_not_to),
        CASE(mappings_keep_to_granules_and_peers),
        CASE(a_copy_stays_within_one_registration),
        CASE(freeing_counts_as_a_wait_for_the_whole_gpu),
        CASE(a_failed_launch_is_sticky_and_a_failed_allocation_is_not),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
