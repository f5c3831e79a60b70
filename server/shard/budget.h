/* Counts a shard's arrays against --max-memory-mib: masters, moments, sums and images, on any
 * device. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "common/base/status.h"

/* It must outlive whatever is counted, and so the network. NULL stands for no limit. */
struct budget {
    uint64_t limit_bytes;
    _Atomic uint64_t spent_bytes;
};

bool budget_spend(struct budget *budget, uint64_t bytes, struct status *status);

/* From any thread. */
void budget_refund(struct budget *budget, uint64_t bytes);
