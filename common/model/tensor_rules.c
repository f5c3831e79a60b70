#include "common/model/tensor_rules.h"

#include <string.h>

#include "common/base/text.h"

bool rules_check(ProtobufCBinaryData rules, size_t count, struct status *status)
{
    if (rules.len != count)
        return fail(status, CODE_INVALID,
                    "the list of rules has %zu bytes; send one for each of %zu tensors", rules.len,
                    count);
    for (size_t i = 0; i < count; i++)
        if (!rule_at(rules.data[i]))
            return fail(status, CODE_INVALID,
                        "tensor %zu has the unknown rule %u; use the same release everywhere", i,
                        rules.data[i]);
    return true;
}

void rule_set_add(struct rule_set *set, const struct rule *rule)
{
    for (size_t i = 0; i < set->count; i++)
        if (set->rules[i] == rule)
            return;
    set->rules[set->count++] = rule;
}

struct rule_set rules_in_use(const struct model *model, const uint8_t *rules)
{
    struct rule_set set = {0};
    for (size_t i = 0; i < model->count; i++)
        if (!model->tensors[i]->buffer)
            rule_set_add(&set, rule_at(rules[i]));
    if (set.count == 0)
        rule_set_add(&set, rule_at(rules[0]));
    return set;
}

bool tensor_check_shape(const Wire__Tensor *tensor, const struct rule *rule, struct status *status)
{
    if (rule_check_shape(rule, tensor_shape_of(tensor), status))
        return true;
    return fail(status, status->code, "%s: %s", tensor_describe(tensor).text, status->message);
}

uint64_t array_elements(const Wire__Tensor *tensor, const struct rule *rule, uint32_t array)
{
    if (array == 0 || !rule_is_whole(rule) || tensor->elements == 0)
        return tensor->elements;
    struct status ignored;
    if (!rule_check_shape(rule, tensor_shape_of(tensor), &ignored))
        return 0;
    return rule_moment_elements(rule, array - 1, tensor_shape_of(tensor));
}

static bool fail_kept_apart(const char *kind, const char *name, struct status *status)
{
    return fail(status, CODE_NOT_FOUND,
                "%s has no %s '%s' on the shards; its state is in the tensors that ListTensors "
                "marks `optimizer`",
                rule_describe(&trainer_rule), kind, name);
}

bool rule_find_array(const struct rule *rule, const char *moment, uint32_t *array,
                     struct status *status)
{
    char names[128] = "";
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS && rule->moments[i]; i++) {
        if (strcmp(rule->moments[i], moment) == 0) {
            *array = i + 1;
            return true;
        }
        text_append(names, sizeof names, "%s%s", i ? ", " : "", rule->moments[i]);
    }
    if (rule == &trainer_rule)
        return fail_kept_apart("moment", moment, status);
    return fail(status, CODE_NOT_FOUND, "%s has no moment '%s'; it has %s", rule->name, moment,
                *names ? names : "none");
}

bool rule_find_scalar(const struct rule *rule, const char *name, uint32_t *index,
                      struct status *status)
{
    char names[128] = "";
    for (uint32_t i = 0; i < rule->scalar_count; i++) {
        if (strcmp(rule->scalars[i].name, name) == 0) {
            *index = i;
            return true;
        }
        text_append(names, sizeof names, "%s%s", i ? ", " : "", rule->scalars[i].name);
    }
    if (rule == &trainer_rule)
        return fail_kept_apart("scalar", name, status);
    return fail(status, CODE_NOT_FOUND, "%s has no scalar '%s'; it has %s", rule->name, name,
                *names ? names : "none");
}
