/* The device suite's cases for what only a GPU has: a caller's streams and pointers, memory shared
 * between processes, and pinned host memory. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include <sys/mman.h>
#include <unistd.h>

#include "tests/kernels/cases.h"

enum {
    COUNT = 4099,
    /* The first block that the CUDA device locks ends here. */
    BLOCK_EDGE_BYTES = 8 << 20,
    PINNED_BYTES = BLOCK_EDGE_BYTES + (1 << 20),
};

void work_keeps_its_order_across_streams(void **state)
{
    struct device *device = device_of(state);
    struct test_array total = array_of(device, ON_DEVICE, DTYPE_F32, 1, &(float){1});
    struct operand one = {&(float){1}, DTYPE_F32, false};
    /* Doubling and adding one do not commute. */
    for (int repeat = 0; repeat < 10; repeat++) {
        device->ops->borrow(device, NULL);
        queue_addition(device, total.operand, total.operand, 1);
        device->ops->give_back(device);
        queue_addition(device, total.operand, one, 1);
    }
    assert_array_holds(&total, &(float){2047});
    array_free(&total);
}

void reaches_only_its_own_memory(void **state)
{
    struct device *device = device_of(state);
    struct status status;
    char *memory = device->ops->allocate(device, COUNT, &status);
    char *host = malloc(COUNT);
    assert_true(device->ops->reaches(device, memory, COUNT));
    assert_true(device->ops->reaches(device, memory + COUNT - 1, 1));
    assert_false(device->ops->reaches(device, memory, UINT64_C(1) << 40));
    assert_false(device->ops->reaches(device, memory, UINT64_MAX));
    assert_false(device->ops->reaches(device, host, COUNT));
    assert_false(device->ops->reaches(device, NULL, 1));
    finish(device);
    free(host);
    device->ops->release(device, memory, COUNT);
}

static struct test_array array_in(struct device *device, const struct shm *shm)
{
    return (struct test_array){device, {shm->base, DTYPE_F32, true}, .count = COUNT};
}

void shared_memory_outlives_its_creator(void **state)
{
    static const float zeros[COUNT];
    struct device *device = device_of(state);
    struct status status;
    struct shm *created = device->ops->create_shm(device, sizeof zeros, &status);
    assert_non_null(created);
    assert_true(created->on_device && created->bytes == sizeof zeros);
    assert_int_equal(fcntl(created->descriptor, F_GETFD), FD_CLOEXEC);
    struct shm *adopted =
        device->ops->adopt_shm(device, created->descriptor, sizeof zeros, &status);
    assert_non_null(adopted);
    assert_int_equal(adopted->descriptor, -1);
    struct test_array seen = array_in(device, adopted);
    assert_array_holds(&seen, zeros);

    uint64_t seed = 1;
    float *values = random_values(&seed, COUNT);
    queue_addition(device, array_in(device, created).operand,
                   (struct operand){values, DTYPE_F32, false}, COUNT);
    finish(device);
    created->free(created);
    assert_array_holds(&seen, values);
    adopted->free(adopted);
    free(values);
}

void refused_shared_memory_breaks_nothing(void **state)
{
    struct device *device = device_of(state);
    struct status status;
    assert_null(device->ops->create_shm(device, UINT64_C(1) << 40, &status));
    assert_int_equal(status.code, CODE_EXHAUSTED);
    assert_non_null(strstr(status.message, "1.0 TiB"));

    struct shm *small = device->ops->create_shm(device, COUNT * sizeof(float), &status);
    assert_non_null(small);
    assert_null(device->ops->adopt_shm(device, small->descriptor, 64 << 20, &status));
    assert_int_equal(status.code, CODE_UNSUPPORTED);
    int not_shm = open("/dev/null", O_RDWR | O_CLOEXEC);
    assert_null(device->ops->adopt_shm(device, not_shm, COUNT, &status));
    assert_int_equal(status.code, CODE_UNSUPPORTED);
    close(not_shm);

    struct test_array array = array_in(device, small);
    assert_array_holds(&array, (float[COUNT]){0});
    small->free(small);
}

/* Doubles the first `inside` values, then all of them, then the first `inside` again, with no wait
 * between. If only those first values are pinned, the calls alternate between working in place and
 * copying. */
static void check_pinned(struct device *device, char *start, uint64_t inside)
{
    uint64_t seed = inside;
    float *values = random_values(&seed, COUNT);
    struct operand operand = {memcpy(start, values, COUNT * sizeof *values), DTYPE_F32, false};
    queue_addition(device, operand, operand, inside);
    queue_addition(device, operand, operand, COUNT);
    queue_addition(device, operand, operand, inside);
    finish(device);
    for (uint64_t i = 0; i < COUNT; i++)
        values[i] *= i < inside ? 8.0F : 2.0F;
    assert_memory_equal(start, values, COUNT * sizeof *values);
    free(values);
}

void pinned_memory_gives_the_same_results(void **state)
{
    struct device *device = device_of(state);
    size_t mapped_bytes = PINNED_BYTES + COUNT * sizeof(float);
    char *memory =
        mmap(NULL, mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(memory != MAP_FAILED);
    for (int repeat = 0; repeat < 2; repeat++) {
        device->ops->pin(device, memory, PINNED_BYTES);
        check_pinned(device, memory, 100);
        check_pinned(device, memory + 1, 100);
        check_pinned(device, memory + BLOCK_EDGE_BYTES - 400, 100);
        check_pinned(device, memory + PINNED_BYTES - 400, 100);
        device->ops->unpin(device, memory);
        check_pinned(device, memory, 100);
    }
    munmap(memory, mapped_bytes);
}
