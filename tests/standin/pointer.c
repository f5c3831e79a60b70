/* What CUDA says about a pointer. */
#include "tests/standin/address_space.h"
#include "tests/standin/call.h"
#include "tests/standin/context.h"

static int alias(void **on_device, void *on_host, unsigned flags)
{
    const struct range *range = space_find(on_host, 1);
    if (!on_device || flags || !range || range_on_device(range))
        return cudaErrorInvalidValue;
    *on_device = on_host;
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **pDevice, void *pHost, unsigned flags)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorInvalidValue, alias(pDevice, pHost, flags));
}

static int describe(struct cudaPointerAttributes *attributes, const void *pointer)
{
    const struct range *range = space_find(pointer, 1);
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered,
                                                 .device = cudaInvalidDeviceId};
    if (!range || !range_on_device(range))
        attributes->hostPointer = (void *)pointer;
    if (!range)
        return cudaSuccess;
    attributes->type = range_on_device(range) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->device = range->gpu;
    if (range->readers >> context_gpu() & 1)
        attributes->devicePointer = (void *)pointer;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorInvalidValue, describe(attributes, ptr));
}

static void get_attribute(CUpointer_attribute attribute, void *value, const struct range *range)
{
    CUmemorytype type = range_on_device(range) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = range->start ? type : 0;
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)value = range->gpu;
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        *(unsigned *)value = false;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(CUdeviceptr *)value = (uintptr_t)(range->reserved ? range->reserved : range->start);
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)value = range->reserved ? range->reserved_bytes : range->bytes;
        break;
    default:
        misuse("pointer attribute %d is not simulated", attribute);
    }
}

static int get_attributes(unsigned count, const CUpointer_attribute *attributes, void **values,
                          const void *pointer)
{
    static const struct range unknown = {.gpu = CU_DEVICE_INVALID};
    const struct range *range = space_find(pointer, 1);
    for (unsigned i = 0; i < count; i++)
        get_attribute(attributes[i], values[i], range ? range : &unknown);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute *attributes,
                                void **data, CUdeviceptr ptr)
{
    DRIVER_CALL(CUDA_ERROR_INVALID_VALUE,
                get_attributes(numAttributes, attributes, data, (const void *)(uintptr_t)ptr));
}
