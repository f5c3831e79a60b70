/* Runs a trainer's core, and its queries, against the real network and clock.
 *
 * The caller's own thread does a call's work, so a step costs no hand-over between threads. Only
 * between calls may a porter go on with it. */
#pragma once

#include "client/config.h"
#include "client/core/query.h"
#include "client/progress_thread.h"

struct driver;

/* Starts a private shard if the config has no address, and begins joining unless it is a reader's.
 * The config and the recipe must outlive the driver. */
struct driver *driver_start(const struct config *config, const struct optimizer_spec *spec,
                            struct log log, const struct arrays *arrays, struct status *status);

/* Leaves the job and frees the driver, which may be NULL. It fails if a private shard's last save
 * has failed. */
bool driver_stop(struct driver *driver, struct status *status);

/* NULL for a reader. */
struct trainer *driver_trainer(const struct driver *driver);
struct device *driver_device(const struct driver *driver);
struct query_setup driver_query_setup(const struct driver *driver);

/* Lets what has been sent leave, without waiting. */
void driver_flush(struct driver *driver);

/* For driver_run(): a step's weights are all needed. */
#define ALL_TENSORS SIZE_MAX

/* Polls the query, if there is one, or else the trainer's call: until it ends, until a step has
 * written the first `tensors`, or for `limit_ms` if that is not 0. */
void driver_run(struct driver *driver, struct query *query, size_t tensors, uint64_t limit_ms);

/* Made when first asked for. NULL if it cannot be, or the tensors are on a GPU, where it would have
 * to use the caller's stream behind its back. */
struct progress_thread *driver_progress_thread(struct driver *driver);

/* Takes the trainer back from any porter, as every use of the driver must first. Returns whether a
 * porter had it. */
bool driver_claim(struct driver *driver);
