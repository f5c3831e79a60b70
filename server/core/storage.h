/* The checkpoint storage, as a core knows it: something to send errands to. */
#pragma once

#include "common/frame.h"

/* All zero if there is none. */
struct storage {
    struct link *(*call)(void *context); /* as archive_call() */
    void *context;
    uint64_t id;         /* these two are as in Enlist */
    const char *failure; /* may be NULL */
};

bool storage_check(const struct storage *storage, struct status *status);

/* Returns the link on which the answers come. */
struct link *storage_run(const struct storage *storage, const Wire__Errand *errand,
                         struct status *status);

static inline Wire__Errand errand_of(Wire__Errand__Kind kind, const char *job, uint64_t checkpoint)
{
    Wire__Errand errand = WIRE__ERRAND__INIT;
    errand.kind = kind;
    errand.job = job;
    errand.checkpoint = checkpoint;
    return errand;
}
