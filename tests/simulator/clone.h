/* Copies a message field by field. To pack and parse each one would be a third of a run's time. */
#pragma once

#include "common/wire/message.h"

/* As message_clone(). */
struct message *clone_message(const ProtobufCMessage *body);
