/* Runs a whole-tensor rule's list of stages, to measure its workspace or to queue a slice. */
#include "kernels/tensor_update.h"

#include "kernels/stages.h"

bool tensor_update_ready(struct device *device, const struct rule *rule, struct status *status)
{
    if (!rule_is_whole(rule) || !rule->whole->multiplies)
        return true;
    if (device->ops->ready_products(device, status))
        return true;
    return fail(status, status->code, "%s multiplies matrices, but %s", rule->name,
                status->message);
}

static void list_stages(struct stages *stages)
{
    const struct tensor_update *update = stages->update;
    uint64_t elements = tensor_shape_elements(update->shape);
    stages->workspace_bytes = elements * sizeof(float);
    if (elements > 0)
        update->rule->whole->list_stages(stages);
}

uint64_t tensor_update_workspace_bytes(struct device *device, const struct rule *rule,
                                       struct tensor_shape shape)
{
    struct tensor_update update = {.device = device, .rule = rule, .shape = shape};
    for (uint32_t i = 0; i < rule->option_count; i++)
        update.options[i] = rule->options[i].initial;
    struct stages stages = {.update = &update};
    list_stages(&stages);
    /* The arrays after the gradient are moved up to an aligned address. */
    return stages.workspace_bytes ? stages.workspace_bytes + MATRIX_ALIGNMENT : 0;
}

void tensor_update_begin(struct tensor_update *update, struct device *device,
                         const struct rule *rule, const double *options, struct rule_history past,
                         struct tensor_shape shape, float *weights, float *const *moments,
                         void *workspace)
{
    *update = (struct tensor_update){
        .device = device, .rule = rule, .past = past, .shape = shape, .workspace = workspace};
    update->weights = weights;
    memcpy(update->options, options, rule->option_count * sizeof *options);
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS && rule->moments[i]; i++)
        update->moments[i] = moments[i];
}

bool tensor_update_advance(struct tensor_update *update, uint64_t *queued_elements)
{
    struct stages stages = {.update = update};
    stages.queued_elements = queued_elements;
    list_stages(&stages);
    return update->stage == stages.listed;
}
