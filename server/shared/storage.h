/* The checkpoint storage as the lead and the shard see it: something that takes a StorageRequest on
 * a new link, and answers on that link. */
#pragma once

#include "common/wire/frame.h"

/* All zero if the server has no checkpoint storage. */
struct storage {
    struct link *(*call)(void *context); /* opens a link, as storage_service_call() does */
    void *context;
    uint64_t id;         /* the id that the storage is marked with; 0 if it has no mark */
    const char *failure; /* why it could not be written at start-up; NULL or empty if it could */
    /* How many of a trial's latest checkpoints retention keeps. */
    uint64_t save_trial_latest;
};

/* Fails if there is no storage. */
bool storage_check(const struct storage *storage, struct status *status);

/* Sends a request. Returns the link on which the answers come, which the caller must close. */
struct link *storage_call(const struct storage *storage, const Wire__StorageRequest *request,
                          struct status *status);

/* Returns a request with the fields that most kinds need. It borrows `job`. */
static inline Wire__StorageRequest storage_request_of(Wire__StorageRequest__Kind kind,
                                                      const char *job, uint64_t checkpoint)
{
    Wire__StorageRequest request = WIRE__STORAGE_REQUEST__INIT;
    request.kind = kind;
    request.job = job;
    request.checkpoint = checkpoint;
    return request;
}
