#include "client/core/state_buffers.h"

#include <string.h>

#include "common/base/text.h"

static bool check_moment(const char *name, const struct rule_set *rules, struct status *status)
{
    char refusals[STATUS_MESSAGE_BYTES] = "";
    for (size_t i = 0; i < rules->count; i++) {
        uint32_t array;
        struct status refusal;
        if (rule_find_array(rules->rules[i], name, &array, &refusal))
            return true;
        text_append(refusals, sizeof refusals, "%s%s", i ? ". And " : "", refusal.message);
    }
    return fail(status, CODE_NOT_FOUND, "%s", refusals);
}

static bool check_scalar(const char *name, struct status *status)
{
    uint32_t index;
    struct status ignored;
    for (uint32_t number = 0; rule_at(number); number++)
        if (rule_find_scalar(rule_at(number), name, &index, &ignored))
            return true;
    return fail(status, CODE_NOT_FOUND,
                "no rule has a scalar '%s'; stepwell_describe_rule() gives the names", name);
}

bool state_buffers_check(const struct state_buffers *state_buffers, const struct rule_set *rules,
                         struct status *status)
{
    for (size_t i = 0; i < state_buffers->moment_count; i++) {
        const char *name = state_buffers->moments[i].name;
        if (!check_moment(name, rules, status))
            return false;
        for (size_t k = 0; k < i; k++)
            if (state_buffers->moments[k].arrays &&
                strcmp(state_buffers->moments[k].name, name) == 0)
                return fail(status, CODE_INVALID, "the moment '%s' is given twice; give it once",
                            name);
    }
    for (size_t i = 0; i < state_buffers->scalar_count; i++) {
        const char *name = state_buffers->scalars[i].name;
        if (!check_scalar(name, status))
            return false;
        for (size_t k = 0; k < i; k++)
            if (state_buffers->scalars[k].values &&
                strcmp(state_buffers->scalars[k].name, name) == 0)
                return fail(status, CODE_INVALID, "the scalar '%s' is given twice; give it once",
                            name);
    }
    return true;
}

void *state_buffers_array(const struct state_buffers *state_buffers, size_t tensor,
                          const struct rule *rule, uint32_t array)
{
    if (array == 0)
        return state_buffers->weights ? state_buffers->weights[tensor] : NULL;
    const char *name = array_name(rule, array);
    for (size_t i = 0; name && i < state_buffers->moment_count; i++)
        if (state_buffers->moments[i].arrays && strcmp(state_buffers->moments[i].name, name) == 0)
            return state_buffers->moments[i].arrays[tensor];
    return NULL;
}

float *state_buffers_scalars(const struct state_buffers *state_buffers, const char *name)
{
    for (size_t i = 0; i < state_buffers->scalar_count; i++)
        if (state_buffers->scalars[i].values && strcmp(state_buffers->scalars[i].name, name) == 0)
            return state_buffers->scalars[i].values;
    return NULL;
}
