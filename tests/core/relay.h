/* A collective for the rig: members in one thread, and memory on the host. */
#pragma once

#include "client/core/collective.h"

enum {
    RELAY_MEMBERS = 8
};

struct relay {
    struct collective collective;
    struct relay *all;     /* RELAY_MEMBERS of them, among which its teammates are */
    uint64_t failing_call; /* counted from 1; 0 for none */
    uint64_t calls;

    uint64_t team; /* 0 for none */
    uint32_t size;
    uint32_t index;
    bool waiting;
    bool reducing;
    const void *send;
    void *receive;
    uint64_t bytes;
};

void relay_init(struct relay *relay, struct relay *all);
