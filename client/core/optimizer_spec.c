#include "client/core/optimizer_spec.h"

#include <stdlib.h>

#include "common/base/limits.h"

void optimizer_spec_free(struct optimizer_spec *spec)
{
    for (size_t i = 0; i < spec->group_count; i++)
        free(spec->groups[i]);
    free(spec->groups);
    free(spec->tensor_groups);
    free(spec->tensor_is_buffer);
    model_free(&spec->model);
}

/* Returns a group with the rule's default options, in one allocation, or NULL. */
static Wire__Group *new_group(const struct rule *rule)
{
    Wire__Group *group = malloc(sizeof *group + rule->option_count * sizeof(double));
    if (!group)
        return NULL;
    *group = (Wire__Group)WIRE__GROUP__INIT;
    group->options = (double *)(group + 1);
    group->n_options = rule->option_count;
    for (size_t i = 0; i < rule->option_count; i++)
        group->options[i] = rule->options[i].initial;
    return group;
}

/* Creates every group up to and including `group` that does not exist yet. */
static bool ensure_group(struct optimizer_spec *spec, int32_t group, struct status *status)
{
    if (group < 0 || (uint32_t)group >= MAX_GROUPS)
        return fail(status, CODE_INVALID, "group %d is out of range; use 0 to %u", group,
                    MAX_GROUPS - 1);
    size_t count = (size_t)group + 1;
    if (count <= spec->group_count)
        return true;
    Wire__Group **groups = reallocarray(spec->groups, count, sizeof(Wire__Group *));
    if (!groups)
        return fail_memory(status);
    spec->groups = groups;
    for (; spec->group_count < count; spec->group_count++) {
        groups[spec->group_count] = new_group(spec->rule);
        if (!groups[spec->group_count])
            return fail_memory(status);
    }
    return true;
}

bool optimizer_spec_add_tensor(struct optimizer_spec *spec, const Wire__Tensor *tensor,
                               int32_t group, struct status *status)
{
    size_t index = spec->model.count;
    if (group != GROUP_NONE && !ensure_group(spec, group, status))
        return false;
    int32_t *groups = reallocarray(spec->tensor_groups, index + 1, sizeof *groups);
    if (!groups)
        return fail_memory(status);
    spec->tensor_groups = groups;
    groups[index] = group;
    bool *is_buffer = reallocarray(spec->tensor_is_buffer, index + 1, sizeof *is_buffer);
    if (!is_buffer)
        return fail_memory(status);
    spec->tensor_is_buffer = is_buffer;
    is_buffer[index] = tensor->buffer;
    Wire__Tensor stored = *tensor;
    stored.buffer |= group == GROUP_NONE && !dtype_is_trainable((enum dtype)tensor->dtype);
    return model_add(&spec->model, &stored, status);
}

bool optimizer_spec_set_group(struct optimizer_spec *spec, size_t tensor, int32_t group,
                              struct status *status)
{
    if (tensor >= spec->model.count || spec->model.tensors[tensor]->buffer)
        return fail(status, CODE_INVALID,
                    "tensor %zu is not one of the parameters that can be trained; give the index "
                    "that it was added at",
                    tensor);
    if (group != GROUP_NONE && !ensure_group(spec, group, status))
        return false;
    spec->tensor_groups[tensor] = group;
    return true;
}

bool optimizer_spec_set_option(struct optimizer_spec *spec, int32_t group, const char *name,
                               double value, struct status *status)
{
    uint32_t index;
    if (!rule_find_option(spec->rule, name, &index, status))
        return false;
    if (!rule_check_option(spec->rule, index, value, status))
        return false;
    if (!ensure_group(spec, group, status))
        return false;
    spec->groups[group]->options[index] = value;
    return true;
}

bool optimizer_spec_check(const struct optimizer_spec *spec, struct status *status)
{
    for (size_t i = 0; i < spec->group_count; i++)
        if (!rule_check(spec->rule, spec->groups[i]->options, status))
            return fail(status, status->code, "group %zu: %s", i, status->message);
    return true;
}

void optimizer_spec_fill(const struct optimizer_spec *spec, Wire__Ready *ready)
{
    ready->groups = spec->groups;
    ready->n_groups = spec->group_count;
    ready->tensor_groups = spec->tensor_groups;
    ready->n_tensor_groups = spec->model.count;
}
