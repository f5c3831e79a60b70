/* One call to the lead, with a deadline. */
#pragma once

#include "client/cli/command.h"
#include "common/rpc.h"

/* Returns the one response, which the caller frees. An error names the endpoint. */
struct message *ask(const struct arguments *arguments, const struct rpc_method *method,
                    const ProtobufCMessage *request, struct status *status);
