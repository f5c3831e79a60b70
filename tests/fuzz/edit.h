/* Edits and inspects any protobuf message, through its descriptor. */
#pragma once

#include "common/wire/message.h"
#include "tests/fuzz/fuzz.h"

/* Changes one field, at any depth, as the input says. Whatever the edit adds is in the message's
 * own memory. */
void edit_message(struct message *message, struct input *input);

/* Returns a message with no field set, which the caller frees. */
struct message *blank_message(const ProtobufCMessageDescriptor *type);

/* Returns whether there is an unknown field at any depth. */
bool has_unknown_fields(const ProtobufCMessage *body);

/* Returns whether the strings at every depth are UTF-8. Otherwise most protobuf libraries refuse
 * the whole message. */
bool strings_are_utf8(const ProtobufCMessage *body);
