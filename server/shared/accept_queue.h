/* Holds newly accepted links until a core is ready to act on their first message, and bounds how
 * many may wait and for how long. */
#pragma once

#include "common/wire/link.h"

enum {
    ACCEPT_QUEUE_TIMEOUT_MS = 30000,
    /* Enough for every trainer of several full jobs to call at once. */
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
    struct accepted_link *first; /* the oldest */
    size_t count;
};

/* Takes the link, or closes it if the queue is full. `purpose` is for the caller's own use, such as
 * to say which method the link came by, and is passed back to `admit`. */
void accept_queue_add(struct accept_queue *queue, struct link *link, int purpose);

/* Calls `admit` for each link whose first message is waiting. `admit` returns true if it takes the
 * link, or false to see it again at the next poll. A link that ends or times out in the queue is
 * closed. Returns whether any link left the queue. */
bool accept_queue_poll(struct accept_queue *queue, uint64_t now_ms,
                       bool (*admit)(void *context, struct link *link, int purpose), void *context);

/* Gives every link in the queue `ms` longer. */
void accept_queue_extend(struct accept_queue *queue, uint64_t ms);

/* Closes every link in the queue with `status`. */
void accept_queue_clear(struct accept_queue *queue, const struct status *status);
