#include "client/core/optimizer_source.h"

#include <stdlib.h>

#include "client/core/pointer_check.h"

/* Checks one of the caller's tensors, and adds its description to `described`. */
static bool add_tensor(struct model *described, const struct state_tensor *given,
                       struct device *device, struct status *status)
{
    if (given->dimensions > 0 && !given->shape)
        return fail(status, CODE_INVALID, "a tensor has dimensions but no shape; point to one");
    Wire__Tensor tensor = WIRE__TENSOR__INIT;
    tensor.name = given->name;
    tensor.dtype = (Wire__Dtype)(given->dtype ? given->dtype : DTYPE_F32);
    tensor.shape = (uint64_t *)given->shape;
    tensor.n_shape = given->dimensions;
    tensor.buffer = true;
    tensor.optimizer = true;
    if (!model_add(described, &tensor, status))
        return false;
    const Wire__Tensor *added = described->tensors[described->count - 1];
    if (!given->data && added->elements > 0)
        return fail(status, CODE_INVALID, "the elements of '%s' are NULL; point to them",
                    added->name);
    if (!given->on_device)
        return true;
    if (device->host_memory)
        return fail(status, CODE_INVALID,
                    "'%s' is on a device, but the trainer is on the CPU; move it to host memory",
                    added->name);
    return tensor_check_pointer(added, device, "elements", given->data, status);
}

static bool fill(struct optimizer_source *source, const struct state_tensor *tensors, size_t count,
                 const struct model *model, struct device *device, struct status *status)
{
    for (size_t i = 0; i < count; i++)
        if (!add_tensor(&source->described, &tensors[i], device, status))
            return fail(status, status->code, "in the optimizer state, %s", status->message);
    Wire__OptimizerState *state = &source->state;
    *state = (Wire__OptimizerState)WIRE__OPTIMIZER_STATE__INIT;
    state->tensors = source->described.tensors;
    state->n_tensors = count;
    source->tensors = calloc(count + 1, sizeof *source->tensors);
    if (!source->tensors)
        return fail_memory(status);
    for (size_t i = 0; i < count; i++)
        source->tensors[i] = (struct operand){tensors[i].data, (enum dtype)state->tensors[i]->dtype,
                                              tensors[i].on_device};
    return optimizer_state_check(state, model, status);
}

bool optimizer_source_make(struct optimizer_source *source, const struct state_tensor *tensors,
                           size_t count, const struct model *model, struct device *device,
                           struct status *status)
{
    *source = (struct optimizer_source){0};
    if (!tensors && count > 0)
        return fail(status, CODE_INVALID,
                    "the optimizer state counts tensors, but its list is NULL; point to it");
    if (!tensors)
        return true;
    bool ok = fill(source, tensors, count, model, device, status);
    if (!ok)
        optimizer_source_free(source);
    return ok;
}

void optimizer_source_free(struct optimizer_source *source)
{
    model_free(&source->described);
    free(source->tensors);
    *source = (struct optimizer_source){0};
}
