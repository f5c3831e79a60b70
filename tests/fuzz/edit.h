/* Changes one field of any protobuf message, at any depth, as an input says. */
#pragma once

#include "common/wire/message.h"
#include "tests/fuzz/fuzz.h"

/* Whatever the edit adds is in the message's own memory. */
void edit_message(struct message *message, struct input *input);

/* A message with no field set. */
struct message *blank_message(const ProtobufCMessageDescriptor *type);

/* At any depth, here and below. */
bool has_unknown_fields(const ProtobufCMessage *body);

/* Whether its strings are UTF-8, without which most protobuf libraries refuse the whole message. */
bool strings_are_utf8(const ProtobufCMessage *body);
