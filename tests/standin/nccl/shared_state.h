/* The memory that the ranks of one communicator share. It is a memfd that one rank creates and the
 * other ranks open through /proc, so nothing leaves this machine, and nothing outlives the
 * ranks. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MAX_RANKS = 8,
    /* The most that one rank may send in one call. Only the pages that it uses cost memory. */
    MAX_SEND_BYTES = 128 << 20,
};

/* Where to find the memory. It travels as the ncclUniqueId. */
struct shared_state_address {
    int process;
    int descriptor;
    uint64_t nonce;
};

/* One rank's part of the memory, which only that rank writes. Calls are numbered from 1. */
struct rank_slot {
    _Atomic int size; /* of the communicator; 0 until the next two fields are filled in */
    char host[64];
    unsigned char gpu[16];

    _Atomic uint64_t posted;    /* the last call whose `signature` and `data` are here */
    _Atomic uint64_t finished;  /* the last call for which it has read every slot */
    _Atomic uint64_t abandoned; /* the call that was running when it aborted */
    char signature[64];
    _Alignas(64) unsigned char data[MAX_SEND_BYTES];
};

struct shared_state {
    struct rank_slot slots[MAX_RANKS];
};

/* Creates the memory, which can be opened until this process has closed it or has died. */
bool shared_state_create(struct shared_state_address *address);

/* Maps the memory, or returns NULL if the process that created it is gone. */
struct shared_state *shared_state_open(const struct shared_state_address *address);
void shared_state_close(struct shared_state *shared, const struct shared_state_address *address);
