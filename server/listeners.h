/* A server's side of gRPC: its credentials, the ports that it listens on, and the routes that hand
 * each call to the shard, the lead, or the health and reflection services. */
#pragma once

#include "server/auth.h"
#include "server/introspection/introspection.h"
#include "server/lead/lead.h"
#include "server/shard/shard.h"

/* The context of the route for one of the lead's methods. */
struct lead_route {
    struct listeners *listeners;
    const struct rpc_method *method;
};

/* Starts zeroed. Calls are accepted inside rpc_wait(), so the owner must set `shard` and `lead`
 * before it first waits on `rpc`. */
struct listeners {
    struct shard *shard;
    struct lead *lead; /* NULL except on shard 0 */
    struct rpc *rpc;
    int port;

    const struct server_settings *settings;
    struct credentials credentials;
    struct auth auth;
    struct introspection *introspection;
    struct rpc *probes; /* NULL without --probe-listen */
    struct lead_route lead_routes[LEAD_METHODS];
    struct rpc_route routes[INTROSPECTION_ROUTES + 1 + LEAD_METHODS]; /* the 1 is the shard's */
};

/* Reads the credentials and makes the routes. This starts no thread. Call listeners_close() even if
 * it fails. */
bool listeners_prepare(struct listeners *listeners, const struct server_settings *settings,
                       struct status *status);

/* Begins to listen, and prints the ports on standard output. */
bool listeners_open(struct listeners *listeners, struct status *status);

/* Prints "WHAT on HOST:PORT". The host is that of `address`, whose own port may be 0. */
void listeners_announce(const char *what, const char *address, int port);

/* Accepts calls to --probe-listen, without waiting. Every few milliseconds is often enough. */
void listeners_poll_probes(struct listeners *listeners);

/* The cores must have closed all of their links first. */
void listeners_close(struct listeners *listeners);
