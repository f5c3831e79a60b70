/* A duty is a call that the lead cannot answer at once. Each kind is a struct that starts with one.
 */
#pragma once

#include "server/core/lead/cluster.h"

struct duty {
    LIST_ENTRY(duty) entry;
    const struct duty_kind *kind;
    struct cluster *cluster;
    struct link *link;     /* NULL once it has been passed on */
    struct status failure; /* what the call ends with */
};

struct duty_kind {
    size_t bytes;
    /* False once the duty is over. Sets `*active` if there was anything to do. */
    bool (*poll)(struct duty *duty, bool *active);
    /* Frees what the duty holds, however far it has got. NULL if there is nothing. */
    void (*clear)(struct duty *duty);
};

/* The rest of the kind's struct is zeroed. Takes the link if it succeeds. */
void *duty_new(struct cluster *cluster, const struct duty_kind *kind, struct link *link,
               struct status *status);

/* Returns whether there was anything to do. */
bool duties_poll(struct cluster *cluster);
void duties_end(struct cluster *cluster, const struct status *reason);
