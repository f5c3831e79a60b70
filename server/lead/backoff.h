/* Spaces out the attempts at something that keeps failing. It starts zeroed, and its owner zeroes
 * it after a success. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    BACKOFF_FIRST_MS = 250,
    BACKOFF_LONGEST_MS = 30000,
};

struct backoff {
    uint64_t failures; /* in a row */
    uint64_t failed_ms;
};

static inline void backoff_fail(struct backoff *backoff, uint64_t now_ms)
{
    backoff->failures++;
    backoff->failed_ms = now_ms;
}

/* Returns whether the next attempt may be made. The pause doubles with each failure, up to
 * `longest_ms`. */
static inline bool backoff_is_over(const struct backoff *backoff, uint64_t now_ms,
                                   uint64_t longest_ms)
{
    uint64_t pause_ms = BACKOFF_FIRST_MS;
    for (uint64_t i = 1; i < backoff->failures && pause_ms < longest_ms; i++)
        pause_ms *= 2;
    return backoff->failures == 0 ||
           now_ms - backoff->failed_ms >= (pause_ms < longest_ms ? pause_ms : longest_ms);
}
