/* The checkpoint storage, as a core knows it: something to send errands to. */
#pragma once

#include "common/wire/frame.h"

/* All zero if there is none. */
struct storage {
    struct link *(*call)(void *context); /* as storage_service_call() */
    void *context;
    uint64_t id;         /* these two are as in RegisterShard */
    const char *failure; /* may be NULL */
};

bool storage_check(const struct storage *storage, struct status *status);

/* Returns the link on which the answers come. */
struct link *storage_run(const struct storage *storage, const Wire__StorageRequest *request,
                         struct status *status);

static inline Wire__StorageRequest request_of(Wire__StorageRequest__Kind kind, const char *job,
                                              uint64_t checkpoint)
{
    Wire__StorageRequest request = WIRE__STORAGE_REQUEST__INIT;
    request.kind = kind;
    request.job = job;
    request.checkpoint = checkpoint;
    return request;
}
