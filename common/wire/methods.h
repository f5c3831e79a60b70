/* Describes Stepwell's own gRPC methods, for both their callers and their servers. */
#pragma once

#include "common/wire/link.h"

struct rpc_method {
    const char *path; /* such as "/stepwell.v1.State/GetStatus" */
    const ProtobufCMessageDescriptor *request;
    const ProtobufCMessageDescriptor *response;
    bool streams_requests; /* otherwise the dialler's side finishes with its first message */
};

/* The means by which a core makes a call. `dial` returns NULL if out of memory. */
struct dialler {
    struct link *(*dial)(void *context, const char *address, const struct rpc_method *method);
    void *context;
};

static inline struct link *dialler_call(const struct dialler *dialler, const char *address,
                                        const struct rpc_method *method)
{
    return dialler->dial(dialler->context, address, method);
}

extern const struct rpc_method METHOD_CONTROL;
extern const struct rpc_method METHOD_EXCHANGE;
extern const struct rpc_method METHOD_FOLLOW;

extern const struct rpc_method METHOD_GET_STATUS;
extern const struct rpc_method METHOD_LIST_TENSORS;
extern const struct rpc_method METHOD_READ_TENSOR;
extern const struct rpc_method METHOD_GET_GRADIENT_NORMS;
extern const struct rpc_method METHOD_CONSOLIDATE;
extern const struct rpc_method METHOD_RESTORE;
extern const struct rpc_method METHOD_DELETE_JOB;
extern const struct rpc_method METHOD_SAVE_CHECKPOINT;
extern const struct rpc_method METHOD_LIST_CHECKPOINTS;
extern const struct rpc_method METHOD_VERIFY_CHECKPOINTS;
extern const struct rpc_method METHOD_RESTORE_CHECKPOINT;
extern const struct rpc_method METHOD_DELETE_CHECKPOINTS;
