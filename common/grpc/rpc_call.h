/* One gRPC call as a link. Private to rpc.c, which makes the calls and runs the queue. */
#pragma once

#include <grpc/grpc.h>
#include <sys/queue.h>

#include "common/grpc/rpc.h"

#define BEARER "Bearer "

/* A completion queue's tag. */
struct completion {
    void (*run)(void *context, bool ok);
    void *context;
};

LIST_HEAD(call_list, call);

/* Each takes over the gRPC objects, even on failure. A call leaves `list` and is freed once its
 * link is closed and gRPC has let go of it. */
struct link *call_accept(struct call_list *list, grpc_call *handle,
                         const struct rpc_method *method);
struct link *call_dial(struct call_list *list, grpc_channel *channel, grpc_call *handle,
                       const struct rpc_method *method, const char *address,
                       const struct token *token, bool patient);

/* Of the calls that were accepted and are still open. */
struct call_census {
    size_t connections;
    size_t from_peer;
};
struct call_census call_count(const struct call_list *list, const char *peer);

/* To run about once a second. Returns how many calls there are. */
size_t call_sweep(struct call_list *list, uint64_t now_ms);

void call_cancel_all(struct call_list *list);
