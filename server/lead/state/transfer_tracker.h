/* A chore is a Save or a Load that every shard has been given, as the lead follows it. */
#pragma once

#include "server/lead/cluster.h"

/* All zero until it begins. */
struct transfer_tracker {
    uint64_t id;
    struct shard_set finished;
    struct status failure; /* the first shard's that failed */
    uint64_t heard_ms;
    uint64_t total_bytes;
    uint64_t bytes[MAX_SHARDS];
};

/* For all of a record's arrays. */
void transfer_tracker_begin(struct transfer_tracker *transfer, const struct cluster *cluster,
                            const Wire__Record *record);

/* Returns whether this is the shard's last word on it. */
bool transfer_tracker_on(struct transfer_tracker *transfer, const struct cluster *cluster,
                         uint32_t shard, const Wire__TransferProgress *transfer_progress);

/* Fails it, naming who is late, if no shard has got on for minutes. */
bool transfer_tracker_check_stall(struct transfer_tracker *transfer, const struct cluster *cluster);

/* Appends how far it is, and whom it is waiting for. */
void transfer_tracker_describe(const struct transfer_tracker *transfer,
                               const struct cluster *cluster, char *text, size_t size);
