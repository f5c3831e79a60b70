/* Asks the storage for one checkpoint's record. */
#pragma once

#include "server/core/lead/cluster.h"

/* Starts zeroed, and may be begun again. */
struct opening {
    struct link *errand;
    struct message *checkpoint; /* these two are Frames */
    struct message *record;
    struct status damage; /* of the newest checkpoint that has been passed over */
};

/* `id` and `before` are as in Errand. */
bool opening_begin(struct opening *opening, const struct cluster *cluster, const char *job,
                   uint64_t id, uint64_t before, struct status *status);

/* Fails with CODE_NOT_FOUND if there is none, and with CODE_DATA_LOSS if there are only damaged
 * ones. It has succeeded once it has a `record`. */
bool opening_poll(struct opening *opening, struct cluster *cluster, bool *active,
                  struct status *status);

/* Reports that a checkpoint is of no use. */
void opening_note_damage(struct opening *opening, struct cluster *cluster,
                         const Wire__Checkpoint *checkpoint, const char *damage);

void opening_clear(struct opening *opening);

static inline const Wire__Checkpoint *opening_checkpoint(const struct opening *opening)
{
    return message_frame(opening->checkpoint)->checkpoint;
}
