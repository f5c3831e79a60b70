/* An overview holds what the manifests of some checkpoints say, without their tensors. Listing,
 * resuming and retention all work from one. */
#pragma once

#include "storage/catalog.h"
#include "storage/history.h"

struct overview_item {
    const struct stored_checkpoint *stored;
    /* The checkpoint as callers are told of it. It has `damage` if the manifest cannot be used. */
    Wire__Checkpoint *checkpoint;
    bool unsupported; /* the manifest cannot be used because a later release wrote it */
    /* The files have their sizes, and the folder is the one that they were written to. Retention
     * deletes no other checkpoint. */
    bool whole;
    struct summary summary; /* its `lineage` is NULL if there is `damage` */
};

/* An overview starts zeroed. It points into the catalogs of its checkpoints. */
struct overview {
    struct overview_item *items; /* in the order that they were added */
    size_t count;
    struct summary *summaries; /* scratch, with room for one of each item */
    struct message *memory;    /* a list of the messages that the items point into */
};

/* Adds a finished checkpoint, unless it has been deleted since it was listed. If `manifest` is
 * NULL, the manifest is read from the storage. Damage is recorded in the item, and is not a
 * failure. */
bool overview_add(struct overview *overview, const struct catalog *catalog,
                  const struct stored_checkpoint *stored, const struct blob_store *blobs,
                  const struct manifest *manifest, struct status *status);

/* Adds all of the job's finished checkpoints, in order of id. */
bool overview_add_all(struct overview *overview, const struct catalog *catalog,
                      const struct blob_store *blobs, struct status *status);

/* These return the summaries of the items that have no `damage`, and of the items that are `whole`.
 * The result is valid until the next call of either, or until an item is added. */
struct summaries overview_summaries(struct overview *overview);
struct summaries overview_whole_summaries(struct overview *overview);

/* Returns the item that one of the overview's summaries describes. */
struct overview_item *overview_find(const struct overview *overview, const struct summary *summary);

/* Returns whether a resume might have taken an item that has `damage` in place of `chosen`, which
 * may be NULL. With no manifest, it goes by the folder's id and the step in the claim. */
bool overview_may_outrank(const struct overview_item *damaged, const struct summary *chosen);

/* Empties the overview, which can then be used again. */
void overview_free(struct overview *overview);
