#include "client/core/state_buffers.h"

#include "common/model/record.h"

bool state_buffers_arrange(const struct state_buffers *state_buffers, const struct rule *rule,
                           void **lists[static 1 + RULE_MAX_MOMENTS], struct status *status)
{
    lists[0] = state_buffers->weights;
    for (size_t i = 1; i <= RULE_MAX_MOMENTS; i++)
        lists[i] = NULL;
    for (size_t i = 0; i < state_buffers->moment_count; i++) {
        uint32_t array;
        if (!rule_find_array(rule, state_buffers->moments[i].name, &array, status))
            return false;
        if (lists[array])
            return fail(status, CODE_INVALID, "the moment '%s' is given twice; give it once",
                        state_buffers->moments[i].name);
        lists[array] = state_buffers->moments[i].arrays;
    }
    return true;
}
