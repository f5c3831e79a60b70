/* A server's side of gRPC: its credentials, the ports that it serves, and where each call goes. */
#pragma once

#include "server/auth.h"
#include "server/introspection/introspection.h"
#include "server/lead/lead.h"
#include "server/shard/shard.h"

/* Starts zeroed. Its owner sets the cores before it first waits. */
struct listeners {
    struct shard *shard;
    struct lead *lead; /* on shard 0 only */
    struct rpc *rpc;
    int port;

    const struct settings *settings;
    struct credentials credentials;
    struct auth auth;
    struct introspection *introspection;
    struct rpc *probes; /* NULL without --probe-listen */
    struct lead_listener {
        struct listeners *listeners;
        const struct rpc_method *method;
    } lead_listeners[LEAD_METHODS];
    struct rpc_route routes[INTROSPECTION_ROUTES + 1 + LEAD_METHODS];
};

/* Reads the credentials. On failure they still need closing. */
bool listeners_prepare(struct listeners *listeners, const struct settings *settings,
                       struct status *status);

/* Listens, and says where on standard output. */
bool listeners_open(struct listeners *listeners, struct status *status);

/* Prints "WHAT on HOST:PORT", with the port that `address` really has. */
void listeners_announce(const char *what, const char *address, int port);

/* Every link that the cores had must have been closed. */
void listeners_close(struct listeners *listeners);

/* Takes in the probes' calls, which need be done only every few milliseconds. */
void listeners_see_to_probes(struct listeners *listeners);
