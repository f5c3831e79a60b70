/* Asks the storage to open a checkpoint, and waits for the record that its manifest holds. */
#pragma once

#include "server/lead/cluster.h"

/* Starts zeroed, and may be begun again. */
struct manifest_fetch {
    uint64_t storage_id; /* as in StorageRequest; the owner may set it */
    struct link *request;
    struct message *checkpoint; /* these two are Frames */
    struct message *record;
    struct status damage; /* of the newest checkpoint that has been passed over */
};

/* `id` and `lineage`, which may be NULL, choose the checkpoint as they do in StorageRequest. */
bool manifest_fetch_begin(struct manifest_fetch *fetch, const struct cluster *cluster,
                          const char *job, uint64_t id, const Wire__Lineage *lineage,
                          struct status *status);

/* Reports that the checkpoint which was opened is damaged, and begins again on the next best. */
bool manifest_fetch_pass_over(struct manifest_fetch *fetch, struct cluster *cluster,
                              const char *job, const Wire__Lineage *lineage, const char *damage,
                              struct status *status);

/* Takes the storage's next answer. Fails with CODE_NOT_FOUND if there is no checkpoint, and with
 * CODE_DATA_LOSS if there are only damaged ones. The fetch has succeeded once it has a record. */
bool manifest_fetch_poll(struct manifest_fetch *fetch, struct cluster *cluster, bool *active,
                         struct status *status);

/* Ends the request and frees its answers. `storage_id` and `damage` stay. */
void manifest_fetch_clear(struct manifest_fetch *fetch);

/* Returns the checked record, or NULL if it has yet to come. */
static inline const Wire__Record *manifest_fetch_record(const struct manifest_fetch *fetch)
{
    return fetch->record ? message_frame(fetch->record)->record : NULL;
}

/* These two are for a fetch that has its record. The second hands the Frame over. */
static inline const Wire__Checkpoint *manifest_fetch_checkpoint(const struct manifest_fetch *fetch)
{
    return message_frame(fetch->checkpoint)->checkpoint;
}
struct message *manifest_fetch_take_checkpoint(struct manifest_fetch *fetch);
