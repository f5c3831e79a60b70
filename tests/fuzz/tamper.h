/* In-memory links on which an input may tamper with the messages of real cores, in either
 * direction. */
#pragma once

#include "common/wire/methods.h"
#include "tests/fuzz/fuzz.h"

enum tamper_kind {
    TAMPER_EDIT,
    TAMPER_EDIT_TWICE,
    TAMPER_EDIT_COPY, /* the true message goes first */
    TAMPER_DROP,
    TAMPER_REPEAT,
    TAMPER_REPLAY, /* an earlier message of the same type, from any link, goes first */
    TAMPER_PAYLOAD,
    TAMPER_KINDS,
};

/* Opens a call, and returns the dialler's end. The caller owns both ends. */
struct link *tamper_link_pair(const struct rpc_method *method, struct link **acceptor);

/* Returns the acceptor's end of a dialler's link, or NULL once either end has been closed. */
struct link *tamper_acceptor(const struct link *link);

/* Tampers with a message once `delay` other messages have passed. The input's first byte chooses
 * the kind of tampering, and the rest its details. The input's bytes must last until then. */
void tamper_schedule(uint8_t delay, struct input input);

/* Sends an earlier message of the type, or else a blank one, with some edits. */
void tamper_forge(struct link *link, const ProtobufCMessageDescriptor *type, struct input *input);

/* Cancels all scheduled tampering. Returns whether every message between the lead and the shards
 * was genuine. */
bool tamper_stop(void);

/* Forgets all messages. */
void tamper_clear(void);
