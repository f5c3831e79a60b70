/* The servers' processes. Each polls its cores as server/server.c does, and a server that ends is
 * replaced after a while, as a supervisor would replace it. */
#pragma once

#include "common/shm/fd_passing.h"
#include "tests/simulator/world.h"

void servers_begin(void);
void servers_end(void);
struct process *server_process(uint32_t shard);

/* These act as SIGTERM and SIGKILL do. Each returns false if the server is not running. */
bool server_stop(uint32_t shard);
bool server_kill(uint32_t shard);

/* Stands in for fd_passing_send(). */
bool server_pass_fd(const char *socket, const struct fd_message *passed, struct status *status);

/* Returns how many times a lead has started in this run. */
uint32_t servers_lead_starts(void);
