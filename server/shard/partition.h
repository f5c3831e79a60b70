/* A partition is one job as one shard sees it. It carries out the lead's orders one after another,
 * and passes each trainer's messages to the round.
 *
 * An *order* is a message that the lead sends about a job between its Create and its Drop: an Open,
 * Plan, Decision, Snapshots, Save, Load or CommitLoad. */
#pragma once

#include <sys/queue.h>

#include "server/shard/round.h"
#include "server/shard/state_export.h"
#include "server/shard/state_import.h"

struct partition {
    LIST_ENTRY(partition) entry;
    char name[MAX_JOB_NAME_BYTES + 1];
    uint64_t epoch; /* as of the newest order, which may still be in the queue */
    struct shard_context *context;
    struct param_store *params;
    struct optimizer_store optimizer;
    struct round round;
    struct state_export export;
    struct state_import import;
    struct session **sessions; /* in rank order, as the round's contributions are */
    size_t session_count;
    /* Orders queue here while the partition is busy. If they waited on the lead's link instead,
     * they would hold up the orders for other jobs. */
    struct message *orders;
    struct message **orders_end;
    uint64_t applying_notice_ms; /* when the next Applying is due; 0 unless the round is applying */
    bool has_sent_applying;      /* the lead has been told of the present update */
};

/* `params` and `context` stay the caller's, and must outlive the partition. */
struct partition *partition_new(const Wire__Create *create, uint64_t epoch,
                                struct param_store *params, struct shard_context *context,
                                struct status *status);

/* Frees the partition, and closes the links of its trainers, readers and saves with `reason`. */
void partition_free(struct partition *partition, const struct status *reason);

/* Takes an order, and queues it for a later poll. */
void partition_add_order(struct partition *partition, struct message *order);

/* Reports to the lead each co-located trainer whose process has ended. Call this a few times a
 * second. */
void partition_poll_dead_trainers(struct partition *partition);

/* Does a bounded amount of work, and sets `*active` if there was any. After a failure the job's
 * state is lost, and the partition can only be freed. */
bool partition_poll(struct partition *partition, uint64_t now_ms, bool *active,
                    struct status *status);
