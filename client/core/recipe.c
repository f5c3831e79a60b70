#include "client/core/recipe.h"

#include <stdlib.h>

#include "common/limits.h"

void recipe_free(struct recipe *recipe)
{
    for (size_t i = 0; i < recipe->group_count; i++)
        free(recipe->groups[i]);
    free(recipe->groups);
    free(recipe->tensor_groups);
    free(recipe->tensor_is_buffer);
    model_free(&recipe->model);
}

static Wire__Group *new_group(const struct rule *rule)
{
    Wire__Group *group = malloc(sizeof *group + rule->option_count * sizeof(double));
    if (!group)
        return NULL;
    *group = (Wire__Group)WIRE__GROUP__INIT;
    group->options = (double *)(group + 1);
    for (; group->n_options < rule->option_count; group->n_options++)
        group->options[group->n_options] = rule->options[group->n_options].initial;
    return group;
}

static bool reach_group(struct recipe *recipe, int32_t group, struct status *status)
{
    if (group < 0 || (uint32_t)group >= MAX_GROUPS)
        return fail(status, CODE_INVALID, "group %d is out of range; use 0 to %u", group,
                    MAX_GROUPS - 1);
    size_t count = (size_t)group + 1;
    if (count <= recipe->group_count)
        return true;
    Wire__Group **groups = reallocarray(recipe->groups, count, sizeof(Wire__Group *));
    if (!groups)
        return fail_memory(status);
    for (recipe->groups = groups; recipe->group_count < count; recipe->group_count++) {
        groups[recipe->group_count] = new_group(recipe->rule);
        if (!groups[recipe->group_count])
            return fail_memory(status);
    }
    return true;
}

bool recipe_add_tensor(struct recipe *recipe, const Wire__Tensor *tensor, int32_t group,
                       struct status *status)
{
    size_t index = recipe->model.count;
    if (group != GROUP_NONE && !reach_group(recipe, group, status))
        return false;
    int32_t *groups = reallocarray(recipe->tensor_groups, index + 1, sizeof *groups);
    if (!groups)
        return fail_memory(status);
    recipe->tensor_groups = groups;
    groups[index] = group;
    bool *is_buffer = reallocarray(recipe->tensor_is_buffer, index + 1, sizeof *is_buffer);
    if (!is_buffer)
        return fail_memory(status);
    recipe->tensor_is_buffer = is_buffer;
    is_buffer[index] = tensor->buffer;
    Wire__Tensor stored = *tensor;
    stored.buffer |= group == GROUP_NONE && !dtype_is_trainable((enum dtype)tensor->dtype);
    return model_add(&recipe->model, &stored, status);
}

bool recipe_set_group(struct recipe *recipe, size_t tensor, int32_t group, struct status *status)
{
    if (tensor >= recipe->model.count || recipe->model.tensors[tensor]->buffer)
        return fail(status, CODE_INVALID,
                    "tensor %zu is not one of the parameters that can be trained; give the index "
                    "that it was added at",
                    tensor);
    if (group != GROUP_NONE && !reach_group(recipe, group, status))
        return false;
    recipe->tensor_groups[tensor] = group;
    return true;
}

bool recipe_set_option(struct recipe *recipe, int32_t group, const char *name, double value,
                       struct status *status)
{
    uint32_t index;
    if (!rule_find_option(recipe->rule, name, &index, status) ||
        !rule_check_option(recipe->rule, index, value, status) ||
        !reach_group(recipe, group, status))
        return false;
    recipe->groups[group]->options[index] = value;
    return true;
}

bool recipe_check(const struct recipe *recipe, struct status *status)
{
    for (size_t i = 0; i < recipe->group_count; i++)
        if (!rule_check(recipe->rule, recipe->groups[i]->options, status))
            return fail(status, status->code, "group %zu: %s", i, status->message);
    return true;
}

void recipe_fill(const struct recipe *recipe, Wire__Ready *ready)
{
    ready->groups = recipe->groups;
    ready->n_groups = recipe->group_count;
    ready->tensor_groups = recipe->tensor_groups;
    ready->n_tensor_groups = recipe->model.count;
}
