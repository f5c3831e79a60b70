/* Prints any protobuf message as JSON, for scripts.
 *
 * Unlike in protobuf's own mapping, the keys are the .proto's names, every field is present, and
 * 64-bit numbers are numbers. The exception is a fixed64: it is a random id, too long for
 * JavaScript, so it is a string of hex digits, as are bytes. An enum is its value's name. An absent
 * message is null. */
#pragma once

#include <stdio.h>

#include <protobuf-c/protobuf-c.h>

#include "common/base/status.h"

/* The output is ASCII, so it is safe for a terminal. */
bool json_print_message(const ProtobufCMessage *message, FILE *stream, struct status *status);
bool json_print_list(const ProtobufCMessage *const *messages, size_t count, FILE *stream,
                     struct status *status);
