/* What stepwell-server was told, by its flags and their variables. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/status.h"

/* The strings live as long as the process. */
struct settings {
    const char *listen;
    const char *advertise; /* NULL unless given: use settings_address() */
    const char *lead;      /* NULL on shard 0 */
    const char *device;
    uint32_t shard;
    uint32_t shards;
    uint32_t threads; /* 0 for as many as the process may run */
    uint64_t lease_ms;
    const char *checkpoint_storage;  /* NULL for none */
    uint32_t checkpoint_every_steps; /* 0 for never, here and below */
    uint64_t checkpoint_every_ms;
    bool insecure;
    int owner_pid; /* 0 for none */
};

/* For --help and --version it prints the answer and exits. */
bool settings_parse(int argc, char **argv, struct settings *settings, struct status *status);

/* The HOST:PORT at which others reach this shard, given the port that it really listens on. */
void settings_address(const struct settings *settings, int port, char *address, size_t size);
