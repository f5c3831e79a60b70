/* Asks the storage for one checkpoint's record. */
#pragma once

#include "server/core/lead/cluster.h"

/* Starts zeroed, and may be begun again. */
struct opening {
    uint64_t storage_id; /* as in Errand; its owner may set it */
    struct link *errand;
    struct message *checkpoint; /* these two are Frames */
    struct message *record;
    struct status damage; /* of the newest checkpoint that has been passed over */
};

/* `id` and `lineage`, which may be NULL, are as in Errand. */
bool opening_begin(struct opening *opening, const struct cluster *cluster, const char *job,
                   uint64_t id, const Wire__Lineage *lineage, struct status *status);

/* Reports that the open checkpoint is damaged, and begins again on the next best. */
bool opening_pass_over(struct opening *opening, struct cluster *cluster, const char *job,
                       const Wire__Lineage *lineage, const char *damage, struct status *status);

/* Fails with CODE_NOT_FOUND if there is none, and with CODE_DATA_LOSS if there are only damaged
 * ones. It has succeeded once it has a `record`. */
bool opening_poll(struct opening *opening, struct cluster *cluster, bool *active,
                  struct status *status);

void opening_clear(struct opening *opening);

static inline const Wire__Checkpoint *opening_checkpoint(const struct opening *opening)
{
    return message_frame(opening->checkpoint)->checkpoint;
}
