/* Where accepted links wait until their first message says what they are for. */
#pragma once

#include "common/link.h"

enum {
    LOBBY_PATIENCE_MS = 30000,
    /* Every trainer of several full jobs at once. */
    LOBBY_CAPACITY = 8192,
};

struct visitor {
    struct visitor *next;
    struct link *link;
    int purpose;
    uint64_t deadline_ms; /* 0 until the first poll */
};

/* Starts zeroed. */
struct lobby {
    struct visitor *first;
    size_t count;
};

/* Takes the link. `purpose` is the caller's note of which method it came by. */
void lobby_add(struct lobby *lobby, struct link *link, int purpose);

/* Offers each link whose first message is waiting to `admit`, which returns true if it took the
 * link. Those that end or stay too long are closed. Returns whether any left. */
bool lobby_poll(struct lobby *lobby, uint64_t now_ms,
                bool (*admit)(void *context, struct link *link, int purpose), void *context);

void lobby_clear(struct lobby *lobby, const struct status *status);
