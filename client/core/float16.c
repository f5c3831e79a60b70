#include "client/core/float16.h"

#include <math.h>

#include "common/base/bits.h"

static bool arrives_as_float16(const struct trainer *trainer, size_t tensor)
{
    const Wire__Tensor *description = model_of(trainer)->tensors[tensor];
    bool is_float16 =
        (enum dtype)description->dtype == DTYPE_F16 || trainer->setup.dtypes.weight == DTYPE_F16;
    return is_float16 && description->elements > 0 && is_trained(trainer, tensor) &&
           !optimizer_spec_trainer_steps(trainer->setup.spec, tensor) &&
           bits_has(trainer->planned, tensor) && trainer->exchange.weights[tensor];
}

/* Sets `*found` to whether any tensor from `first` up to `end` holds an infinity that arrived as
 * float16. Fails only if the device does. */
static bool find_infinity(const struct trainer *trainer, size_t first, size_t end, bool *found,
                          struct status *status)
{
    struct batch *batch = trainer->exchange.batch;
    struct norm largest = {0};
    batch_begin(batch, (struct operation){OPERATION_MEASURE, NORM_INFINITY, &largest, 0});
    for (size_t i = first; i < end; i++) {
        const Wire__Tensor *tensor = model_of(trainer)->tensors[i];
        if (!arrives_as_float16(trainer, i))
            continue;
        batch_add(batch, tensor->elements);
        batch_source(
            batch, (struct operand){trainer->exchange.weights[i], (enum dtype)tensor->dtype, true});
    }
    if (batch->elements > 0 && !device_wait(batch->device, batch_end(batch), status))
        return false;
    *found = isinf(norm_value(&largest, NORM_INFINITY));
    return true;
}

bool float16_check_weights(struct trainer *trainer, struct status *status)
{
    if (trainer->phase != PHASE_IDLE || !trainer->float16_check_due)
        return true;
    trainer->float16_check_due = false;
    const struct model *model = model_of(trainer);
    device_borrow(trainer->setup.device, trainer->exchange.stream);
    /* One pass covers the whole model. Only if that finds something is the tensor looked for. */
    bool any = false;
    bool ok = find_infinity(trainer, 0, model->count, &any, status);
    for (size_t i = 0; ok && any && i < model->count; i++) {
        bool found = false;
        ok = find_infinity(trainer, i, i + 1, &found, status);
        if (found)
            ok = fail(
                status, CODE_OUT_OF_RANGE,
                "a weight of '%s' has grown past 65,504, which is the most that float16 holds; "
                "use bfloat16 or float32 for it and for weight_dtype, or lower the learning rate",
                model->tensors[i]->name);
    }
    device_give_back(trainer->setup.device);
    return ok;
}
