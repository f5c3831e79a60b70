/* Lists of checkpoints, the same from the lead as from the storage, and picking one by
 * --checkpoint. */
#pragma once

#include "client/cli/call.h"

/* Starts zeroed. By job, oldest first. */
struct checkpoint_list {
    const Wire__Checkpoint **checkpoints;
    size_t count;
    struct message *messages; /* that hold them */
};

/* What a --checkpoint says: an id, or 0 for "latest" or for none. */
bool checkpoint_parse(const char *text, uint64_t *id, struct status *status);

/* A NULL job or an id of 0 means all. Free the inventory even if this fails. */
bool checkpoint_list_fetch(struct checkpoint_list *checkpoints, struct source *source,
                           const char *job, uint64_t id, struct status *status);

/* Collects the checkpoints that the source's call answers with. */
bool checkpoint_list_collect(struct checkpoint_list *checkpoints, struct source *source,
                             struct status *status);

/* As checkpoint_list_fetch(), for one checkpoint of which every byte is read. */
bool checkpoint_list_verify(struct checkpoint_list *checkpoints, struct source *source,
                            const Wire__Checkpoint *checkpoint, struct status *status);

/* Leaves in the inventory only the checkpoint that --job and `id` name. An id of 0 is the one
 * that a resume would try first. */
bool checkpoint_list_pick(struct checkpoint_list *checkpoints, struct source *source, uint64_t id,
                          struct status *status);

void checkpoint_list_free(struct checkpoint_list *checkpoints);
