/* Passes a region's descriptor from a trainer to a shard, with the ticket that the shard gave it.
 *
 * The socket is a Unix datagram socket with a random abstract name. Only processes in the shard's
 * network namespace (its machine, or its pod) can reach it, so reaching it is the test of being
 * co-located. Neither end ever blocks. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/status.h"
#include "common/base/system.h"

enum {
    FD_PASSING_NAME_BYTES = 32
};

/* A random secret, by which a shard knows whose descriptor has arrived. */
struct ticket {
    uint64_t words[2];
};

/* What one datagram carries. */
struct fd_message {
    struct ticket ticket;
    bool on_device;
    int descriptor; /* -1 for a probe, which only finds out whether the shard is co-located */
    bool is_ring;   /* the memory is a session's ring, and not its region */
};

static inline struct ticket ticket_random(const struct entropy *entropy)
{
    uint64_t first = entropy->next(entropy->context);
    return (struct ticket){{first, entropy->next(entropy->context)}};
}

/* Compares two tickets in constant time. */
static inline bool ticket_equal(const struct ticket *a, const struct ticket *b)
{
    return ((a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1])) == 0;
}

/* Opens a shard's socket, and writes its name to `name`. Returns the socket, or -1. */
int fd_passing_listen(char name[static FD_PASSING_NAME_BYTES], struct status *status);

/* Receives one datagram, or returns false if none is waiting. The caller closes the descriptor. A
 * malformed datagram reads as a probe. */
bool fd_passing_receive(int listener, struct fd_message *message);

/* Sends one datagram to the socket `name`. Fails with CODE_NOT_FOUND if the shard is not
 * co-located, and with CODE_UNAVAILABLE if its socket is full for the moment. Cores are given a
 * pointer to such a function, so that tests can replace it. */
typedef bool fd_send_function(const char *name, const struct fd_message *message,
                              struct status *status);
fd_send_function fd_passing_send;

/* Writes a name for this process's machine and network namespace. Two processes get the same name
 * only if they are co-located. */
bool fd_passing_place(char *place, size_t size, struct status *status);
