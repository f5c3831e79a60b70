/* Handles what reaches a server outside gRPC: signals, shared memory from co-located peers, scrapes
 * of its metrics, and the end of the program that owns it.
 *
 * None of these is urgent, so they need no thread. The server's loop polls libevent for them every
 * few milliseconds. */
#pragma once

#include "server/lead/lead.h"
#include "server/shard/shard.h"

struct events;

/* Makes the stop signals end the process at once with status 0, until events_open() is called.
 * They are SIGINT, SIGTERM, and SIGHUP unless that is ignored, as it is under nohup. */
void events_exit_on_signals(void);

/* Blocks the stop signals for good, so that events_poll() can read them. Call this before any
 * thread starts, so that every thread inherits the mask. With an `owner_pid`, the server also stops
 * once that process is no longer its parent. */
struct events *events_open(int owner_pid, struct status *status);

/* NULL is allowed. */
void events_close(struct events *events);

/* Serves /metrics over HTTP at `address`, a HOST:PORT. Returns the port, or 0 on failure. */
int events_serve_metrics(struct events *events, const char *address, struct status *status);

/* Returns the name of the socket to which co-located peers pass their shared memory. */
const char *events_socket(const struct events *events);

/* Handles whatever has happened, without waiting. `lead` may be NULL. Returns why the server should
 * stop, or NULL if it should not. */
const char *events_poll(struct events *events, struct shard *shard, struct lead *lead);

/* Returns whether a SIGINT has followed an earlier stop signal, which asks for an exit at once. */
bool events_interrupted_again(const struct events *events);

/* Returns whether the server has an owner, and that process has ended. */
bool events_owner_has_ended(const struct events *events);
