/* Counts a shard's large arrays against --max-memory-mib: master weights, moments, sums and state
 * copies, on any device. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "common/base/status.h"

/* A budget must outlive every array that it counts. The network may still refer to an array after
 * the shard has gone, so the budget must outlive the network too. A NULL budget has no limit. */
struct budget {
    uint64_t limit_bytes;
    _Atomic uint64_t spent_bytes;
};

/* Counts `bytes`, or fails if they would exceed the limit. Only the shard's thread may spend. */
bool budget_spend(struct budget *budget, uint64_t bytes, struct status *status);

/* Gives `bytes` back. Any thread may call this. */
void budget_refund(struct budget *budget, uint64_t bytes);
