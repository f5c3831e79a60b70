#include "client/core/deadline.h"

#include <inttypes.h>

#include "common/base/limits.h"

struct deadline deadline_begin(uint64_t now_ms, uint64_t timeout_ms)
{
    return (struct deadline){now_ms, timeout_ms, FIRST_WARNING_MS};
}

bool deadline_is_due(const struct deadline *deadline, uint64_t now_ms)
{
    uint64_t waited_ms = now_ms - deadline->began_ms;
    return waited_ms >= deadline->warn_after_ms || waited_ms >= deadline->timeout_ms;
}

bool deadline_report(struct deadline *deadline, uint64_t now_ms, const struct log *log,
                     const char *who, const char *late, struct status *status)
{
    uint64_t waited_ms = now_ms - deadline->began_ms;
    if (waited_ms >= deadline->timeout_ms)
        return fail(status, CODE_DEADLINE,
                    "timed out after %g s waiting for %s; check that it is running, or raise the "
                    "timeout",
                    (double)deadline->timeout_ms / 1000, late);
    log_line(log, LOG_WARNING, "%s has waited %" PRIu64 " s for %s", who, waited_ms / 1000, late);
    deadline->warn_after_ms *= 2;
    return true;
}
