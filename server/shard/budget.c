#include "server/shard/budget.h"

#include "common/base/text.h"

bool budget_spend(struct budget *budget, uint64_t bytes, struct status *status)
{
    if (!budget)
        return true;
    uint64_t left = budget->limit_bytes - atomic_load(&budget->spent_bytes);
    if (bytes > left)
        return fail(status, CODE_EXHAUSTED,
                    "%s is needed, but only %s is left of the %s that --max-memory-mib allows",
                    text_bytes(bytes).text, text_bytes(left).text,
                    text_bytes(budget->limit_bytes).text);
    atomic_fetch_add(&budget->spent_bytes, bytes);
    return true;
}

void budget_refund(struct budget *budget, uint64_t bytes)
{
    if (budget)
        atomic_fetch_sub(&budget->spent_bytes, bytes);
}
