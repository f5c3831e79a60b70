/* A server's side of gRPC: its credentials, the ports that it serves, and where each call goes. */
#pragma once

#include "server/core/lead/lead.h"
#include "server/core/shard/shard.h"
#include "server/gate.h"
#include "server/introspection/introspection.h"

/* Starts zeroed. Its owner sets the cores before it first waits. */
struct doors {
    struct shard *shard;
    struct lead *lead; /* on shard 0 only */
    struct rpc *rpc;
    int port;

    const struct settings *settings;
    struct credentials credentials;
    struct gate gate;
    struct introspection *introspection;
    struct rpc *probes; /* NULL without --probe-listen */
    struct lead_door {
        struct doors *doors;
        const struct rpc_method *method;
    } lead_doors[LEAD_METHODS];
    struct rpc_route routes[INTROSPECTION_ROUTES + 1 + LEAD_METHODS];
};

/* Reads the credentials. On failure they still need closing. */
bool doors_prepare(struct doors *doors, const struct settings *settings, struct status *status);

/* Listens, and says where on standard output. */
bool doors_open(struct doors *doors, struct status *status);

/* Prints "WHAT on HOST:PORT", with the port that `address` really has. */
void doors_announce(const char *what, const char *address, int port);

/* Every link that the cores had must have been closed. */
void doors_close(struct doors *doors);

/* Takes in the probes' calls, which need be done only every few milliseconds. */
void doors_see_to_probes(struct doors *doors);
