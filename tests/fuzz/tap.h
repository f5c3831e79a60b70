/* Links on which an input may meddle with the messages of real cores, in either direction. */
#pragma once

#include "common/wire/methods.h"
#include "tests/fuzz/fuzz.h"

enum meddling {
    MEDDLE_EDIT,
    MEDDLE_EDIT_TWICE,
    MEDDLE_EDIT_COPY, /* the true message goes first */
    MEDDLE_DROP,
    MEDDLE_REPEAT,
    MEDDLE_RECALL, /* an earlier message of the type, from any link, goes first */
    MEDDLE_PAYLOAD,
    MEDDLINGS,
};

/* Returns the dialler's end. */
struct link *tap_pair(const struct rpc_method *method, struct link **acceptor);

/* The acceptor's end, for a dialler's; NULL once that has been closed. */
struct link *tap_peer(const struct link *link);

/* Meddles with a message once `delay` others have passed. The input has a byte for what to do, and
 * the rest for how. It must last until then. */
void tap_plan(uint8_t delay, struct input input);

/* Sends an earlier message of the type, or else a blank one, with some edits. */
void tap_forge(struct link *link, const ProtobufCMessageDescriptor *type, struct input *input);

/* Cancels the plans. Returns whether all that passed between the lead and the shards was true. */
bool tap_stop(void);

/* Forgets all messages. */
void tap_clear(void);
