/* The runtime's allocations, on the device and pinned. */
#include <string.h>
#include <sys/mman.h>

#include "tests/standin/address_space.h"
#include "tests/standin/call.h"
#include "tests/standin/context.h"
#include "tests/standin/stream.h"

enum {
    /* This is all that CUDA promises, so allocations have this alignment and no better. */
    ALIGNMENT = 256,
    EVERY_GPU = (1 << MAX_GPUS) - 1,
};

/* Returns the size of an allocation's mapping: a guard page, the pages that hold the bytes, and
 * another guard page. */
static size_t mapping_size(size_t bytes)
{
    return (ALIGNMENT + bytes + 3 * page_bytes() - 1) / page_bytes() * page_bytes();
}

static int add_allocation(void **pointer, size_t bytes, enum range_origin origin, unsigned users)
{
    size_t mapped_bytes = mapping_size(bytes);
    char *guard = mmap(NULL, mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (guard == MAP_FAILED)
        misuse("the host cannot map %zu bytes", mapped_bytes);
    char *start = guard + page_bytes() + ALIGNMENT;
    if (mprotect(guard + page_bytes(), mapped_bytes - 2 * page_bytes(), PROT_READ | PROT_WRITE) !=
        0)
        misuse("the host cannot spare %zu bytes", mapped_bytes);
    madvise(guard, mapped_bytes,
            MADV_HUGEPAGE); /* page faults are most of the cost of opening a device */
    memset(start, GARBAGE, bytes);
    space_add((struct range){.start = start,
                             .bytes = bytes,
                             .origin = origin,
                             .gpu = context_gpu(),
                             .readers = users,
                             .writers = users});
    counters.allocations++;
    *pointer = start;
    return cudaSuccess;
}

static int allocate_on_device(void **pointer, size_t bytes)
{
    if (!pointer)
        return cudaErrorInvalidValue;
    if (!bytes) {
        *pointer = NULL;
        return cudaSuccess;
    }
    if (!space_charge(context_gpu(), bytes))
        return cudaErrorMemoryAllocation;
    return add_allocation(pointer, bytes, FROM_MALLOC, 1U << context_gpu());
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorMemoryAllocation, allocate_on_device(devPtr, size));
}

static int allocate_on_host(void **pointer, size_t bytes, unsigned flags)
{
    const unsigned known = cudaHostAllocPortable | cudaHostAllocMapped | cudaHostAllocWriteCombined;
    if (!pointer || !bytes || flags & ~known)
        return cudaErrorInvalidValue;
    if (bytes > UINT64_C(1) << 34)
        return cudaErrorMemoryAllocation;
    return add_allocation(pointer, bytes, FROM_HOST_ALLOC, EVERY_GPU);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorMemoryAllocation, allocate_on_host(pHost, size, flags));
}

static struct range *range_at(void *start, enum range_origin origin, const char *call)
{
    struct range *range = space_find(start, 1);
    if (!range || range->start != start || range->origin != origin)
        misuse("%s was given %p, which is not its to release", call, start);
    return range;
}

static int release(void *start, enum range_origin origin, const char *call)
{
    if (!start)
        return cudaSuccess;
    struct range *range = range_at(start, origin, call);
    int error = gpu_wait(range->gpu);
    if (origin == FROM_MALLOC)
        space_refund(range->gpu, range->bytes);
    munmap(range->start - ALIGNMENT - page_bytes(), mapping_size(range->bytes));
    space_remove(range);
    counters.allocations--;
    return error;
}

cudaError_t cudaFree(void *devPtr)
{
    RELEASING_CALL(release(devPtr, FROM_MALLOC, __func__));
}

cudaError_t cudaFreeHost(void *ptr)
{
    RELEASING_CALL(release(ptr, FROM_HOST_ALLOC, __func__));
}

static bool is_mapped(char *start, size_t bytes)
{
    size_t slack = (uintptr_t)start % page_bytes();
    return msync(start - slack, slack + bytes, MS_ASYNC) == 0;
}

static int add_registration(void *start, size_t bytes, unsigned flags)
{
    const unsigned known =
        cudaHostRegisterPortable | cudaHostRegisterMapped | cudaHostRegisterReadOnly;
    if (!start || !bytes || flags & ~known || !is_mapped(start, bytes))
        return cudaErrorInvalidValue;
    const struct range *other = space_find(start, bytes);
    if (other)
        return other->origin == FROM_REGISTER ? cudaErrorHostMemoryAlreadyRegistered
                                              : cudaErrorInvalidValue;
    bool everywhere = flags == cudaHostRegisterDefault || flags & cudaHostRegisterPortable;
    unsigned users = everywhere ? EVERY_GPU : 1U << context_gpu();
    space_add((struct range){.start = start,
                             .bytes = bytes,
                             .origin = FROM_REGISTER,
                             .gpu = context_gpu(),
                             .readers = users,
                             .writers = flags & cudaHostRegisterReadOnly ? 0 : users});
    counters.registrations++;
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned flags)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorMemoryAllocation, add_registration(ptr, size, flags));
}

/* Drivers stall here but do not promise to, so this counts as a wait and waits for nothing. */
static int remove_registration(void *start)
{
    struct range *range = range_at(start, FROM_REGISTER, "cudaHostUnregister");
    if (!is_mapped(range->start, range->bytes))
        misuse("host memory at %p was unmapped while it was registered", start);
    space_remove(range);
    counters.registrations--;
    counters.device_syncs++;
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *ptr)
{
    RELEASING_CALL(remove_registration(ptr));
}

static int measure(size_t *free_bytes, size_t *total_bytes)
{
    *free_bytes = space_free_bytes(context_gpu());
    *total_bytes = settings.memory_bytes;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorUnknown, measure(free, total));
}
