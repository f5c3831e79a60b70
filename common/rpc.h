/* Links carried by gRPC. Every call, unary or streaming, is a link.
 *
 * An `rpc` owns a completion queue, and does its work inside rpc_wait(). One thread at a time may
 * use it and its links. */
#pragma once

#include "common/link.h"

struct rpc;

struct rpc_method {
    const char *path; /* such as "/stepwell.v1.State/GetStatus" */
    const ProtobufCMessageDescriptor *request;
    const ProtobufCMessageDescriptor *response;
    bool streams_requests; /* otherwise the dialler's side finishes with its first message */
};

/* How a core makes a call. NULL if out of memory. */
struct dialler {
    struct link *(*dial)(void *context, const char *address, const struct rpc_method *method);
    void *context;
};

static inline struct link *dialler_call(const struct dialler *dialler, const char *address,
                                        const struct rpc_method *method)
{
    return dialler->dial(dialler->context, address, method);
}

/* Where a server sends new calls of one method. `accept` owns the link; it runs in rpc_wait(). */
struct rpc_route {
    const struct rpc_method *method;
    void (*accept)(void *context, struct link *link);
    void *context;
};

/* Fails in a process forked from one that had used gRPC, which does not survive that. */
struct rpc *rpc_open(struct status *status);

/* Every link must have been closed. Gives their last messages a moment to leave. */
void rpc_close(struct rpc *rpc);

/* Before rpc_listen(): keep a connection however long its peer is stopped. For peers on this
 * machine, whose death the kernel reports. */
void rpc_trust_silence(struct rpc *rpc);

/* Serves `routes`, which must outlive `rpc`, at HOST:PORT. Returns the port, chosen by the system
 * if 0 was asked for, or 0 on failure. */
int rpc_listen(struct rpc *rpc, const char *address, const struct rpc_route *routes, size_t count,
               struct status *status);

/* Starts a call on a connection of its own. A patient call waits for the server to appear, for as
 * long as its owner does; any other ends at the first failure to connect. NULL if out of memory. */
struct link *rpc_dial(struct rpc *rpc, const char *address, const struct rpc_method *method,
                      bool patient);

/* Moves messages. Returns when some link has changed, or after `timeout_ms`. */
void rpc_wait(struct rpc *rpc, uint64_t timeout_ms);
