/* A part is one job as one shard sees it. It takes the lead's orders in turn, and brings each
 * seat's messages to the round. */
#pragma once

#include <sys/queue.h>

#include "server/core/shard/inlet.h"
#include "server/core/shard/outlet.h"
#include "server/core/shard/round.h"

struct part {
    LIST_ENTRY(part) entry;
    char name[MAX_JOB_NAME_BYTES + 1];
    uint64_t epoch; /* as of the last order to have arrived */
    struct site *site;
    struct store *store;
    struct round round;
    struct outlet outlet;
    struct inlet inlet;
    struct seat **seats; /* in rank order, as the round's contributions are */
    size_t seat_count;
    /* Orders wait here while the store is busy, so that other jobs' do not wait behind them. */
    struct message *orders;
    struct message **orders_end;
};

/* The store stays the caller's, and must outlive the part. */
struct part *part_new(const char *name, uint64_t epoch, struct store *store, struct site *site,
                      struct status *status);

/* Its trainers are told `reason`. */
void part_free(struct part *part, const struct status *reason);

/* Takes anything that the lead says of the job between its Create and its Drop. */
void part_add_order(struct part *part, struct message *order);

/* Complains of each trainer that has died beside this shard. To be called a few times a second. */
void part_watch_trainers(struct part *part);

/* Sets `*active` if there was anything to do. After a failure the part can only be freed. */
bool part_poll(struct part *part, bool *active, struct status *status);
