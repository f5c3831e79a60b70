/* The driver's virtual memory calls. An allocation is a memfd, so it really passes between
 * processes, and lasts as long as any of them holds it. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/standin/address_space.h"
#include "tests/standin/call.h"
#include "tests/standin/context.h"

enum {
    GRANULE = 2 << 20
};

#define TRAILER_MAGIC UINT64_C(0x6e69646e617473)

/* This follows the memory in an allocation's file, and tells an importer which GPU it is on. */
struct allocation_trailer {
    uint64_t magic;
    int64_t slot;
};

struct allocation {
    CUmemGenericAllocationHandle handle; /* 0 once released */
    int file;
    size_t bytes;
    int gpu;
    bool exportable;
    bool imported;
    unsigned mappings;
    LIST_ENTRY(allocation) link;
};

struct reservation {
    char *start;
    size_t bytes;
    char *mapping; /* contains the reservation, with room for alignment and guards */
    size_t mapping_bytes;
    LIST_ENTRY(reservation) link;
};

static LIST_HEAD(, allocation) allocations;
static LIST_HEAD(, reservation) reservations;

static char *pointer_of(CUdeviceptr address)
{
    return (char *)(uintptr_t)address;
}

static struct allocation *allocation_of(CUmemGenericAllocationHandle handle)
{
    struct allocation *allocation;
    LIST_FOREACH (allocation, &allocations, link)
        if (handle && allocation->handle == handle)
            return allocation;
    misuse("%llu is not an allocation's handle, or has been released", handle);
}

static CUmemGenericAllocationHandle add_allocation(struct allocation allocation)
{
    static CUmemGenericAllocationHandle last_handle;
    struct allocation *kept = calloc_or_abort(sizeof *kept);
    *kept = allocation;
    kept->handle = ++last_handle;
    LIST_INSERT_HEAD(&allocations, kept, link);
    counters.handles++;
    return kept->handle;
}

static void free_if_unused(struct allocation *allocation)
{
    if (allocation->handle || allocation->mappings)
        return;
    if (!allocation->imported)
        space_refund(allocation->gpu, allocation->bytes);
    close(allocation->file);
    LIST_REMOVE(allocation, link);
    free(allocation);
}

static int new_file(size_t bytes, int gpu)
{
    struct allocation_trailer trailer = {TRAILER_MAGIC, settings.slots[gpu]};
    int file = memfd_create("standin-gpu", MFD_CLOEXEC);
    if (file < 0 || pwrite(file, &trailer, sizeof trailer, (off_t)bytes) != sizeof trailer)
        misuse("the host cannot make a file of %zu bytes", bytes);
    void *memory = mmap(NULL, bytes, PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED)
        misuse("the host cannot map %zu bytes", bytes);
    munmap(memset(memory, GARBAGE, bytes), bytes);
    return file;
}

static int check_properties(const CUmemAllocationProp *properties)
{
    if (settings.no_vmm)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (!properties || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
        properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        properties->requestedHandleTypes > CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
        properties->win32HandleMetaData)
        return CUDA_ERROR_INVALID_VALUE;
    return gpu_exists(properties->location.id) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static int get_granularity(size_t *granularity, const CUmemAllocationProp *properties)
{
    int error = check_properties(properties);
    if (!error)
        *granularity = GRANULE;
    return error;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option)
{
    (void)option;
    DRIVER_CALL(CUDA_ERROR_NOT_SUPPORTED, get_granularity(granularity, prop));
}

static int create(CUmemGenericAllocationHandle *handle, size_t bytes,
                  const CUmemAllocationProp *properties, uint64_t flags)
{
    int error = check_properties(properties);
    if (error)
        return error;
    if (!bytes || bytes % GRANULE || flags)
        return CUDA_ERROR_INVALID_VALUE;
    int gpu = properties->location.id;
    if (!space_charge(gpu, bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = add_allocation((struct allocation){.file = new_file(bytes, gpu),
                                                 .bytes = bytes,
                                                 .gpu = gpu,
                                                 .exportable = properties->requestedHandleTypes});
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags)
{
    DRIVER_CALL(CUDA_ERROR_OUT_OF_MEMORY, create(handle, size, prop, flags));
}

static int release(struct allocation *allocation)
{
    allocation->handle = 0;
    counters.handles--;
    free_if_unused(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    DRIVER_CALL(CUDA_SUCCESS, release(allocation_of(handle)));
}

static int get_properties(CUmemAllocationProp *properties, const struct allocation *allocation)
{
    *properties = (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = allocation->exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                                       : CU_MEM_HANDLE_TYPE_NONE,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = allocation->gpu},
    };
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
                                                CUmemGenericAllocationHandle handle)
{
    DRIVER_CALL(CUDA_ERROR_NOT_SUPPORTED, get_properties(prop, allocation_of(handle)));
}

static int export(int *descriptor, const struct allocation *allocation,
                  CUmemAllocationHandleType type, uint64_t flags)
{
    if (!allocation->exportable || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || flags)
        return CUDA_ERROR_INVALID_VALUE;
    /* CUDA does not promise that the descriptor closes on exec, so this one does not. */
    int file = dup(allocation->file);
    return file < 0 ? CUDA_ERROR_OPERATING_SYSTEM : write_output(descriptor, file);
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags)
{
    DRIVER_CALL(CUDA_ERROR_NOT_SUPPORTED,
                export(shareableHandle, allocation_of(handle), handleType, flags));
}

static bool read_trailer(int file, struct allocation_trailer *trailer, size_t *bytes)
{
    struct stat info;
    if (fstat(file, &info) != 0 || info.st_size % GRANULE != sizeof *trailer)
        return false;
    *bytes = (size_t)info.st_size - sizeof *trailer;
    return pread(file, trailer, sizeof *trailer, (off_t)*bytes) == sizeof *trailer &&
           trailer->magic == TRAILER_MAGIC;
}

static int import(CUmemGenericAllocationHandle *handle, int descriptor,
                  CUmemAllocationHandleType type)
{
    struct allocation_trailer trailer;
    struct allocation allocation = {.imported = true};
    if (settings.no_vmm)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
        !read_trailer(descriptor, &trailer, &allocation.bytes))
        return CUDA_ERROR_INVALID_VALUE;
    while (gpu_exists(allocation.gpu) && settings.slots[allocation.gpu] != trailer.slot)
        allocation.gpu++;
    if (!gpu_exists(allocation.gpu))
        return CUDA_ERROR_INVALID_DEVICE;
    counters.injected_failures += settings.no_sharing;
    allocation.file = settings.no_sharing ? new_file(allocation.bytes, allocation.gpu)
                                          : fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (allocation.file < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    *handle = add_allocation(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType)
{
    DRIVER_CALL(CUDA_ERROR_NOT_SUPPORTED, import(handle, (int)(intptr_t)osHandle, shHandleType));
}

static void *map_nothing(void *start, size_t bytes)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start ? MAP_FIXED : 0);
    return mmap(start, bytes, PROT_NONE, flags, -1, 0);
}

static int reserve(CUdeviceptr *address, size_t bytes, size_t alignment, uint64_t flags)
{
    if (!bytes || bytes % GRANULE || alignment & (alignment - 1) || flags)
        return CUDA_ERROR_INVALID_VALUE;
    alignment = alignment > GRANULE ? alignment : GRANULE;
    size_t mapping_bytes = bytes + 2 * alignment;
    char *mapping = mapping_bytes > bytes ? map_nothing(NULL, mapping_bytes) : MAP_FAILED;
    if (mapping == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    struct reservation *reservation = calloc_or_abort(sizeof *reservation);
    *reservation =
        (struct reservation){.start = mapping + alignment - (uintptr_t)mapping % alignment,
                             .bytes = bytes,
                             .mapping = mapping,
                             .mapping_bytes = mapping_bytes};
    LIST_INSERT_HEAD(&reservations, reservation, link);
    counters.reservations++;
    *address = (uintptr_t)reservation->start;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags)
{
    (void)addr;
    DRIVER_CALL(CUDA_ERROR_OUT_OF_MEMORY, reserve(ptr, size, alignment, flags));
}

/* Returns the reservation that contains these bytes, if nothing is mapped to them. */
static struct reservation *vacant_reservation(const char *start, size_t bytes)
{
    struct reservation *reservation;
    LIST_FOREACH (reservation, &reservations, link) {
        struct range whole = {.start = reservation->start, .bytes = reservation->bytes};
        if (range_contains(&whole, start, bytes))
            return space_find(start, bytes) ? NULL : reservation;
    }
    return NULL;
}

static int unreserve(char *start, size_t bytes)
{
    struct reservation *reservation = vacant_reservation(start, bytes);
    if (!reservation || reservation->bytes != bytes)
        misuse("%zu bytes at %p are not one whole, unmapped reservation", bytes, (void *)start);
    munmap(reservation->mapping, reservation->mapping_bytes);
    LIST_REMOVE(reservation, link);
    free(reservation);
    counters.reservations--;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
    DRIVER_CALL(CUDA_SUCCESS, unreserve(pointer_of(ptr), size));
}

static int map(char *start, size_t bytes, size_t offset, struct allocation *allocation,
               uint64_t flags)
{
    const struct reservation *reservation = vacant_reservation(start, bytes);
    if (!reservation || (uintptr_t)start % GRANULE || bytes > allocation->bytes || flags)
        return CUDA_ERROR_INVALID_VALUE;
    /* Drivers map an allocation whole or not at all. */
    if (offset || bytes < allocation->bytes)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (mmap(start, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, allocation->file, 0) == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    space_add((struct range){.start = start,
                             .bytes = bytes,
                             .origin = FROM_MAP,
                             .gpu = allocation->gpu,
                             .allocation = allocation,
                             .reserved = reservation->start,
                             .reserved_bytes = reservation->bytes});
    allocation->mappings++;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    DRIVER_CALL(CUDA_ERROR_OUT_OF_MEMORY,
                map(pointer_of(ptr), size, offset, allocation_of(handle), flags));
}

static struct range *mapping_of(const char *start, size_t bytes)
{
    struct range *range = space_find(start, 1);
    bool whole = range && range->start == start && range->bytes == bytes;
    return whole && range->origin == FROM_MAP ? range : NULL;
}

/* Like cudaHostUnregister, it counts as a wait and waits for nothing. */
static int unmap(char *start, size_t bytes)
{
    struct range *range = mapping_of(start, bytes);
    if (!range)
        misuse("%zu bytes at %p are not one whole mapping", bytes, (void *)start);
    struct allocation *allocation = range->allocation;
    space_remove(range);
    map_nothing(start, bytes);
    allocation->mappings--;
    free_if_unused(allocation);
    counters.device_syncs++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
    DRIVER_CALL(CUDA_SUCCESS, unmap(pointer_of(ptr), size));
}

static int set_access(struct range *range, const CUmemAccessDesc *grants, size_t count)
{
    if (!range || !count)
        return CUDA_ERROR_INVALID_VALUE;
    for (const CUmemAccessDesc *grant = grants; grant < grants + count; grant++) {
        int gpu = grant->location.id;
        if (grant->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
            return CUDA_ERROR_INVALID_VALUE;
        if (!gpu_exists(gpu) || (gpu != range->gpu && settings.no_peers))
            return CUDA_ERROR_INVALID_DEVICE;
        unsigned bit = 1U << gpu;
        bool writes = grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        range->readers = grant->flags ? range->readers | bit : range->readers & ~bit;
        range->writers = writes ? range->writers | bit : range->writers & ~bit;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    DRIVER_CALL(CUDA_ERROR_OUT_OF_MEMORY,
                set_access(mapping_of(pointer_of(ptr), size), desc, count));
}
