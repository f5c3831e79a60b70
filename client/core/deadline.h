/* A call's deadline, and the warnings that are logged at doubling intervals before it. */
#pragma once

#include <stdint.h>

#include "common/base/log.h"
#include "common/base/status.h"

struct deadline {
    uint64_t began_ms;
    uint64_t timeout_ms;
    uint64_t warn_after_ms;
};

struct deadline deadline_begin(uint64_t now_ms, uint64_t timeout_ms);

/* Returns whether it is time to warn, or to give up. */
bool deadline_is_due(const struct deadline *deadline, uint64_t now_ms);

/* Warns that `who` is waiting for `late`, or fails if the time is up. Call it only when due. */
bool deadline_report(struct deadline *deadline, uint64_t now_ms, const struct log *log,
                     const char *who, const char *late, struct status *status);
