/* A responder is one method of the health or reflection service, with the function that answers it.
 * introspection.c keeps the calls, and passes each request to its responder. */
#pragma once

#include "common/wire/methods.h"
#include "server/introspection/catalog.h"

struct responder {
    struct rpc_method method;
    /* Sends the answer to `request`, or fails with the status that should end the call. */
    bool (*answer)(const struct proto_catalog *catalog, const void *request, struct link *link,
                   struct status *status);
    bool streams_responses; /* otherwise the first answer ends the call */
};

extern const struct responder HEALTH_CHECK;
extern const struct responder HEALTH_WATCH;
extern const struct responder REFLECTION_V1;
extern const struct responder REFLECTION_V1ALPHA;
