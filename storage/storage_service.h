/* The storage service is how cores and commands reach the checkpoint storage: through links.
 *
 * Each link carries one storage request (see StorageRequest in training.proto), which the service
 * runs on a thread of its own. So no caller ever waits on a disk. Closing a link cancels its
 * request. A link ends with CODE_DEADLINE if the storage leaves one of the request's operations
 * unanswered for too long. The service and its links belong to one thread at a time. */
#pragma once

#include "common/base/log.h"
#include "common/wire/frame.h"

struct storage_service;

/* Opens a service for `storage`, which is a value of --checkpoint-storage. The service writes to
 * `log` only during storage_service_poll(). */
struct storage_service *storage_service_open(const char *storage, struct log log,
                                             struct status *status);

struct storage_service_limits {
    uint64_t timeout_ms; /* for the storage to finish one operation, or to make progress with it */
    /* What all running requests may take together. One of each kind may run even beyond this. */
    uint64_t memory_bytes;
    const char *timeout_flag; /* the flag that raises the timeout, for error messages */
};

/* Sets the limits, which may change at any time. A new service has none. */
void storage_service_set_limits(struct storage_service *service,
                                struct storage_service_limits limits);

/* Runs a CHECK or a PROBE request, and blocks until it ends. `*storage_id` is the id that a PROBE
 * answers with, or else 0. */
bool storage_service_probe(struct storage_service *service, Wire__StorageRequest__Kind kind,
                           uint64_t *storage_id, struct status *status);

/* Frees the service, which may be NULL. Every link must have been closed. If a thread is stuck in
 * the storage, the thread and the service's memory are leaked, and the process should exit. */
void storage_service_close(struct storage_service *service);

/* Returns the storage's folder or URL, with no secret in it. */
const char *storage_service_location(const struct storage_service *service);

/* Returns how many of a trial's latest checkpoints retention keeps. */
uint64_t storage_service_trial_latest(const struct storage_service *service);

/* Returns a new link, or NULL if out of memory. The link carries Frames both ways, and the first
 * that the caller sends must be a StorageRequest. Payloads are shared rather than copied, and any
 * thread may release their refcounts. */
struct link *storage_service_call(struct storage_service *service);

/* Starts and times requests, and moves their answers to the links. Returns whether any link has
 * changed. */
bool storage_service_poll(struct storage_service *service);

/* Returns whether any request is under way. While one is, poll about every millisecond, because
 * nothing wakes the caller when a thread makes progress. */
bool storage_service_is_busy(const struct storage_service *service);
