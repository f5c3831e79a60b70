/* One storage request, as the thread that runs it sees it. StorageRequest, in training.proto, says
 * what each kind of request does. Every function here may block. */
#pragma once

#include "common/base/log.h"
#include "common/wire/frame.h"
#include "storage/overview.h"

struct storage_request {
    Wire__StorageRequest *args; /* the caller's message, which a handler may modify */
    struct blob_store blobs;
    struct log log;
    struct catalog catalog; /* of the request's job; loaded only for the kinds that need it */
};

/* Checks the request's arguments, and runs the handler for its kind to the end. */
bool storage_request_run(struct storage_request *request, struct status *status);

/* Returns the name of the checkpoint that the request is about. */
static inline struct checkpoint_name
storage_request_checkpoint(const struct storage_request *request)
{
    return (struct checkpoint_name){request->args->checkpoint, request->args->writer};
}

/* ---- A handler's input and output. request_channel.c defines these, and both fail once the
 * request has been cancelled. Tests that have no storage service define their own. */

/* Waits for the caller's next message. The handler frees it. */
struct message *storage_request_receive(struct storage_request *request, struct status *status);

/* Sends the caller `body`, which is one of a Frame's alternatives. `payload` may be NULL. It waits
 * while the caller is far behind. */
bool storage_request_answer(struct storage_request *request, const ProtobufCMessage *body,
                            const struct payload *payload, struct status *status);
