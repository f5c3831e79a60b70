/* The state that a member offers in a load. If it is the lowest rank, it fills the shards with it.
 */
#pragma once

#include "client/core/holdings.h"
#include "common/courier.h"

/* Starts zeroed. */
struct offering {
    Wire__Record record; /* as in Ready; it owns the steps, arrays and scalars */
    void **lists[1 + RULE_MAX_MOMENTS];
    struct courier courier;
};

/* On failure it is as it was. */
bool offering_make(struct offering *offering, const struct holdings *holdings,
                   const struct model *model, const struct rule *rule, struct status *status);
void offering_clear(struct offering *offering);

/* The map and the addresses must last until courier_close(). */
bool offering_begin(struct offering *offering, const struct model *model, const Wire__Map *map,
                    const struct dialler *dialler, const char *const *addresses, uint64_t ticket,
                    struct status *status);

/* Sets `*active` if there was anything to do. A shard that fails is for the lead to report. */
bool offering_poll(struct offering *offering, bool *active, struct status *status);
