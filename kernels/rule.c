/* Finds rules by name, checks their options and prepares their steps. */
#include "kernels/rule.h"

#include "common/base/limits.h"
#include "common/base/text.h"
#include "kernels/rules/all.h"
#include "kernels/rules/whole.h"

const struct rule trainer_rule = {.name = "trainer"};

#define RULE_ADDRESS(name, fixed_moments, all_moments) &name##_rule,
static const struct rule *const rules[] = {FOR_EACH_RULE(RULE_ADDRESS) FOR_EACH_WHOLE_RULE(
    WHOLE_RULE_ADDRESS) RULE_ADDRESS(trainer, 0, 0)};

enum {
    RULE_COUNT = sizeof rules / sizeof rules[0],
    SHOWN_NAME_BYTES = 128,
    NAME_LIST_BYTES = 512,
};

const char *rule_describe(const struct rule *rule)
{
    return rule == &trainer_rule ? "an optimizer that runs in the trainers" : rule->name;
}

const struct rule *rule_find(const char *name, struct status *status)
{
    for (size_t i = 0; i < RULE_COUNT; i++) {
        if (strcmp(rules[i]->name, name) == 0)
            return rules[i];
    }
    char shown[SHOWN_NAME_BYTES];
    char names[NAME_LIST_BYTES] = "";
    text_escape(shown, sizeof shown, name);
    for (size_t i = 0; i < RULE_COUNT; i++)
        text_append(names, sizeof names, "%s%s", i ? ", " : "", rules[i]->name);
    status_set(status, CODE_UNSUPPORTED, "there is no update rule \"%s\"; use one of %s", shown,
               names);
    return NULL;
}

uint8_t rule_number(const struct rule *rule)
{
    _Static_assert((int)RULE_COUNT <= (int)MAX_RULES, "a set of rules has a bit for each");
    uint8_t number = 0;
    while (rules[number] != rule)
        number++;
    return number;
}

const struct rule *rule_at(uint32_t number)
{
    return number < RULE_COUNT ? rules[number] : NULL;
}

bool rule_find_option(const struct rule *rule, const char *name, uint32_t *index,
                      struct status *status)
{
    for (uint32_t i = 0; i < rule->option_count; i++) {
        if (strcmp(rule->options[i].name, name) == 0) {
            *index = i;
            return true;
        }
    }
    if (rule->option_count == 0)
        return fail(status, CODE_INVALID, "the rule \"%s\" has no options; set none", rule->name);
    char shown[SHOWN_NAME_BYTES];
    char names[NAME_LIST_BYTES] = "";
    text_escape(shown, sizeof shown, name);
    for (uint32_t i = 0; i < rule->option_count; i++)
        text_append(names, sizeof names, "%s%s", i ? ", " : "", rule->options[i].name);
    return fail(status, CODE_INVALID, "%s has no option \"%s\"; use one of %s", rule->name, shown,
                names);
}

const char *rule_unmet_range(enum rule_range range, double value)
{
    switch (range) {
    case RULE_FLAG:
        return value == 0 || value == 1 ? NULL : "0 or 1";
    case RULE_UP_TO_ONE:
        return value >= 0 && value <= 1 ? NULL : "at least 0 and at most 1";
    case RULE_BELOW_ONE:
        return value >= 0 && value < 1 ? NULL : "at least 0 and less than 1";
    case RULE_FINITE:
        return fabs(value) <= (double)FLT_MAX ? NULL : "finite in float32";
    case RULE_NOT_POSITIVE:
        return value <= 0 && value >= -(double)FLT_MAX ? NULL : "at most 0 and finite in float32";
    case RULE_AT_LEAST_ONE:
        return value >= 1 ? NULL : "at least 1";
    case RULE_NOT_NEGATIVE:
        break;
    }
    return value >= 0 && value <= (double)FLT_MAX ? NULL : "at least 0 and finite in float32";
}

bool rule_check_option(const struct rule *rule, uint32_t index, double value, struct status *status)
{
    const struct rule_option *option = &rule->options[index];
    const char *range = rule_unmet_range(option->range, value);
    if (range)
        return fail(status, CODE_INVALID, "%s's %s is %.15g; it must be %s", rule->name,
                    option->name, value, range);
    return true;
}

bool rule_check(const struct rule *rule, const double *options, struct status *status)
{
    for (uint32_t i = 0; i < rule->option_count; i++) {
        if (!rule_check_option(rule, i, options[i], status))
            return false;
    }
    return !rule->check || rule->check(options, status);
}

uint32_t rule_moments(const struct rule *rule, const double *options)
{
    uint32_t set = 0;
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS && rule->moments[i]; i++) {
        if (rule->switches[i] == RULE_ALWAYS || options[rule->switches[i]] != 0)
            set |= 1U << i;
    }
    return set;
}

void rule_prepare(const struct rule *rule, const double *options, struct rule_history past,
                  struct rule_step *prepared)
{
    *prepared =
        (struct rule_step){.kernel = rule_number(rule), .moments = rule_moments(rule, options)};
    rule->prepare(options, past, prepared);
}

struct rule_history rule_advance(const struct rule *rule, const double *options,
                                 struct rule_history past)
{
    struct rule_history next = {
        .steps = past.steps + 1,
        .moments = past.moments | rule_moments(rule, options),
    };
    if (rule->next_scalars)
        rule->next_scalars(options, past, next.scalars);
    return next;
}

uint64_t tensor_shape_elements(struct tensor_shape shape)
{
    uint64_t elements = 1;
    for (size_t i = 0; i < shape.dimensions; i++)
        elements *= shape.sizes[i];
    return elements;
}

bool rule_check_shape(const struct rule *rule, struct tensor_shape shape, struct status *status)
{
    if (!rule_is_whole(rule))
        return true;
    /* A size of 0 is passed over, since a moment may leave that dimension out. */
    uint64_t room = MAX_MODEL_ELEMENTS;
    for (size_t i = 0; i < shape.dimensions; i++)
        room /= shape.sizes[i] ? shape.sizes[i] : 1;
    if (room == 0)
        return fail(status, CODE_INVALID,
                    "this tensor is too large for %s: its sizes, apart from any 0, multiply to "
                    "more than 2^40; split it",
                    rule->name);
    return !rule->whole->check_shape || rule->whole->check_shape(shape, status);
}

uint32_t rule_shape_moments(const struct rule *rule, struct tensor_shape shape)
{
    if (rule_is_whole(rule) && rule->whole->shape_moments)
        return rule->whole->shape_moments(shape);
    uint32_t set = 0;
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS && rule->moments[i]; i++)
        set |= 1U << i;
    return set;
}

uint64_t rule_moment_elements(const struct rule *rule, uint32_t moment, struct tensor_shape shape)
{
    if (!has_moment(rule_shape_moments(rule, shape), moment))
        return 0;
    if (rule_is_whole(rule) && rule->whole->moment_elements)
        return rule->whole->moment_elements(moment, shape);
    return tensor_shape_elements(shape);
}

uint64_t rule_work(const struct rule *rule, struct tensor_shape shape)
{
    return rule_is_whole(rule) ? rule->whole->work(shape) : tensor_shape_elements(shape);
}
