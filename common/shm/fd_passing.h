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

struct ticket {
    uint64_t words[2];
};

struct fd_passing {
    struct ticket ticket;
    bool on_device;
    int descriptor; /* -1 for a knock, which only finds out whether the shard is here */
};

static inline struct ticket ticket_draw(const struct entropy *entropy)
{
    uint64_t first = entropy->next(entropy->context);
    return (struct ticket){{first, entropy->next(entropy->context)}};
}

/* In constant time. */
static inline bool ticket_equal(const struct ticket *a, const struct ticket *b)
{
    return ((a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1])) == 0;
}

/* Returns the socket, or -1. */
int fd_passing_listen(char name[static FD_PASSING_NAME_BYTES], struct status *status);

/* Takes one datagram; false if none is waiting. The descriptor is the caller's to close. Whatever
 * is not a handover reads as a knock. */
bool fd_passing_receive(int listener, struct fd_passing *fd_passing);

/* Fails with CODE_NOT_FOUND if the shard is elsewhere, and CODE_UNAVAILABLE if its socket is full
 * for the moment. */
typedef bool fd_passing_function(const char *name, const struct fd_passing *fd_passing,
                                 struct status *status);
fd_passing_function fd_passing_send;

/* A name that two processes share only if they are co-located in that sense. */
bool fd_passing_place(char *place, size_t size, struct status *status);
