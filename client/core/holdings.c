#include "client/core/holdings.h"

#include "kernels/record.h"

bool holdings_arrange(const struct holdings *holdings, const struct rule *rule,
                      void **lists[static 1 + RULE_MAX_MOMENTS], struct status *status)
{
    lists[0] = holdings->weights;
    for (size_t i = 1; i <= RULE_MAX_MOMENTS; i++)
        lists[i] = NULL;
    for (size_t i = 0; i < holdings->moment_count; i++) {
        uint32_t array;
        if (!rule_find_array(rule, holdings->moments[i].name, &array, status))
            return false;
        if (lists[array])
            return fail(status, CODE_INVALID, "the moment '%s' is given twice; give it once",
                        holdings->moments[i].name);
        lists[array] = holdings->moments[i].arrays;
    }
    return true;
}
