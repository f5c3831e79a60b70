/* A chore is a Save or a Load that every shard has been given, as the lead follows it. */
#pragma once

#include "server/core/lead/cluster.h"

/* All zero until it begins. */
struct chore {
    uint64_t id;
    struct roll finished;
    struct status failure; /* the first shard's that failed */
    uint64_t heard_ms;
    uint64_t total_bytes;
    uint64_t bytes[MAX_SHARDS];
};

/* For all of a record's arrays. */
void chore_begin(struct chore *chore, const struct cluster *cluster, const Wire__Record *record);

/* Returns whether this is the shard's last word on it. */
bool chore_hear(struct chore *chore, const struct cluster *cluster, uint32_t shard,
                const Wire__Headway *headway);

/* Fails it, naming who is late, if no shard has got on for minutes. */
bool chore_check_stall(struct chore *chore, const struct cluster *cluster);

/* Appends how far it is, and whom it is waiting for. */
void chore_describe(const struct chore *chore, const struct cluster *cluster, char *text,
                    size_t size);
