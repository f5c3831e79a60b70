/* Fuzzes the reflection and health services, from the wire to the answer.
 *
 * An input is a series of operations. Each has a byte for what is done and on which method's call;
 * a request then has a byte for its length, and its bytes. */
#include <stdlib.h>
#include <string.h>

#include "server/introspection/introspection.h"
#include "tests/fuzz/edit.h"

enum reflection_op {
    OP_ASK,
    OP_ASK_REPEATED, /* the request is repeated, which protobuf reads as one */
    OP_FINISH,
    OP_HANG_UP,
    OP_STALL, /* the client stops reading its answers, or starts again */
    OP_FLOOD, /* opens many calls at once */
    OP_KINDS,
};

enum {
    REPEATS = 40,
    FLOOD_CALLS = 130,
};

/* The shard's end of a call. */
struct served_call {
    struct link link;
    struct served_call **owner; /* set to NULL when the shard closes the call */
    size_t answers;
};

static struct introspection *introspection;
static struct rpc_route routes[INTROSPECTION_ROUTES];
static size_t open_calls;

static void check_answer(struct link *link, const ProtobufCMessage *body,
                         const struct payload *payload)
{
    ensure(payload->bytes == 0 && link->waiting && protobuf_c_message_check(body));
    /* An answer repeats its request, so it need be UTF-8 only if the request was. */
    ensure(strings_are_utf8(body) || !strings_are_utf8(link->waiting->body));
    struct message *copy = message_clone(body);
    ensure(copy);
    message_free(copy);
    ((struct served_call *)link)->answers++;
}

static void check_taken(struct link *link)
{
    struct served_call *call = (struct served_call *)link;
    ensure(call->answers == 1);
    call->answers = 0;
}

static void close_call(struct link *link, const struct status *status)
{
    struct served_call *call = (struct served_call *)link;
    ensure(status->code == CODE_OK || status->message[0]);
    *call->owner = NULL;
    open_calls--;
    free(call);
}

static struct link *link_of(struct served_call **owner, size_t route)
{
    static const struct link_carrier carrier = {check_answer, check_taken, close_call};
    if (!*owner) {
        *owner = calloc(1, sizeof **owner);
        ensure(*owner);
        **owner = (struct served_call){.link.carrier = &carrier, .owner = owner};
        open_calls++;
        routes[route].accept(routes[route].context, &(*owner)->link);
    }
    return &(*owner)->link;
}

static void ask(struct link *link, size_t route, struct input request, size_t repeats)
{
    struct iovec parts[REPEATS];
    for (size_t i = 0; i < repeats; i++)
        parts[i] = (struct iovec){(void *)request.data, request.size};
    struct payload wire = {parts, repeats, repeats * request.size, NULL};
    if (link->waiting || link->finished)
        return;
    link->waiting = message_decode(routes[route].method->request, &wire, &link->status);
    link->ended = !link->waiting;
}

static void settle(void)
{
    for (int polls = 0; introspection_poll(introspection); polls++)
        ensure(polls < 2);
}

void target_run(struct input input)
{
    struct served_call *calls[INTROSPECTION_ROUTES + 2 * FLOOD_CALLS] = {0};
    size_t call_count = INTROSPECTION_ROUTES;
    while (input.size > 0) {
        uint8_t byte = input_byte(&input);
        size_t route = byte % INTROSPECTION_ROUTES;
        enum reflection_op op = (enum reflection_op)(byte / INTROSPECTION_ROUTES % OP_KINDS);
        struct link *link = link_of(&calls[route], route);
        if (op == OP_ASK || op == OP_ASK_REPEATED)
            ask(link, route, input_take(&input, input_byte(&input)), op == OP_ASK ? 1 : REPEATS);
        link->finished |= op == OP_FINISH;
        link->ended |= op == OP_HANG_UP;
        if (op == OP_STALL)
            link->backlog_bytes ^= LINK_ROOM_BYTES;
        for (size_t i = 0; op == OP_FLOOD && i < FLOOD_CALLS && call_count < COUNT(calls); i++)
            link_of(&calls[call_count++], route);
        settle();
    }
    for (size_t i = 0; i < call_count; i++)
        if (calls[i])
            calls[i]->link.ended = true;
    settle();
    ensure(open_calls == 0);
}

void target_prepare(void)
{
    static const char *const names[] = {
        "stepwell.v1.State",       "stepwell.v1.State.GetStatus",
        "stepwell.v1.Frame.body",  "stepwell.v1.Decision.VERDICT_APPLY",
        "stepwell/v1/state.proto", "grpc.health.v1.HealthCheckResponse.ServingStatus",
    };
    struct status status;
    introspection = introspection_open(&status);
    ensure(introspection);
    introspection_routes(introspection, routes);
    for (size_t route = 0; route < INTROSPECTION_ROUTES; route++) {
        const ProtobufCMessageDescriptor *type = routes[route].method->request;
        for (size_t i = 0; i < type->n_fields * COUNT(names); i++) {
            const char *name = names[i % COUNT(names)];
            uint8_t length = (uint8_t)strlen(name);
            uint8_t tag = (uint8_t)(type->fields[i / COUNT(names)].id << 3 | 2);
            seed_add((uint8_t[]){(uint8_t)route, (uint8_t)(length + 2), tag, length}, 4, name,
                     length);
        }
    }
}
