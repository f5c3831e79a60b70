/* Where accepted links wait until their first message says what they are for. */
#pragma once

#include "common/wire/link.h"

enum {
    ACCEPT_QUEUE_TIMEOUT_MS = 30000,
    /* Every trainer of several full jobs at once. */
    ACCEPT_QUEUE_CAPACITY = 8192,
};

struct accepted_link {
    struct accepted_link *next;
    struct link *link;
    int purpose;
    uint64_t deadline_ms; /* 0 until the first poll */
};

/* Starts zeroed. */
struct accept_queue {
    struct accepted_link *first;
    size_t count;
};

/* Takes the link. `purpose` is the caller's note of which method it came by. */
void accept_queue_add(struct accept_queue *accept_queue, struct link *link, int purpose);

/* Offers each link whose first message is waiting to `admit`, which returns true if it took the
 * link. Those that end or stay too long are closed. Returns whether any left. */
bool accept_queue_poll(struct accept_queue *accept_queue, uint64_t now_ms,
                       bool (*admit)(void *context, struct link *link, int purpose), void *context);

void accept_queue_clear(struct accept_queue *accept_queue, const struct status *status);
