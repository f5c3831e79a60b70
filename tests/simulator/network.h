/* Links as gRPC carries them (common/grpc/rpc_call.c), between the processes of a world.
 *
 * Messages take time, and lent memory is read only when its message leaves. A broken connection
 * loses what is in flight, and each end learns of it in its own time. An acceptor's close comes
 * after its last messages, while a dialler's cancels the call. */
#pragma once

#include "tests/simulator/world.h"

void network_begin(void);

/* Requires that every link has been closed. */
void network_end(void);

uint64_t network_due_ms(void);
void network_advance(void);

/* A patient call waits for someone to listen at the address. Both are NULL if out of memory. */
struct link *network_dial(struct process *from, const char *address,
                          const struct rpc_method *method, bool patient);

/* A call within a process, or to its storage, which takes no time and never breaks. */
struct link *network_join(struct process *from, struct process *to,
                          const struct rpc_method *method);

/* The dialler will send no more. */
void network_finish(struct link *link);

/* Spares the call while it is young, as two breaks in quick succession are an outage. */
void network_spare(struct link *link);

/* Breaks one connection or, with `all`, all those of one process. False if there is none. */
bool network_break(bool all);

/* Breaks a trainer's connection just as the lead next tells it of a round that has no outcome. */
void network_lose_answer(void);

/* Breaks the connections of a process that has died. It must still close its links. */
void network_sever(const struct process *process);

/* Nothing passes between the two until then. */
void network_partition(const struct process *a, const struct process *b, uint64_t until_ms);

/* A process has begun to listen. */
void network_announce(void);
