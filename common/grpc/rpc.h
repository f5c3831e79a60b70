/* Links carried by gRPC. Every call, unary or streaming, is a link.
 *
 * An `rpc` owns a completion queue, and does its work inside rpc_wait(). One thread at a time may
 * use it and its links. */
#pragma once

#include "common/grpc/credentials.h"
#include "common/wire/methods.h"

struct rpc;

/* Where a server sends new calls of one method. `accept` owns the link; it runs in rpc_wait(). */
struct rpc_route {
    const struct rpc_method *method;
    void (*accept)(void *context, struct link *link);
    void *context;
};

struct rpc_listener {
    const char *address; /* HOST:PORT */
    const struct rpc_route *routes;
    size_t route_count;
    bool mutual; /* a caller must have a certificate from the authority */
    /* Keep a connection however long its peer is stopped. For peers on this machine, whose death
     * the kernel reports. */
    bool trusts_silence;
    uint32_t max_message_mib;
    uint32_t max_connections;
    uint32_t max_streams; /* on each */
    /* Judges a call by its token, which may be empty, before anything of it is read. NULL admits
     * all. */
    bool (*admit)(void *context, const struct rpc_method *method, const struct token *token,
                  bool *read_only, struct status *status);
    void *context;
};

/* It serves over TLS if the credentials have a certificate, and calls over TLS if they have an
 * authority. They may be NULL, and must outlive it. Fails in a process forked from one that had
 * used gRPC, which does not survive that. */
struct rpc *rpc_open(const struct credentials *credentials, struct status *status);

/* Every link must have been closed. Gives their last messages a moment to leave. */
void rpc_close(struct rpc *rpc);

/* Returns the port, chosen by the system if 0 was asked for, or 0 on failure. What the listener
 * points to must outlive `rpc`. */
int rpc_listen(struct rpc *rpc, const struct rpc_listener *listener, struct status *status);

/* Starts a call on a connection of its own. A patient call waits for the server to appear, for as
 * long as its owner does; any other ends at the first failure to connect. NULL if out of memory. */
struct link *rpc_dial(struct rpc *rpc, const char *address, const struct rpc_method *method,
                      bool patient);

/* Moves messages. Returns when some link has changed, or after `timeout_ms`. */
void rpc_wait(struct rpc *rpc, uint64_t timeout_ms);

/* Ends the wait that another thread is in, or else the next. One thread at a time may call this. */
void rpc_wake(struct rpc *rpc);
