/* One shard process: the cores, joined to gRPC and to the machine, and run on one thread. */
#pragma once

#include "common/base/log.h"
#include "server/settings.h"

/* Serves until told to stop. */
bool server_run(const struct settings *settings, const struct log *log, struct status *status);
