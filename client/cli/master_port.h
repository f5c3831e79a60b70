/* The loopback port that ranks are given as MASTER_PORT. If they form a process group, rank 0 hosts
 * the group's store there. */
#pragma once

#include <stdint.h>

#include "common/base/status.h"

struct master_port {
    uint16_t number; /* 0 until a port is reserved */
    int socket;      /* keeps the kernel from giving the port to another program */
};

/* Reserves a free port, and releases the one before it. */
bool master_port_reserve(struct master_port *port, struct status *status);
void master_port_release(struct master_port *port);

/* Returns whether a process listens on the port or has a connection to it. The kernel remembers a
 * closed connection for a minute, so this still holds just after rank 0 has died. */
bool master_port_is_used(const struct master_port *port);
