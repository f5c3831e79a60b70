/* Asks the storage for one checkpoint's record. */
#pragma once

#include "server/lead/cluster.h"

/* Starts zeroed, and may be begun again. */
struct manifest_fetch {
    uint64_t storage_id; /* as in StorageRequest; its owner may set it */
    struct link *request;
    struct message *checkpoint; /* these two are Frames */
    struct message *record;
    struct status damage; /* of the newest checkpoint that has been passed over */
};

/* `id` and `lineage`, which may be NULL, are as in StorageRequest. */
bool manifest_fetch_begin(struct manifest_fetch *fetch, const struct cluster *cluster,
                          const char *job, uint64_t id, const Wire__Lineage *lineage,
                          struct status *status);

/* Reports that the open checkpoint is damaged, and begins again on the next best. */
bool manifest_fetch_pass_over(struct manifest_fetch *fetch, struct cluster *cluster,
                              const char *job, const Wire__Lineage *lineage, const char *damage,
                              struct status *status);

/* Fails with CODE_NOT_FOUND if there is none, and with CODE_DATA_LOSS if there are only damaged
 * ones. It has succeeded once it has a `record`. */
bool manifest_fetch_poll(struct manifest_fetch *fetch, struct cluster *cluster, bool *active,
                         struct status *status);

void manifest_fetch_clear(struct manifest_fetch *fetch);

static inline const Wire__Checkpoint *manifest_fetch_checkpoint(const struct manifest_fetch *fetch)
{
    return message_frame(fetch->checkpoint)->checkpoint;
}
