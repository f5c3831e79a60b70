/* One server process. It joins the shard's core, and on shard 0 the lead's, to gRPC, the device and
 * the checkpoint storage, and polls them all on one thread. */
#pragma once

#include "common/base/log.h"
#include "server/settings.h"

/* Serves until the process is told to stop. Fails if the server could not start, if the lead
 * refused it, or if it stopped before its jobs were saved. */
bool server_run(const struct server_settings *settings, const struct log *log,
                struct status *status);
