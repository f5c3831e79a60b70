/* Follows a Save or a Load, which every shard has been sent, through the shards' TransferProgress.
 */
#pragma once

#include "server/lead/cluster.h"

struct job;

/* All zero until the transfer begins. */
struct transfer_tracker {
    uint64_t id;
    struct shard_set finished;
    struct status failure; /* the error of the first shard that failed */
    uint64_t last_progress_ms;
    uint64_t total_bytes;
    uint64_t bytes[MAX_SHARDS]; /* that each shard has moved so far */
};

/* Begins a transfer of all of a record's arrays, under a new id. */
void transfer_tracker_begin(struct transfer_tracker *transfer, const struct cluster *cluster,
                            const Wire__Record *record);

/* Drops a report on another transfer. Returns whether the shard has just finished this one, whether
 * or not it succeeded. */
bool transfer_tracker_on_progress(struct transfer_tracker *transfer, const struct cluster *cluster,
                                  uint32_t shard, const Wire__TransferProgress *progress);

/* If no shard has reported for ten minutes, sets `failure` to name those that are late, and returns
 * false. */
bool transfer_tracker_check_stall(struct transfer_tracker *transfer, const struct job *job);

/* Appends how far the transfer is, and which shards it is waiting for. */
void transfer_tracker_describe(const struct transfer_tracker *transfer,
                               const struct cluster *cluster, char *text, size_t size);
