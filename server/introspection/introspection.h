/* gRPC's standard health and reflection services, which its C core does not have. They run on the
 * thread that waits on the `rpc` whose routes they are. */
#pragma once

#include "common/grpc/rpc.h"

enum {
    INTROSPECTION_ROUTES = 4
};

struct introspection;

struct introspection *introspection_open(struct status *status);

/* Ends the calls that are open, so it goes before rpc_close(). NULL is allowed. */
void introspection_close(struct introspection *introspection);

/* Fills INTROSPECTION_ROUTES entries, of which the first is health's Check. */
void introspection_routes(struct introspection *introspection, struct rpc_route *routes);

/* Answers what has arrived. Returns whether it did anything. */
bool introspection_poll(struct introspection *introspection);
