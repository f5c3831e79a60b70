/* Keeps the open health and reflection calls, and bounds what they can make a shard hold. */
#include "server/introspection/introspection.h"

#include <stdlib.h>
#include <string.h>

#include "server/introspection/responder.h"

enum {
    MAX_CALLS = 256,
    MAX_REQUEST_BYTES = 4096,
    /* A caller with this much still to read is not answered again until it has read some. */
    MAX_BACKLOG_BYTES = 64 << 10,
};

static const struct responder *const RESPONDERS[INTROSPECTION_ROUTES] = {
    &HEALTH_CHECK,
    &HEALTH_WATCH,
    &REFLECTION_V1,
    &REFLECTION_V1ALPHA,
};

/* The context of one method's route. */
struct responder_route {
    struct introspection *introspection;
    const struct responder *responder;
};

struct open_call {
    struct link *link; /* NULL once closed */
    const struct responder *responder;
    bool answered;
};

struct introspection {
    struct proto_catalog catalog;
    struct responder_route route_contexts[INTROSPECTION_ROUTES];
    size_t call_count;
    struct open_call calls[MAX_CALLS]; /* oldest first */
};

struct introspection *introspection_open(struct status *status)
{
    struct introspection *introspection = calloc(1, sizeof *introspection);
    if (!introspection) {
        status_set_memory(status);
        return NULL;
    }
    if (!proto_catalog_open(&introspection->catalog, status)) {
        introspection_close(introspection);
        return NULL;
    }
    return introspection;
}

void introspection_close(struct introspection *introspection)
{
    static const struct status stopping = {CODE_UNAVAILABLE, "the shard is stopping"};
    if (!introspection)
        return;
    for (size_t i = 0; i < introspection->call_count; i++)
        link_close(introspection->calls[i].link, &stopping);
    proto_catalog_close(&introspection->catalog);
    free(introspection);
}

/* Makes room for a new call. If the new call were refused instead, idle streams could make a
 * liveness probe fail. */
static void evict_oldest(struct introspection *introspection)
{
    struct status status;
    status_set(&status, CODE_EXHAUSTED,
               "a shard keeps %d health and reflection calls open, and this was the oldest; call "
               "again",
               MAX_CALLS);
    link_close(introspection->calls[0].link, &status);
    introspection->call_count--;
    memmove(introspection->calls, introspection->calls + 1,
            introspection->call_count * sizeof *introspection->calls);
}

static void accept_call(void *context, struct link *link)
{
    const struct responder_route *route = context;
    struct introspection *introspection = route->introspection;
    if (introspection->call_count == MAX_CALLS)
        evict_oldest(introspection);
    introspection->calls[introspection->call_count++] =
        (struct open_call){.link = link, .responder = route->responder};
}

void introspection_routes(struct introspection *introspection, struct rpc_route *routes)
{
    for (size_t i = 0; i < INTROSPECTION_ROUTES; i++) {
        struct responder_route *route = &introspection->route_contexts[i];
        *route = (struct responder_route){introspection, RESPONDERS[i]};
        routes[i] = (struct rpc_route){&RESPONDERS[i]->method, accept_call, route};
    }
}

static void end_call(struct open_call *call, const struct status *status)
{
    link_close(call->link, status);
    call->link = NULL;
}

static bool check_request(const struct open_call *call, struct status *status)
{
    if (call->answered && !call->responder->method.streams_requests)
        return fail(status, CODE_INVALID, "this method takes one request; make a call for each");
    size_t bytes = call->link->waiting->wire_bytes;
    if (bytes > MAX_REQUEST_BYTES)
        return fail(status, CODE_EXHAUSTED,
                    "the request has %zu bytes; keep health and reflection requests within %d",
                    bytes, MAX_REQUEST_BYTES);
    return true;
}

/* Answers the call's waiting request, or ends the call. Returns false if the request must wait
 * until the caller has read more of its earlier answers. */
static bool on_request(const struct proto_catalog *catalog, struct open_call *call)
{
    struct status status;
    if (!check_request(call, &status)) {
        end_call(call, &status);
        return true;
    }
    if (call->link->backlog_bytes >= MAX_BACKLOG_BYTES)
        return false;
    if (!call->responder->answer(catalog, link_peek(call->link), call->link, &status)) {
        end_call(call, &status);
    } else if (call->responder->streams_responses) {
        call->answered = true;
        link_skip(call->link);
    } else {
        end_call(call, NULL);
    }
    return true;
}

/* Returns whether there was anything to do for the call. */
static bool poll_call(const struct proto_catalog *catalog, struct open_call *call)
{
    static const struct status empty = {CODE_INVALID, "the call had no request; send one"};
    const struct link *link = call->link;
    if (link->waiting && !link->ended)
        return on_request(catalog, call);
    if (link->ended || (link->finished && call->responder->method.streams_requests))
        end_call(call, NULL);
    else if (link->finished && !call->answered)
        end_call(call, &empty);
    return !call->link;
}

bool introspection_poll(struct introspection *introspection)
{
    bool active = false;
    size_t kept = 0;
    for (size_t i = 0; i < introspection->call_count; i++) {
        struct open_call *call = &introspection->calls[i];
        active |= poll_call(&introspection->catalog, call);
        if (call->link)
            introspection->calls[kept++] = *call;
    }
    introspection->call_count = kept;
    return active;
}
