#include "server/last_save.h"

#include <inttypes.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

#include "common/base/checksum.h"
#include "common/base/text.h"

enum {
    NOTICE_MS = 100, /* for the other lead to notice that its program has ended */
    LONGEST_WAIT_MS = 300000,
};

void last_save_init(struct last_save *last_save, const char *location, uint64_t now_ms)
{
    *last_save = (struct last_save){
        .name.sun_family = AF_UNIX, .location = location, .socket = -1, .began_ms = now_ms};
    char *name = last_save->name.sun_path + 1;
    text_format(name, sizeof last_save->name.sun_path - 1, "stepwell-last-save-%u-%016" PRIx64,
                getuid(), XXH3_64bits(location, strlen(location)));
    last_save->name_bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name));
}

/* Returns a socket that is bound or connected to the name, or -1. */
static int open_socket(const struct last_save *last_save, bool holds)
{
    const struct sockaddr *name = (const struct sockaddr *)&last_save->name;
    int descriptor = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (descriptor < 0 || (holds ? bind(descriptor, name, last_save->name_bytes)
                                 : connect(descriptor, name, last_save->name_bytes)) == 0)
        return descriptor;
    close(descriptor);
    return -1;
}

void last_save_announce(struct last_save *last_save)
{
    last_save->over = true;
    if (last_save->socket < 0)
        last_save->socket = open_socket(last_save, true);
}

bool last_save_is_awaited(struct last_save *last_save, const struct log *log, uint64_t now_ms)
{
    uint64_t waited_ms = now_ms - last_save->began_ms;
    if (last_save->over || waited_ms < NOTICE_MS)
        return !last_save->over;
    int holder = open_socket(last_save, false);
    last_save->over = holder < 0 || waited_ms >= LONGEST_WAIT_MS;
    if (holder < 0)
        return false;
    close(holder);
    if (last_save->over)
        log_line(log, LOG_WARNING, "that save has not ended in %d s, so it goes on without it",
                 LONGEST_WAIT_MS / 1000);
    else if (!last_save->warned)
        log_line(log, LOG_WARNING,
                 "waiting for the shards of a program that has ended to finish saving in %s",
                 last_save->location);
    last_save->warned = true;
    return !last_save->over;
}
