/* Runs a trainer's core against the real network and clock.
 *
 * The caller's own thread does all the work, so a step costs no hand-over between threads. */
#pragma once

#include "client/config.h"
#include "client/core/trainer.h"

struct driver;

/* Starts a private shard if the config has no address, and begins joining. The config and the
 * recipe must outlive the driver. */
struct driver *driver_start(const struct config *config, const struct recipe *recipe,
                            struct log log, const struct arrays *arrays, struct status *status);

/* Leaves the job. NULL is allowed. */
void driver_stop(struct driver *driver);

struct trainer *driver_trainer(const struct driver *driver);

/* Polls the trainer until its call ends, or for `limit_ms` if that is not 0. */
void driver_run(struct driver *driver, uint64_t limit_ms);
