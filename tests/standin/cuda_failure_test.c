/* Tests the CUDA device on machines that lack something, and when calls fail. The device must name
 * the cause, keep working if it can, and leave nothing behind. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/batch.h"
#include "kernels/device.h"
#include "kernels/tensor_update.h"
#include "tests/standin/standin.h"

#include "tests/check.h"

enum {
    ELEMENTS = 1024,
    BYTES = ELEMENTS * sizeof(float),
};

static struct status status;

/* Restarts the stand-in with only this variable set, or with none if it is NULL. */
static void simulate(const char *variable, const char *value)
{
    static const char *previous;
    if (previous)
        unsetenv(previous);
    if (variable)
        setenv(variable, value, true);
    previous = variable;
    standin_restart();
}

static void assert_nothing_held(void)
{
    struct standin_counters held = standin_count();
    assert_int_equal(held.device_bytes, 0);
    assert_int_equal(held.allocations + held.registrations, 0);
    assert_int_equal(held.handles + held.reservations, 0);
    assert_int_equal(held.streams + held.events, 0);
}

static struct device *open_gpu(const char *name)
{
    struct device *device = device_open(name, 0, &status);
    if (!device)
        fail_msg("%s", status.message);
    return device;
}

static void close_gpu(struct device *device)
{
    device->ops->close(device);
    assert_nothing_held();
}

static void copy(struct device *device, struct operand sink, struct operand source)
{
    struct task task = {ELEMENTS, &source, .source_count = 1, .sink_count = 1, .sinks = &sink};
    device->ops->combine(device, &task, 1);
}

/* Sends some numbers to the device's memory and back. Returns false only if the device is
 * broken. */
static bool round_trip(struct device *device, void *memory)
{
    static _Alignas(4096) float sent[ELEMENTS];
    static float received[ELEMENTS];
    for (size_t i = 0; i < ELEMENTS; i++)
        sent[i] += (float)i;
    device->ops->pin(device, sent, BYTES);
    copy(device, (struct operand){memory, DTYPE_F32, true},
         (struct operand){sent, DTYPE_F32, false});
    copy(device, (struct operand){received, DTYPE_F32, false},
         (struct operand){memory, DTYPE_F32, true});
    bool arrived = device_wait(device, device->ops->mark(device), &status);
    device->ops->unpin(device, sent);
    if (arrived)
        assert_memory_equal(received, sent, BYTES);
    return arrived;
}

static bool works(struct device *device)
{
    void *memory = device->ops->allocate(device, BYTES, &status);
    if (!memory)
        return false;
    bool worked = round_trip(device, memory);
    device->ops->release(device, memory, BYTES);
    return worked;
}

static void each_refusal_to_open_names_its_cause(void **state)
{
    (void)state;
    static const struct {
        const char *variable, *value, *cause;
        bool auto_takes_cpu;
    } machines[] = {
        {"STANDIN_DRIVER", "0", "no NVIDIA driver", true},
        {"STANDIN_GPUS", "0", "shows no GPU", true},
        {"STANDIN_DRIVER", "11080", "too old: it runs CUDA 11.8", false},
        {"STANDIN_MEMORY_MIB", "1", "only 1.0 MiB", false},
        {"STANDIN_FAIL", "cudaGetDeviceCount:1+", "driver combination", false},
        {"STANDIN_FAIL", "cudaSetDevice:1+", "busy or unavailable", false},
        {"STANDIN_FAIL", "cudaGetDriverEntryPointByVersion:3+", "upgrade the driver", false},
        {"STANDIN_FAIL", "cudaFuncGetAttributes:1+", "no kernel image", false},
        {"STANDIN_FAIL", "cudaHostAlloc:2+", "cannot pin", false},
    };
    for (size_t i = 0; i < sizeof machines / sizeof *machines; i++) {
        simulate(machines[i].variable, machines[i].value);
        assert_null(device_open("cuda:0", 0, &status));
        assert_contains(status.message, machines[i].cause);
        struct device *chosen = device_open("auto", 1, &status);
        assert_int_equal(chosen && chosen->host_memory, machines[i].auto_takes_cpu);
        if (chosen)
            chosen->ops->close(chosen);
        assert_nothing_held();
    }
}

static void only_the_gpu_that_is_named_is_touched(void **state)
{
    (void)state;
    simulate("STANDIN_GPUS", "2");
    assert_null(device_open("cuda:2", 0, &status));
    assert_status(&status, CODE_INVALID, "sees 2 GPUs");
    assert_int_equal(standin_count().contexts, 0);
    struct device *device = open_gpu("cuda:1");
    assert_true(works(device));
    close_gpu(device);
    assert_int_equal(standin_count().contexts, 1);
}

static void running_out_of_memory_breaks_nothing(void **state)
{
    (void)state;
    simulate("STANDIN_MEMORY_MIB", "100");
    struct device *device = open_gpu("cuda:0");
    assert_null(device->ops->allocate(device, 200 << 20, &status));
    assert_status(&status, CODE_EXHAUSTED, "200.0 MiB of memory is needed");
    assert_contains(status.message, "of its 100.0 MiB is free");
    assert_null(device->ops->create_shm(device, 300 << 20, &status));
    assert_status(&status, CODE_EXHAUSTED, "300.0 MiB of memory is needed");
    assert_true(works(device));
    close_gpu(device);
}

static void memory_that_cannot_be_pinned_is_copied(void **state)
{
    (void)state;
    simulate("STANDIN_FAIL", "cudaHostRegister:1+");
    struct standin_counters before = standin_count();
    struct device *device = open_gpu("cuda:0");
    assert_true(works(device));
    close_gpu(device);
    assert_true(standin_count().injected_failures > before.injected_failures);
}

static void a_fault_is_reported_for_good(void **state)
{
    (void)state;
    simulate("STANDIN_FAIL", "cudaEventSynchronize:1");
    struct device *device = open_gpu("cuda:0");
    for (int attempt = 0; attempt < 2; attempt++) {
        assert_false(works(device));
        assert_status(&status, CODE_INTERNAL, "illegal memory access");
    }
    close_gpu(device);
}

static void a_region_that_cannot_be_adopted_breaks_nothing(void **state)
{
    (void)state;
    simulate("STANDIN_NO_PEERS", "1");
    struct device *owner = open_gpu("cuda:0");
    struct device *peer = open_gpu("cuda:1");
    struct shm *shm = owner->ops->create_shm(owner, BYTES, &status);
    assert_non_null(shm);
    assert_null(peer->ops->adopt_shm(peer, shm->descriptor, BYTES, &status));
    assert_status(&status, CODE_UNSUPPORTED, "cannot reach the GPU");
    assert_null(owner->ops->adopt_shm(owner, shm->descriptor, 1 << 30, &status));
    assert_status(&status, CODE_UNSUPPORTED, "size");
    assert_null(owner->ops->adopt_shm(owner, STDERR_FILENO, BYTES, &status));
    assert_status(&status, CODE_UNSUPPORTED, "cannot open the region");
    shm->free(shm);
    assert_true(works(owner) && works(peer));
    peer->ops->close(peer);
    close_gpu(owner);
}

static void a_gpu_that_cannot_share_still_works(void **state)
{
    (void)state;
    simulate("STANDIN_NO_VMM", "1");
    struct device *device = open_gpu("cuda:0");
    assert_null(device->ops->create_shm(device, BYTES, &status));
    assert_status(&status, CODE_UNSUPPORTED, "cannot share its memory");
    assert_true(works(device));
    close_gpu(device);
}

static void the_self_check_catches_one_wrong_bit_from_any_kernel(void **state)
{
    (void)state;
    static const char *const kernels[][2] = {{"combine", "for a conversion"},
                                             {"measure", "for the 1-norm"},
                                             {"update", "for sgd"},
                                             {"run_elementwise", "for adafactor"},
                                             {"checksum", "for a checksum"}};
    for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++) {
        simulate("STANDIN_WRONG_BIT", kernels[i][0]);
        struct device *device = open_gpu("cuda:0");
        assert_false(device_check(device, &status));
        assert_status(&status, CODE_INTERNAL, kernels[i][1]);
        close_gpu(device);
    }
    simulate(NULL, NULL);
    struct device *device = open_gpu("cuda:0");
    assert_true(device_check(device, &status));
    close_gpu(device);
}

static bool takes_a_checksum(struct device *device)
{
    void *memory = device->ops->allocate(device, BYTES, &status);
    if (!memory)
        return false;
    uint64_t checksum = 0;
    bool taken =
        device_checksums(device, &(struct byte_range){memory, BYTES}, 1, &checksum, &status);
    assert_true(!taken || checksum != 0);
    device->ops->release(device, memory, BYTES);
    return taken;
}

static bool has_cublas_standin(void)
{
    const char *library = getenv("STEPWELL_CUBLAS_LIBRARY");
    return library && strcmp(library, "none") != 0;
}

static bool steps_by_muon(struct device *device)
{
    static const uint64_t sizes[] = {2, 3};
    const struct tensor_shape shape = {sizes, 2};
    const struct rule *rule = rule_find("muon", &status);
    double options[RULE_MAX_OPTIONS];
    for (uint32_t i = 0; i < rule->option_count; i++)
        options[i] = strcmp(rule->options[i].name, "ns_steps") == 0 ? 1 : rule->options[i].initial;
    if (!tensor_update_ready(device, rule, &status))
        return false;
    uint64_t bytes = 2 * BYTES + tensor_update_workspace_bytes(device, rule, shape);
    float *memory = device->ops->allocate(device, bytes, &status);
    if (!memory)
        return false;
    struct tensor_update update;
    tensor_update_begin(&update, device, rule, options, (struct rule_history){0}, shape, memory,
                        (float *[]){memory + ELEMENTS}, memory + 2 * ELEMENTS);
    assert_true(tensor_update_advance(&update, &(uint64_t){0}));
    bool finished = device_wait(device, device->ops->mark(device), &status);
    device->ops->release(device, memory, bytes);
    return finished;
}

static void a_gpu_without_cublas_runs_the_other_rules(void **state)
{
    (void)state;
    if (!has_cublas_standin())
        skip();
    static const struct {
        const char *variable, *value, *cause, *remedy;
    } machines[] = {
        {"STEPWELL_CUBLAS_LIBRARY", "/absent/libcublas.so", "cannot be loaded (/absent/",
         "install"},
        {"STEPWELL_CUBLAS_LIBRARY", "libm.so.6", "cublasCreate_v2", "install"},
        {"STANDIN_CUBLAS_FAIL", "cublasCreate_v2", "not initialized", "nvidia-smi"},
        {"STANDIN_CUBLAS_FAIL", "cublasSetMathMode", "does not start", "nvidia-smi"},
        {"STANDIN_CUBLAS_FAIL", "cublasGemmEx", "the kernel did not launch", "nvidia-smi"},
        {"STANDIN_MEMORY_MIB", "60", "32.0 MiB of memory is needed", "free some"},
    };
    char library[4096];
    snprintf(library, sizeof library, "%s", getenv("STEPWELL_CUBLAS_LIBRARY"));
    for (size_t i = 0; i < sizeof machines / sizeof *machines; i++) {
        simulate(machines[i].variable, machines[i].value);
        struct device *device = open_gpu("cuda:0");
        assert_false(steps_by_muon(device));
        assert_contains(status.message, "muon multiplies matrices, but cuBLAS");
        assert_contains(status.message, machines[i].cause);
        assert_contains(status.message, machines[i].remedy);
        assert_true(tensor_update_ready(device, rule_find("adafactor", &status), &status));
        assert_true(works(device));
        close_gpu(device);
        simulate(NULL, NULL);
        setenv("STEPWELL_CUBLAS_LIBRARY", library, true);
    }
}

static void a_product_that_fails_breaks_the_gpu(void **state)
{
    (void)state;
    if (!has_cublas_standin())
        skip();
    simulate(NULL, NULL);
    struct device *device = open_gpu("cuda:0");
    assert_true(steps_by_muon(device));
    setenv("STANDIN_CUBLAS_FAIL", "cublasGemmEx", true);
    assert_false(steps_by_muon(device));
    unsetenv("STANDIN_CUBLAS_FAIL");
    assert_status(&status, CODE_INTERNAL, "while multiplying matrices: the kernel did not launch");
    close_gpu(device);
}

static bool shares(struct device *device)
{
    struct shm *made = device->ops->create_shm(device, BYTES, &status);
    if (!made)
        return false;
    struct shm *adopted = device->ops->adopt_shm(device, made->descriptor, BYTES, &status);
    made->free(made);
    if (!adopted)
        return false;
    bool worked = round_trip(device, adopted->base);
    adopted->free(adopted);
    return worked;
}

static bool open_use_and_close(void)
{
    struct device *device = device_open("cuda:0", 0, &status);
    if (!device)
        return false;
    bool succeeded = works(device);
    if (succeeded)
        succeeded = shares(device);
    if (succeeded)
        succeeded = takes_a_checksum(device);
    if (succeeded && has_cublas_standin())
        succeeded = steps_by_muon(device);
    device->ops->close(device);
    return succeeded;
}

static void any_one_call_may_fail(void **state)
{
    (void)state;
    for (unsigned use = 1;; use++) {
        char failure[32];
        snprintf(failure, sizeof failure, "any:%u", use);
        simulate("STANDIN_FAIL", failure);
        uint64_t injected = standin_count().injected_failures;
        status = (struct status){0};
        bool succeeded = open_use_and_close();
        assert_nothing_held();
        if (standin_count().injected_failures == injected) {
            assert_true(succeeded && use > 1);
            return;
        }
        assert_true(succeeded || (status.code != CODE_OK && status.message[0]));
    }
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        cmocka_unit_test(each_refusal_to_open_names_its_cause),
        cmocka_unit_test(only_the_gpu_that_is_named_is_touched),
        cmocka_unit_test(running_out_of_memory_breaks_nothing),
        cmocka_unit_test(memory_that_cannot_be_pinned_is_copied),
        cmocka_unit_test(a_fault_is_reported_for_good),
        cmocka_unit_test(a_region_that_cannot_be_adopted_breaks_nothing),
        cmocka_unit_test(a_gpu_that_cannot_share_still_works),
        cmocka_unit_test(the_self_check_catches_one_wrong_bit_from_any_kernel),
        cmocka_unit_test(a_gpu_without_cublas_runs_the_other_rules),
        cmocka_unit_test(a_product_that_fails_breaks_the_gpu),
        cmocka_unit_test(any_one_call_may_fail),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
