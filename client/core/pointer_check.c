#include "client/core/pointer_check.h"

bool tensor_check_pointer(const Wire__Tensor *tensor, struct device *device, const char *what,
                          const void *pointer, struct status *status)
{
    uint64_t bytes = tensor->elements * dtype_bytes((enum dtype)tensor->dtype);
    if (!pointer || bytes == 0 || !device->ops->reaches)
        return true;
    if ((uintptr_t)pointer % dtype_bytes((enum dtype)tensor->dtype) != 0)
        return fail(status, CODE_INVALID,
                    "the %s of '%s' are not aligned to their elements, as a GPU needs; align them",
                    what, tensor->name);
    if (device->ops->reaches(device, pointer, bytes))
        return true;
    return fail(status, CODE_INVALID,
                "the %s of '%s' do not lie in the memory of %s; put every tensor there", what,
                tensor->name, device->description);
}
