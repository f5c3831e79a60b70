/* Links carried by gRPC. Every call, unary or streaming, is a link.
 *
 * An `rpc` owns a completion queue, and does its work inside rpc_wait(). One thread at a time may
 * use it and its links. */
#pragma once

#include "common/grpc/credentials.h"
#include "common/wire/methods.h"

struct rpc;

/* Says where a server sends the new calls of one method. `accept` runs inside rpc_wait(), and takes
 * ownership of the link. */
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
    /* Turns keepalive off, so that a connection stays however long its peer is stopped. It is meant
     * for peers on this machine, whose death the kernel reports. */
    bool no_keepalive;
    uint32_t max_message_mib;
    uint32_t max_connections;
    uint32_t max_streams; /* on each connection */
    /* Decides from a call's token, which may be empty, whether to accept the call. It runs before
     * any message is read. If it is NULL, every call is accepted. */
    bool (*admit)(void *context, const struct rpc_method *method, const struct token *token,
                  bool *read_only, struct status *status);
    void *context;
};

/* Opens an `rpc`. It serves over TLS if the credentials have a certificate, and calls over TLS if
 * they have an authority. The credentials may be NULL, and must outlive the `rpc`. This fails in a
 * process that was forked from one that had used gRPC, because gRPC does not survive a fork. */
struct rpc *rpc_open(const struct credentials *credentials, struct status *status);

/* Frees the `rpc`, after giving the last messages a moment to leave. Every link must have been
 * closed. NULL is allowed. */
void rpc_close(struct rpc *rpc);

/* Starts serving. Returns the port, which the system chooses if the address asks for 0, or returns
 * 0 on failure. Whatever the listener points to must outlive `rpc`. */
int rpc_listen(struct rpc *rpc, const struct rpc_listener *listener, struct status *status);

/* Starts a call on a connection of its own. With `wait_for_ready`, the call waits for the server to
 * appear until its owner closes it. Otherwise it ends at the first failure to connect. Returns NULL
 * if out of memory. */
struct link *rpc_dial(struct rpc *rpc, const char *address, const struct rpc_method *method,
                      bool wait_for_ready);

/* Moves messages. Returns when some link has changed, or after `timeout_ms`. */
void rpc_wait(struct rpc *rpc, uint64_t timeout_ms);

/* Ends the rpc_wait() that another thread is in, or else the next one. One thread at a time may
 * call this. */
void rpc_wake(struct rpc *rpc);
