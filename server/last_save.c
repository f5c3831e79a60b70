#include "server/last_save.h"

#include <inttypes.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

#include "common/base/checksum.h"
#include "common/base/text.h"

enum {
    /* The old lead gets this long to notice that its program has ended, and to take the lock. */
    GRACE_MS = 100,
    LAST_SAVE_TIMEOUT_MS = 300000,
};

void last_save_init(struct last_save_lock *lock, const char *location, uint64_t now_ms)
{
    *lock = (struct last_save_lock){
        .name.sun_family = AF_UNIX, .location = location, .socket = -1, .began_ms = now_ms};
    /* A name that starts with a zero byte is abstract: it vanishes with the process that has it. */
    char *name = lock->name.sun_path + 1;
    text_format(name, sizeof lock->name.sun_path - 1, "stepwell-last-save-%u-%016" PRIx64, getuid(),
                XXH3_64bits(location, strlen(location)));
    lock->name_bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name));
}

static int open_socket(void)
{
    return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
}

void last_save_announce(struct last_save_lock *lock)
{
    lock->wait_is_over = true;
    if (lock->socket >= 0)
        return;
    int descriptor = open_socket();
    if (descriptor < 0)
        return;
    if (bind(descriptor, (const struct sockaddr *)&lock->name, lock->name_bytes) == 0)
        lock->socket = descriptor;
    else
        close(descriptor);
}

static bool is_held(const struct last_save_lock *lock)
{
    int descriptor = open_socket();
    if (descriptor < 0)
        return false;
    bool held = connect(descriptor, (const struct sockaddr *)&lock->name, lock->name_bytes) == 0;
    close(descriptor);
    return held;
}

bool last_save_must_wait(struct last_save_lock *lock, const struct log *log, uint64_t now_ms)
{
    if (lock->wait_is_over)
        return false;
    uint64_t waited_ms = now_ms - lock->began_ms;
    if (waited_ms < GRACE_MS)
        return true;
    if (!is_held(lock)) {
        lock->wait_is_over = true;
        return false;
    }
    if (waited_ms >= LAST_SAVE_TIMEOUT_MS) {
        log_line(log, LOG_WARNING, "that save has not ended in %d s, so it goes on without it",
                 LAST_SAVE_TIMEOUT_MS / 1000);
        lock->wait_is_over = true;
        return false;
    }
    if (!lock->warned)
        log_line(log, LOG_WARNING,
                 "waiting for the shards of a program that has ended to finish saving in %s",
                 lock->location);
    lock->warned = true;
    return true;
}
