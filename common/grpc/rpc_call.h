/* Carries a link on one gRPC call. Only rpc.c uses this: it creates the calls and runs their
 * completion queue. */
#pragma once

#include <grpc/grpc.h>
#include <sys/queue.h>

#include "common/grpc/rpc.h"

#define BEARER "Bearer "

/* The tag of an operation in the completion queue: what to run when the operation completes. */
struct completion {
    void (*run)(void *context, bool ok);
    void *context;
};

LIST_HEAD(call_list, link_call);

/* These make a link of an incoming and of an outgoing call. Both take over the gRPC objects, even
 * if they return NULL for lack of memory. A call leaves `list` and is freed once its link is closed
 * and gRPC has completed all its operations. */
struct link *call_accept(struct call_list *list, grpc_call *handle,
                         const struct rpc_method *method);
struct link *call_dial(struct call_list *list, grpc_channel *channel, grpc_call *handle,
                       const struct rpc_method *method, const char *address,
                       const struct token *token, bool wait_for_ready);

/* Counts the incoming calls that are still open, for a listener's limits. */
struct call_counts {
    size_t connections; /* that have such a call */
    size_t from_peer;   /* calls on the connection from `peer` */
};
struct call_counts call_count(const struct call_list *list, const char *peer);

/* Cancels closed calls that have lingered too long, and has waiting calls try to connect again. It
 * should run about once a second. Returns how many calls there are. */
size_t call_sweep(struct call_list *list, uint64_t now_ms);

void call_cancel_all(struct call_list *list);
