/* A cluster of child processes on loopback, for `stepwell local` and for a private shard. */
#pragma once

#include <stdint.h>

#include "common/status.h"

struct launch;

/* Starts `shards` servers on free ports and returns once each is listening. The server is the one
 * installed beside the program or library that holds this code. The shards end with this process,
 * however it ends, and do not get the terminal's Ctrl-C. They share `threads` among them, at least
 * one each, unless that is 0 or STEPWELL_THREADS is set. */
struct launch *launch_start(uint32_t shards, uint32_t threads, struct status *status);

/* The lead's HOST:PORT. */
const char *launch_address(const struct launch *launch);

/* Ends the shards and waits for them. NULL is allowed. A forked child leaves them running. */
void launch_stop(struct launch *launch);
