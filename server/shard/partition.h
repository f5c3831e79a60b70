/* A part is one job as one shard sees it. It takes the lead's orders in turn, and brings each
 * seat's messages to the round. */
#pragma once

#include <sys/queue.h>

#include "server/shard/round.h"
#include "server/shard/state_export.h"
#include "server/shard/state_import.h"

struct partition {
    LIST_ENTRY(partition) entry;
    char name[MAX_JOB_NAME_BYTES + 1];
    uint64_t epoch; /* as of the last order to have arrived */
    struct shard_context *context;
    struct param_store *params;
    struct round round;
    struct state_export export;
    struct state_import import;
    struct session **sessions; /* in rank order, as the round's contributions are */
    size_t session_count;
    /* Orders wait here while the store is busy, so that other jobs' do not wait behind them. */
    struct message *orders;
    struct message **orders_end;
};

/* The store stays the caller's, and must outlive the part. */
struct partition *partition_new(const char *name, uint64_t epoch, struct param_store *params,
                                struct shard_context *context, struct status *status);

/* Its trainers are told `reason`. */
void partition_free(struct partition *partition, const struct status *reason);

/* Takes anything that the lead says of the job between its Create and its Drop. */
void partition_add_order(struct partition *partition, struct message *order);

/* Complains of each trainer that has died beside this shard. To be called a few times a second. */
void partition_watch_trainers(struct partition *partition);

/* Sets `*active` if there was anything to do. After a failure the part can only be freed. */
bool partition_poll(struct partition *partition, bool *active, struct status *status);
