#include "tests/fuzz/tap.h"

#include <stdlib.h>
#include <string.h>

#include "common/wire/frame.h"
#include "common/wire/methods.h"
#include "tests/fuzz/edit.h"

enum {
    MAX_PLANS = 8,
    MAX_CALLS = 256,
    KEPT_MESSAGES = 64,
};

struct plan {
    uint64_t due; /* as a count of messages; 0 for never */
    enum meddling meddling;
    struct input how;
};

static struct {
    uint64_t count;
    size_t plan_count;
    struct plan plans[MAX_PLANS];
    struct message *kept[KEPT_MESSAGES];
    bool shards_misled;
    size_t call_count;
    struct {
        const struct link *dialler;
        struct link *acceptor;
    } calls[MAX_CALLS]; /* of which both ends are open */
} tap;

static const struct link_carrier *pair;

static const ProtobufCMessage *recall(const ProtobufCMessageDescriptor *type, uint8_t age)
{
    for (uint64_t i = 0; i < KEPT_MESSAGES; i++) {
        const struct message *message = tap.kept[(tap.count - age - i) % KEPT_MESSAGES];
        if (message && message->body->descriptor == type)
            return message->body;
    }
    return NULL;
}

static void send_edited(struct link *link, const ProtobufCMessage *body,
                        const struct payload *payload, unsigned edits, struct input *input)
{
    struct message *message = message_clone(body);
    ensure(message);
    while (edits-- > 0)
        edit_message(message, input);
    pair->send(link, message->body, payload);
    message_free(message);
}

/* Of another length, and filled with a byte that may make every element infinite or NaN. */
static void send_other_payload(struct link *link, const ProtobufCMessage *body, uint64_t bytes,
                               struct input *input)
{
    uint8_t how = input_byte(input);
    uint64_t change = how >> 2;
    bytes =
        (uint64_t[]){bytes, change, bytes + change, bytes > change ? bytes - change : 0}[how & 3];
    if (!protobuf_c_message_descriptor_get_field_by_name(body->descriptor, "payload"))
        bytes = 0;
    struct iovec part = {malloc(bytes + 1), bytes};
    ensure(part.iov_base);
    memset(part.iov_base, input_byte(input), bytes);
    pair->send(link, body, &(struct payload){&part, 1, bytes, NULL});
    free(part.iov_base);
}

static void meddle(struct link *link, const ProtobufCMessage *body, const struct payload *payload,
                   struct plan plan)
{
    static const struct payload none;
    trace("  meets meddling %d", plan.meddling);
    switch (plan.meddling) {
    case MEDDLE_EDIT:
    case MEDDLE_EDIT_TWICE:
        send_edited(link, body, payload, plan.meddling == MEDDLE_EDIT ? 1 : 2, &plan.how);
        break;
    case MEDDLE_EDIT_COPY:
    case MEDDLE_REPEAT:
        pair->send(link, body, payload);
        send_edited(link, body, payload, plan.meddling == MEDDLE_EDIT_COPY, &plan.how);
        break;
    case MEDDLE_RECALL:
        pair->send(link, recall(body->descriptor, input_byte(&plan.how)), &none);
        pair->send(link, body, payload);
        break;
    case MEDDLE_PAYLOAD:
        send_other_payload(link, body, payload->bytes, &plan.how);
        break;
    default:
        break;
    }
}

/* ---- The carriers */

static const char *name_of(const ProtobufCMessage *body)
{
    const Wire__Frame *frame = (const Wire__Frame *)body;
    bool framed = body->descriptor == &wire__frame__descriptor && frame->body_case && frame->join;
    return (framed ? &frame->join->base : body)->descriptor->short_name;
}

static void send_any(struct link *link, const ProtobufCMessage *body, const struct payload *payload)
{
    struct message **slot = &tap.kept[++tap.count % KEPT_MESSAGES];
    message_free(*slot);
    *slot = message_clone(body);
    ensure(*slot);
    trace("message %u: %s", (unsigned)tap.count, name_of(body));
    for (size_t i = 0; i < MAX_PLANS; i++) {
        if (tap.plans[i].due == tap.count) {
            meddle(link, body, payload, tap.plans[i]);
            return;
        }
    }
    pair->send(link, body, payload);
}

static void send_between_shards(struct link *link, const ProtobufCMessage *body,
                                const struct payload *payload)
{
    for (size_t i = 0; i < MAX_PLANS; i++)
        tap.shards_misled |= tap.plans[i].due == tap.count + 1;
    send_any(link, body, payload);
}

/* No peer may spoil the answers that stock clients get. */
static void send_answer(struct link *link, const ProtobufCMessage *body,
                        const struct payload *payload)
{
    ensure(strings_are_utf8(body));
    send_any(link, body, payload);
}

static void taken(struct link *link)
{
    pair->taken(link);
}

static void close_link(struct link *link, const struct status *status)
{
    if (status->code != CODE_OK)
        trace("a call ends with %d: %s", status->code, status->message);
    ensure(status->code == CODE_OK || status->message[0]);
    for (size_t i = 0; i < tap.call_count; i++)
        if (tap.calls[i].dialler == link || tap.calls[i].acceptor == link)
            tap.calls[i] = tap.calls[--tap.call_count];
    pair->close(link, status);
}

struct link *tap_peer(const struct link *link)
{
    for (size_t i = 0; i < tap.call_count; i++)
        if (tap.calls[i].dialler == link)
            return tap.calls[i].acceptor;
    return NULL;
}

struct link *tap_pair(const struct rpc_method *method, struct link **acceptor)
{
    static const struct link_carrier plain = {send_any, taken, close_link};
    static const struct link_carrier inner = {send_between_shards, taken, close_link};
    static const struct link_carrier answering = {send_answer, taken, close_link};
    struct link *dialler;
    ensure(link_pair(method->request, method->response, &dialler, acceptor));
    ensure(tap.call_count < MAX_CALLS);
    tap.calls[tap.call_count].dialler = dialler;
    tap.calls[tap.call_count++].acceptor = *acceptor;
    pair = dialler->carrier;
    dialler->carrier = method == &METHOD_FOLLOW ? &inner : &plain;
    (*acceptor)->carrier =
        method->response == METHOD_FOLLOW.response ? dialler->carrier : &answering;
    return dialler;
}

/* ---- Orders */

void tap_plan(uint8_t delay, struct input input)
{
    struct plan *plan = &tap.plans[tap.plan_count++ % MAX_PLANS];
    plan->due = tap.count + 1 + delay % 64;
    plan->meddling = (enum meddling)(input_byte(&input) % MEDDLINGS);
    plan->how = input;
}

void tap_forge(struct link *link, const ProtobufCMessageDescriptor *type, struct input *input)
{
    uint8_t how = input_byte(input);
    const ProtobufCMessage *earlier = how >> 2 ? recall(type, (uint8_t)((how >> 2) - 1)) : NULL;
    struct message *message = earlier ? message_clone(earlier) : blank_message(type);
    ensure(message);
    for (unsigned i = 0; i < (how & 3U); i++)
        edit_message(message, input);
    tap.shards_misled |= link->carrier->send == send_between_shards;
    link_send(link, message->body, NULL);
    message_free(message);
}

bool tap_stop(void)
{
    memset(tap.plans, 0, sizeof tap.plans);
    return !tap.shards_misled;
}

void tap_clear(void)
{
    for (size_t i = 0; i < KEPT_MESSAGES; i++)
        message_free(tap.kept[i]);
    memset(&tap, 0, sizeof tap);
}
