#include "server/listeners.h"

#include <stdio.h>
#include <string.h>

#include "common/wire/methods.h"

enum {
    PROBE_MESSAGE_MIB = 1,
    PROBE_CONNECTIONS = 1024,
    PROBE_STREAMS = 4,
};

/* Every shard serves the lead's methods, so that a caller who has the wrong address is told the
 * right one. */
static void accept_for_lead(void *context, struct link *link)
{
    const struct lead_route *route = context;
    const struct listeners *listeners = route->listeners;
    if (listeners->lead) {
        lead_accept(listeners->lead, link, route->method);
        return;
    }
    struct status status;
    status_set(&status, CODE_INVALID, "this is shard %u, not the lead; use the lead's address, %s",
               listeners->settings->shard, listeners->settings->lead);
    link_close(link, &status);
}

static void accept_for_shard(void *context, struct link *link)
{
    const struct listeners *listeners = context;
    shard_accept(listeners->shard, link);
}

bool listeners_prepare(struct listeners *listeners, const struct server_settings *settings,
                       struct status *status)
{
    listeners->settings = settings;
    if (!auth_open(&listeners->auth, settings, status))
        return false;
    if (!credentials_load(&listeners->credentials, &settings->credentials, status))
        return false;
    listeners->introspection = introspection_open(status);
    if (!listeners->introspection)
        return false;
    introspection_routes(listeners->introspection, listeners->routes);
    struct rpc_route *route = listeners->routes + INTROSPECTION_ROUTES;
    *route++ = (struct rpc_route){&METHOD_EXCHANGE, accept_for_shard, listeners};
    for (size_t i = 0; i < LEAD_METHODS; i++) {
        listeners->lead_routes[i] = (struct lead_route){listeners, lead_method(i)};
        *route++ = (struct rpc_route){lead_method(i), accept_for_lead, &listeners->lead_routes[i]};
    }
    return true;
}

void listeners_announce(const char *what, const char *address, int port)
{
    printf("%s on %.*s:%d\n", what, (int)(strrchr(address, ':') - address), address, port);
    fflush(stdout);
}

/* Listens for the kubelet's probes, which have neither TLS nor a token. So this port serves only
 * the first route, which is health's Check. Returns the port, or 0 on failure. */
static int listen_for_probes(struct listeners *listeners, struct status *status)
{
    struct rpc_listener listener = {.address = listeners->settings->probe_listen,
                                    .routes = listeners->routes,
                                    .route_count = 1,
                                    .max_message_mib = PROBE_MESSAGE_MIB,
                                    .max_connections = PROBE_CONNECTIONS,
                                    .max_streams = PROBE_STREAMS};
    listeners->probes = rpc_open(NULL, status);
    if (!listeners->probes)
        return 0;
    return rpc_listen(listeners->probes, &listener, status);
}

bool listeners_open(struct listeners *listeners, struct status *status)
{
    const struct server_settings *settings = listeners->settings;
    struct rpc_listener listener = {
        .address = settings->listen,
        .routes = listeners->routes,
        .route_count = sizeof listeners->routes / sizeof *listeners->routes,
        .mutual = settings->mutual,
        /* A shard that belongs to a program must keep that program's connections while it is
         * stopped by Ctrl-Z or by a debugger. */
        .no_keepalive = settings->owner_pid != 0,
        .max_message_mib = settings->max_message_mib,
        .max_connections = settings->max_connections,
        .max_streams = settings->max_streams,
        .admit = auth_admit,
        .context = &listeners->auth,
    };
    listeners->rpc = rpc_open(&listeners->credentials, status);
    if (!listeners->rpc)
        return false;
    listeners->port = rpc_listen(listeners->rpc, &listener, status);
    if (!listeners->port)
        return false;
    int probe_port = 0;
    if (settings->probe_listen) {
        probe_port = listen_for_probes(listeners, status);
        if (!probe_port)
            return false;
    }
    listeners_announce("listening", settings->listen, listeners->port);
    if (probe_port)
        listeners_announce("probes", settings->probe_listen, probe_port);
    return true;
}

void listeners_poll_probes(struct listeners *listeners)
{
    if (listeners->probes)
        rpc_wait(listeners->probes, 0);
}

void listeners_close(struct listeners *listeners)
{
    introspection_close(listeners->introspection);
    rpc_close(listeners->probes);
    rpc_close(listeners->rpc);
    credentials_free(&listeners->credentials);
}
