/* What reaches a server by libevent: signals, regions, scrapes of its metrics, and its owner's end.
 *
 * None of it is urgent, so it needs no thread: the server's loop looks in every few milliseconds.
 */
#pragma once

#include "server/lead/lead.h"
#include "server/shard/shard.h"

struct events;

/* Until events_open(), the signals that stop a server end the process with 0, whatever it is
 * waiting for. They are SIGINT, SIGTERM, and SIGHUP unless that is ignored, as under nohup. */
void events_exit_on_signals(void);

/* Blocks those signals for good. Call it before any thread starts, so that all inherit that.
 * With an `owner_pid`, the server stops once that process is no longer its parent. */
struct events *events_open(int owner_pid, struct status *status);
void events_close(struct events *events);

/* Serves /metrics over HTTP at HOST:PORT. Returns the port, or 0 on failure. */
int events_serve_metrics(struct events *events, const char *address, struct status *status);

/* The name of the socket that takes regions. */
const char *events_socket(const struct events *events);

/* Whether a SIGINT has come after it was told to stop. */
bool events_insist(const struct events *events);

/* Whether it has an owner, which has ended. */
bool events_is_orphan(const struct events *events);

/* Handles whatever has happened, without waiting. Returns why the server should stop, or NULL. */
const char *events_poll(struct events *events, struct shard *shard, struct lead *lead);
