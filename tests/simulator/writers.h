/* The simulator's second world: several leads that save one job name in one storage, with no lock.
 *
 * The storage's own code runs here, on files in memory, and its users are interleaved between any
 * two of their operations on it. Leads are killed and run again, freeze and thaw as stale leads,
 * diverge, and restore. An operator deletes jobs and checkpoints, and the storage has outages. A
 * model keeps the true ancestry of every state, which it does not learn from the product. */
#pragma once

#include <stdint.h>

/* What has happened, over all runs. */
struct writers_seen {
    uint64_t saves;
    uint64_t reruns;
    uint64_t stale_saves;
    uint64_t refusals; /* of a resume, for unrelated histories */
    uint64_t restores;
    uint64_t deletes;
    uint64_t outages;
    uint64_t unhealthy_saves; /* of states that were not healthy */
    uint64_t cleared_saves;   /* saves that another lead cleared away */
};

extern struct writers_seen writers_seen;

/* Returns the first promise that was broken, or NULL. */
const char *writers_run(uint64_t seed);
