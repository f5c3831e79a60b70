#include "tests/fuzz/tamper.h"

#include <stdlib.h>
#include <string.h>

#include "common/wire/frame.h"
#include "common/wire/methods.h"
#include "tests/fuzz/edit.h"

enum {
    MAX_SCHEDULED = 8,
    MAX_CALLS = 256,
    KEPT_MESSAGES = 64,
};

struct tampering {
    uint64_t due; /* the number of the message to tamper with; 0 for none */
    enum tamper_kind kind;
    struct input how;
};

static struct {
    uint64_t count; /* of the messages sent so far */
    size_t scheduled_count;
    struct tampering scheduled[MAX_SCHEDULED];
    struct message *kept[KEPT_MESSAGES];
    bool shards_misled; /* a message between the lead and a shard was tampered with or forged */
    size_t call_count;
    struct {
        const struct link *dialler;
        struct link *acceptor;
    } calls[MAX_CALLS]; /* the calls that are open at both ends */
} tamper;

/* The carrier of link_pair(), which the carriers below wrap. */
static const struct link_carrier *pair_carrier;

/* Returns a kept message of this type, looking back from `age` messages ago; or NULL. */
static const ProtobufCMessage *find_earlier(const ProtobufCMessageDescriptor *type, uint8_t age)
{
    for (uint64_t i = 0; i < KEPT_MESSAGES; i++) {
        const struct message *message = tamper.kept[(tamper.count - age - i) % KEPT_MESSAGES];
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
    pair_carrier->send(link, message->body, payload);
    message_free(message);
}

/* Sends the body with a payload that may have another length, and that is filled with one byte.
 * That byte may make every element infinite or NaN. */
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
    pair_carrier->send(link, body, &(struct payload){&part, 1, bytes, NULL});
    free(part.iov_base);
}

static void send_tampered(struct link *link, const ProtobufCMessage *body,
                          const struct payload *payload, struct tampering tampering)
{
    static const struct payload none;
    trace("  is tampered with, by kind %d", tampering.kind);
    switch (tampering.kind) {
    case TAMPER_EDIT:
    case TAMPER_EDIT_TWICE:
        send_edited(link, body, payload, tampering.kind == TAMPER_EDIT ? 1 : 2, &tampering.how);
        break;
    case TAMPER_EDIT_COPY:
    case TAMPER_REPEAT:
        pair_carrier->send(link, body, payload);
        send_edited(link, body, payload, tampering.kind == TAMPER_EDIT_COPY, &tampering.how);
        break;
    case TAMPER_REPLAY:
        pair_carrier->send(link, find_earlier(body->descriptor, input_byte(&tampering.how)), &none);
        pair_carrier->send(link, body, payload);
        break;
    case TAMPER_PAYLOAD:
        send_other_payload(link, body, payload->bytes, &tampering.how);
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
    struct message **slot = &tamper.kept[++tamper.count % KEPT_MESSAGES];
    message_free(*slot);
    *slot = message_clone(body);
    ensure(*slot);
    trace("message %u: %s", (unsigned)tamper.count, name_of(body));
    for (size_t i = 0; i < MAX_SCHEDULED; i++) {
        if (tamper.scheduled[i].due == tamper.count) {
            send_tampered(link, body, payload, tamper.scheduled[i]);
            return;
        }
    }
    pair_carrier->send(link, body, payload);
}

static void send_between_shards(struct link *link, const ProtobufCMessage *body,
                                const struct payload *payload)
{
    for (size_t i = 0; i < MAX_SCHEDULED; i++)
        tamper.shards_misled |= tamper.scheduled[i].due == tamper.count + 1;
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
    pair_carrier->taken(link);
}

static void close_link(struct link *link, const struct status *status)
{
    if (status->code != CODE_OK)
        trace("a call ends with %d: %s", status->code, status->message);
    ensure(status->code == CODE_OK || status->message[0]);
    for (size_t i = 0; i < tamper.call_count; i++)
        if (tamper.calls[i].dialler == link || tamper.calls[i].acceptor == link)
            tamper.calls[i] = tamper.calls[--tamper.call_count];
    pair_carrier->close(link, status);
}

struct link *tamper_acceptor(const struct link *link)
{
    for (size_t i = 0; i < tamper.call_count; i++)
        if (tamper.calls[i].dialler == link)
            return tamper.calls[i].acceptor;
    return NULL;
}

struct link *tamper_link_pair(const struct rpc_method *method, struct link **acceptor)
{
    static const struct link_carrier plain = {send_any, taken, close_link};
    static const struct link_carrier inner = {send_between_shards, taken, close_link};
    static const struct link_carrier answering = {send_answer, taken, close_link};
    struct link *dialler;
    ensure(link_pair(method->request, method->response, &dialler, acceptor));
    ensure(tamper.call_count < MAX_CALLS);
    tamper.calls[tamper.call_count].dialler = dialler;
    tamper.calls[tamper.call_count++].acceptor = *acceptor;
    pair_carrier = dialler->carrier;
    dialler->carrier = method == &METHOD_FOLLOW ? &inner : &plain;
    (*acceptor)->carrier =
        method->response == METHOD_FOLLOW.response ? dialler->carrier : &answering;
    return dialler;
}

/* ---- What an input asks for */

void tamper_schedule(uint8_t delay, struct input input)
{
    struct tampering *tampering = &tamper.scheduled[tamper.scheduled_count++ % MAX_SCHEDULED];
    tampering->due = tamper.count + 1 + delay % 64;
    tampering->kind = (enum tamper_kind)(input_byte(&input) % TAMPER_KINDS);
    tampering->how = input;
}

void tamper_forge(struct link *link, const ProtobufCMessageDescriptor *type, struct input *input)
{
    uint8_t how = input_byte(input);
    const ProtobufCMessage *earlier =
        how >> 2 ? find_earlier(type, (uint8_t)((how >> 2) - 1)) : NULL;
    struct message *message = earlier ? message_clone(earlier) : blank_message(type);
    ensure(message);
    for (unsigned i = 0; i < (how & 3U); i++)
        edit_message(message, input);
    tamper.shards_misled |= link->carrier->send == send_between_shards;
    link_send(link, message->body, NULL);
    message_free(message);
}

bool tamper_stop(void)
{
    memset(tamper.scheduled, 0, sizeof tamper.scheduled);
    return !tamper.shards_misled;
}

void tamper_clear(void)
{
    for (size_t i = 0; i < KEPT_MESSAGES; i++)
        message_free(tamper.kept[i]);
    memset(&tamper, 0, sizeof tamper);
}
