/* Answers grpc.health.v1. A shard is healthy whenever its loop is running. If its health depended
 * on the other shards, start-up could deadlock, since they may not find it until it is healthy. */
#include "grpc/health/v1/health.pb-c.h"
#include "server/introspection/responder.h"

/* The empty name means the server as a whole. */
static bool is_served(const struct proto_catalog *catalog,
                      const Health__HealthCheckRequest *request)
{
    return !request->service[0] || proto_catalog_has_service(catalog, request->service);
}

static bool send_health(const struct proto_catalog *catalog, const void *request, struct link *link,
                        struct status *status)
{
    (void)status;
    Health__HealthCheckResponse response = HEALTH__HEALTH_CHECK_RESPONSE__INIT;
    response.status = is_served(catalog, request)
                          ? HEALTH__HEALTH_CHECK_RESPONSE__SERVING_STATUS__SERVING
                          : HEALTH__HEALTH_CHECK_RESPONSE__SERVING_STATUS__SERVICE_UNKNOWN;
    link_send(link, &response.base, NULL);
    return true;
}

static bool on_check(const struct proto_catalog *catalog, const void *request, struct link *link,
                     struct status *status)
{
    if (!is_served(catalog, request))
        return fail(status, CODE_NOT_FOUND,
                    "there is no such service here; leave the name empty to ask about the shard");
    return send_health(catalog, request, link, status);
}

const struct responder HEALTH_CHECK = {
    .method = {"/grpc.health.v1.Health/Check", &health__health_check_request__descriptor,
               &health__health_check_response__descriptor, .streams_requests = false},
    .answer = on_check,
};

const struct responder HEALTH_WATCH = {
    .method = {"/grpc.health.v1.Health/Watch", &health__health_check_request__descriptor,
               &health__health_check_response__descriptor, .streams_requests = false},
    .answer = send_health,
    .streams_responses = true,
};
