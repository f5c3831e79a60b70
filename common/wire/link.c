#include "common/wire/link.h"

struct message *link_take(struct link *link)
{
    struct message *message = link->waiting;
    if (message) {
        link->waiting = NULL;
        link->carrier->taken(link);
    }
    return message;
}

void link_skip(struct link *link)
{
    message_free(link_take(link));
}

void link_send(struct link *link, const ProtobufCMessage *body, const struct payload *payload)
{
    static const struct payload none;
    if (!link->ended)
        link->carrier->send(link, body, payload ? payload : &none);
}

void link_close(struct link *link, const struct status *status)
{
    static const struct status success;
    if (!link)
        return;
    message_free(link->waiting);
    link->waiting = NULL;
    link->carrier->close(link, status ? status : &success);
}

bool link_fail(const struct link *link, struct status *status)
{
    return fail(status, link->status.code ? link->status.code : CODE_ABORTED, "%s",
                *link->status.message ? link->status.message : "the stream ended early");
}

bool link_check_writer(const struct link *link, struct status *status)
{
    if (link->read_only)
        return fail(status, CODE_DENIED,
                    "this token is read-only; use one from the shards' --token-file");
    return true;
}
