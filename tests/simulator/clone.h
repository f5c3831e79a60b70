/* Copies a message field by field. Packing and parsing each message would take a third of a run's
 * time. */
#pragma once

#include "common/wire/message.h"

/* Does what message_clone() does. The caller frees the copy. */
struct message *clone_message(const ProtobufCMessage *body);
