/* The simulated network, which carries links between processes as gRPC does
 * (common/grpc/rpc_call.c).
 *
 * Messages take time, and a borrowed payload is read only when its message leaves. A broken
 * connection loses what is in flight, and each end learns of the break in its own time. When the
 * acceptor closes a call, its last messages still arrive. When the dialler closes one, the call is
 * cancelled. */
#pragma once

#include "tests/simulator/world.h"

void network_begin(void);

/* Requires that every link has been closed. */
void network_end(void);

/* Returns when the network next has something to do. */
uint64_t network_due_ms(void);
void network_advance(void);

/* ---- Calls. The caller closes the link. It is NULL, with a violation, if too many are open. */

/* With `waits_for_ready`, the call waits for a process to listen at the address, and does not fail.
 */
struct link *network_dial(struct process *from, const char *address,
                          const struct rpc_method *method, bool waits_for_ready);

/* Dials as the library does, waiting for a listener. This is the function of a `struct dialler`. */
struct link *network_dial_when_ready(void *process, const char *address,
                                     const struct rpc_method *method);

/* Opens a call within a process, or to its storage, which takes no time and never breaks. */
struct link *network_connect_locally(struct process *from, struct process *to,
                                     const struct rpc_method *method);

/* Says that the dialler will send no more. */
void network_finish(struct link *link);

/* Keeps network_break() off the call while it is new, since two breaks in quick succession amount
 * to an outage. */
void network_protect_while_new(struct link *link);

/* Retries the calls that wait for a listener, because some process has begun to listen. */
void network_on_listen(void);

/* ---- Faults */

/* Breaks one connection or, with `all`, all those that one process has dialled. Returns false if
 * there is none. */
bool network_break(bool all);

/* Breaks a trainer's connection just as the lead next tells it of a round that has no outcome. */
void network_lose_answer(void);

/* Breaks the connections of a process that has died. The process must still close its links. */
void network_break_all_of(const struct process *process);

/* Lets nothing pass between two processes until `until_ms`. */
void network_partition(const struct process *a, const struct process *b, uint64_t until_ms);
