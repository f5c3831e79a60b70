#include "server/doors.h"

#include <stdio.h>
#include <string.h>

#include "common/methods.h"

enum {
    PROBE_MESSAGE_MIB = 1,
    PROBE_CONNECTIONS = 1024,
    PROBE_STREAMS = 4,
};

static void accept_for_lead(void *context, struct link *link)
{
    const struct lead_door *door = context;
    const struct settings *settings = door->doors->settings;
    if (door->doors->lead) {
        lead_accept(door->doors->lead, link, door->method);
        return;
    }
    struct status status;
    status_set(&status, CODE_INVALID, "this is shard %u, not the lead; use the lead's address, %s",
               settings->shard, settings->lead);
    link_close(link, &status);
}

static void accept_for_shard(void *doors, struct link *link)
{
    shard_accept(((struct doors *)doors)->shard, link);
}

bool doors_prepare(struct doors *doors, const struct settings *settings, struct status *status)
{
    doors->settings = settings;
    if (!gate_open(&doors->gate, settings, status) ||
        !credentials_load(&doors->credentials, &settings->credentials, status))
        return false;
    doors->introspection = introspection_open(status);
    if (!doors->introspection)
        return false;
    introspection_routes(doors->introspection, doors->routes);
    struct rpc_route *route = doors->routes + INTROSPECTION_ROUTES;
    *route++ = (struct rpc_route){&METHOD_EXCHANGE, accept_for_shard, doors};
    for (size_t i = 0; i < LEAD_METHODS; i++) {
        doors->lead_doors[i] = (struct lead_door){doors, lead_method(i)};
        *route++ = (struct rpc_route){lead_method(i), accept_for_lead, &doors->lead_doors[i]};
    }
    return true;
}

void doors_announce(const char *what, const char *address, int port)
{
    printf("%s on %.*s:%d\n", what, (int)(strrchr(address, ':') - address), address, port);
    fflush(stdout);
}

/* The kubelet's probes have neither TLS nor a token. Check is the first of the routes. */
static int listen_for_probes(struct doors *doors, struct status *status)
{
    struct rpc_listener listener = {.address = doors->settings->probe_listen,
                                    .routes = doors->routes,
                                    .route_count = 1,
                                    .max_message_mib = PROBE_MESSAGE_MIB,
                                    .max_connections = PROBE_CONNECTIONS,
                                    .max_streams = PROBE_STREAMS};
    doors->probes = rpc_open(NULL, status);
    return doors->probes ? rpc_listen(doors->probes, &listener, status) : 0;
}

bool doors_open(struct doors *doors, struct status *status)
{
    const struct settings *settings = doors->settings;
    struct rpc_listener listener = {
        .address = settings->listen,
        .routes = doors->routes,
        .route_count = sizeof doors->routes / sizeof *doors->routes,
        .mutual = settings->mutual,
        /* A shard that belongs to a program must sit out that program's Ctrl-Z, or its debugger. */
        .trusts_silence = settings->owner_pid != 0,
        .max_message_mib = settings->max_message_mib,
        .max_connections = settings->max_connections,
        .max_streams = settings->max_streams,
        .admit = gate_admit,
        .context = &doors->gate,
    };
    doors->rpc = rpc_open(&doors->credentials, status);
    doors->port = doors->rpc ? rpc_listen(doors->rpc, &listener, status) : 0;
    int probe_port = doors->port && settings->probe_listen ? listen_for_probes(doors, status) : 0;
    if (!doors->port || (settings->probe_listen && !probe_port))
        return false;
    doors_announce("listening", settings->listen, doors->port);
    if (probe_port)
        doors_announce("probes", settings->probe_listen, probe_port);
    return true;
}

void doors_see_to_probes(struct doors *doors)
{
    if (doors->probes)
        rpc_wait(doors->probes, 0);
}

void doors_close(struct doors *doors)
{
    introspection_close(doors->introspection);
    rpc_close(doors->probes);
    rpc_close(doors->rpc);
    credentials_free(&doors->credentials);
}
