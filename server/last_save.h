/* Lets a program that is killed and run again at once go on from its last step.
 *
 * The shards that a program has started for itself outlive it, to save its jobs one last time. A
 * new run that looked in the storage before that save ended would resume from an older checkpoint.
 * So the old lead holds a lock while it saves: an abstract socket that is named after the storage.
 * The lead of a new run on the same machine leaves the storage alone until the lock is free. No
 * checkpoint's safety depends on this. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include <sys/socket.h>
#include <sys/un.h>

#include "common/base/log.h"

struct last_save_lock {
    struct sockaddr_un name;
    socklen_t name_bytes;
    const char *location;
    int socket; /* -1 unless this process holds the lock */
    uint64_t began_ms;
    bool warned;
    bool wait_is_over;
};

/* `location` names the storage, and must outlive the lock. */
void last_save_init(struct last_save_lock *lock, const char *location, uint64_t now_ms);

/* Takes the lock if it is free, because this lead's program has ended and the lead is saving. The
 * process holds the lock until it exits. */
void last_save_announce(struct last_save_lock *lock);

/* Returns whether this lead must still wait for another's last save. Once it has returned false, it
 * always does. */
bool last_save_must_wait(struct last_save_lock *lock, const struct log *log, uint64_t now_ms);
