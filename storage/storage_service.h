/* The checkpoint storage, as cores and commands use it: through links.
 *
 * Each link carries one errand (see StorageRequest in training.proto), which a thread of the
 * archive's own runs. So no caller ever waits on a disk. Closing a link cancels its errand, and a
 * link ends with CODE_DEADLINE if the storage leaves its errand without an answer for too long. The
 * archive and its links belong to one thread at a time. */
#pragma once

#include "common/base/log.h"
#include "common/wire/frame.h"

struct storage_service;

/* `storage` is as for --checkpoint-storage. Lines are logged only during storage_service_poll(). */
struct storage_service *storage_service_open(const char *storage, struct log log,
                                             struct status *status);

struct storage_service_limits {
    uint64_t timeout_ms; /* for the storage to answer, or to get on with, one operation */
    /* What all errands together may take. One of each kind may run even if it needs more. */
    uint64_t memory_bytes;
    const char *timeout_flag; /* by which a user can raise the timeout */
};

/* They may change at any time. At first there is no limit on either. */
void storage_service_set_limits(struct storage_service *service,
                                struct storage_service_limits limits);

/* Runs a CHECK or a PROBE, and waits for it. `*storage_id` is what that answers, or else 0. */
bool storage_service_probe(struct storage_service *service, Wire__StorageRequest__Kind kind,
                           uint64_t *storage_id, struct status *status);

/* Every link must have been closed. NULL is allowed. If a thread is stuck in the storage, it is
 * left behind with the archive's memory, and the process should exit. */
void storage_service_close(struct storage_service *service);

/* Its folder or URL, with no secret in it. */
const char *storage_service_location(const struct storage_service *service);

/* A link of Frames, both ways, on which to send an StorageRequest. NULL if out of memory. Payloads
 * are not copied, and their loans are dropped on any thread. */
struct link *storage_service_call(struct storage_service *service);

/* Moves messages between the links and the threads, and returns whether any link has changed. */
bool storage_service_poll(struct storage_service *service);

/* While true, poll every millisecond or so: nothing else tells of a thread's progress. */
bool storage_service_is_busy(const struct storage_service *service);
