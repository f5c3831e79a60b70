/* The memory in which the ranks of one communicator meet. It is a memfd that the others open
 * through /proc, so nothing leaves this machine, and nothing outlives the ranks. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MOST_RANKS = 8,
    /* That one rank may send in one call. Only the pages that it uses cost memory. */
    MOST_BYTES = 128 << 20,
};

/* Where a board is. It travels as the ncclUniqueId. */
struct board_address {
    int process;
    int descriptor;
    uint64_t nonce;
};

/* Written by its rank alone. Calls are numbered from 1. */
struct seat {
    _Atomic int size; /* of the communicator; 0 until the next two fields are filled in */
    char host[64];
    unsigned char gpu[16];

    _Atomic uint64_t posted;    /* the last call whose `signature` and `data` are here */
    _Atomic uint64_t finished;  /* the last call for which it has read every seat */
    _Atomic uint64_t abandoned; /* the call that was running when it aborted */
    char signature[64];
    _Alignas(64) unsigned char data[MOST_BYTES];
};

struct board {
    struct seat seats[MOST_RANKS];
};

/* The board can be opened until this process has closed it, or has died. */
bool board_create(struct board_address *address);

/* NULL if its maker is gone. */
struct board *board_open(const struct board_address *address);
void board_close(struct board *board, const struct board_address *address);
