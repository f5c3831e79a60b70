/* grpc.health.v1. A shard is healthy whenever its loop turns. Health that waited for the other
 * shards could deadlock a start-up in which they cannot find it until it is healthy. */
#include "grpc/health/v1/health.pb-c.h"
#include "server/introspection/responder.h"

/* The empty name means the server as a whole. */
static bool is_served(const struct catalog *catalog, const Health__HealthCheckRequest *request)
{
    return !request->service[0] || catalog_has_service(catalog, request->service);
}

static bool report(const struct catalog *catalog, const void *request, struct link *link,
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

static bool check(const struct catalog *catalog, const void *request, struct link *link,
                  struct status *status)
{
    if (!is_served(catalog, request))
        return fail(status, CODE_NOT_FOUND,
                    "there is no such service here; leave the name empty to ask about the shard");
    return report(catalog, request, link, status);
}

const struct responder HEALTH_CHECK = {
    .method = {"/grpc.health.v1.Health/Check", &health__health_check_request__descriptor,
               &health__health_check_response__descriptor, .streams_requests = false},
    .answer = check,
};

const struct responder HEALTH_WATCH = {
    .method = {"/grpc.health.v1.Health/Watch", &health__health_check_request__descriptor,
               &health__health_check_response__descriptor, .streams_requests = false},
    .answer = report,
    .streams_responses = true,
};
