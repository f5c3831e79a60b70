/* Lets a program that is killed and run again at once go on from its last step.
 *
 * The shards that a program has started for itself outlive it, to save its jobs. Their lead says so
 * to this machine, by holding an abstract socket that is named after the storage. A new lead of the
 * same kind leaves the storage alone meanwhile. No checkpoint's safety depends on this. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include <sys/socket.h>
#include <sys/un.h>

#include "common/base/log.h"

struct last_save {
    struct sockaddr_un name;
    socklen_t name_bytes;
    const char *location;
    int socket; /* -1 unless this process holds the name */
    uint64_t began_ms;
    bool warned;
    bool over; /* the wait is */
};

/* `location` is the storage's, and must outlive it. */
void last_save_init(struct last_save *last_save, const char *location, uint64_t now_ms);

/* Says that this lead's program has ended, and that it is saving. That lasts until it exits. */
void last_save_announce(struct last_save *last_save);

/* Whether to wait for another lead's last save. Once it is false it stays so. */
bool last_save_is_awaited(struct last_save *last_save, const struct log *log, uint64_t now_ms);
