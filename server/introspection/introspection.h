/* Serves gRPC's standard health and reflection services, which its C core lacks. All of this runs
 * on the thread that calls rpc_wait() for the routes. */
#pragma once

#include "common/grpc/rpc.h"

enum {
    INTROSPECTION_ROUTES = 4
};

struct introspection;

struct introspection *introspection_open(struct status *status);

/* Ends the open calls, and so must come before rpc_close(). NULL is allowed. */
void introspection_close(struct introspection *introspection);

/* Fills INTROSPECTION_ROUTES entries, of which the first is health's Check. */
void introspection_routes(struct introspection *introspection, struct rpc_route *routes);

/* Answers the requests that have arrived. Returns whether there was anything to do. */
bool introspection_poll(struct introspection *introspection);
