#include "server/core/lead/duty.h"

#include <stdlib.h>

void *duty_new(struct cluster *cluster, const struct duty_kind *kind, struct link *link,
               struct status *status)
{
    if (cluster->duty_count == MAX_STATE_CALLS) {
        status_set(status, CODE_EXHAUSTED,
                   "the limit of %u reads and other calls for state at once is reached; try again",
                   MAX_STATE_CALLS);
        return NULL;
    }
    struct duty *duty = calloc(1, kind->bytes);
    if (!duty) {
        status_set_memory(status);
        return NULL;
    }
    duty->kind = kind;
    duty->cluster = cluster;
    duty->link = link;
    LIST_INSERT_HEAD(&cluster->duties, duty, entry);
    cluster->duty_count++;
    return duty;
}

static void end(struct duty *duty)
{
    LIST_REMOVE(duty, entry);
    duty->cluster->duty_count--;
    if (duty->kind->clear)
        duty->kind->clear(duty);
    link_close(duty->link, &duty->failure);
    free(duty);
}

bool duties_poll(struct cluster *cluster)
{
    bool active = false;
    for (struct duty *duty = LIST_FIRST(&cluster->duties), *next; duty; duty = next) {
        next = LIST_NEXT(duty, entry);
        if ((duty->link && duty->link->ended) || duty->failure.code != CODE_OK ||
            !duty->kind->poll(duty, &active)) {
            end(duty);
            active = true;
        }
    }
    return active;
}

void duties_end(struct cluster *cluster, const struct status *reason)
{
    for (struct duty *duty = LIST_FIRST(&cluster->duties), *next; duty; duty = next) {
        next = LIST_NEXT(duty, entry);
        duty->failure = *reason;
        end(duty);
    }
}
