/* A master weight is float32, and can grow past the largest float16. The trainer would then be
 * given an infinity, and every later step would be skipped with no word of why. */
#include <math.h>

#include "client/core/state.h"
#include "common/base/bits.h"

static bool comes_as_float16(const struct trainer *trainer, size_t tensor)
{
    const Wire__Tensor *described = model_of(trainer)->tensors[tensor];
    bool is_float16 =
        (enum dtype)described->dtype == DTYPE_F16 || trainer->setup.dtypes.weight == DTYPE_F16;
    return is_float16 && described->elements > 0 && is_trained(trainer, tensor) &&
           bits_has(trainer->planned, tensor) && trainer->exchange.weights[tensor];
}

/* Looks at the tensors from `first` up to `end`. False if the device broke. */
static bool find_infinity(const struct trainer *trainer, size_t first, size_t end, bool *found,
                          struct status *status)
{
    struct batch *batch = trainer->exchange.batch;
    struct norm largest = {0};
    batch_begin(batch, (struct operation){OPERATION_MEASURE, NORM_INFINITY, &largest, 0});
    for (size_t i = first; i < end; i++) {
        const Wire__Tensor *tensor = model_of(trainer)->tensors[i];
        if (!comes_as_float16(trainer, i))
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
    if (trainer->phase != PHASE_IDLE || !trainer->has_stepped_unchecked)
        return true;
    trainer->has_stepped_unchecked = false;
    const struct model *model = model_of(trainer);
    bool any = false;
    device_borrow(trainer->setup.device, trainer->exchange.stream);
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
