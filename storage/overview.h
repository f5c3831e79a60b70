/* An overview holds what the manifests of some checkpoints say, without their tensors. */
#pragma once

#include "storage/catalog.h"
#include "storage/history.h"

struct overview_item {
    const struct stored *stored;
    Wire__Checkpoint *checkpoint; /* with `damage` if its manifest could not be used */
    bool unsupported;             /* that is because a later release wrote it */
    /* Its files have their sizes, and it is where it was written. Any other is never deleted. */
    bool whole;
    struct summary summary; /* its `lineage` is NULL if there is `damage` */
};

/* Starts zeroed. It points into the catalogs of its checkpoints. */
struct overview {
    struct overview_item *items; /* in the order that they were added */
    size_t count;
    struct summary *summaries; /* room for one of each */
    struct message *memory;    /* a list of what the items point into */
};

/* Adds a finished checkpoint, unless it has been deleted since it was listed. With no `manifest` it
 * reads one. Damage does not fail it. */
bool overview_add(struct overview *overview, const struct catalog *catalog,
                  const struct stored *stored, const struct blob_store *blobs,
                  const struct manifest *manifest, struct status *status);

/* Adds all of the job's finished checkpoints, by id. */
bool overview_add_all(struct overview *overview, const struct catalog *catalog,
                      const struct blob_store *blobs, struct status *status);

/* The summaries of those with no `damage` or, with `whole_only`, of those that are `whole`. They
 * are valid until the next call on the overview. */
struct summaries overview_summaries(struct overview *overview, bool whole_only);

/* The item that a summary is of. */
struct overview_item *overview_find(const struct overview *overview, const struct summary *summary);

/* Whether a resume might have taken an item with `damage` in place of `chosen`, which may be NULL.
 * Its claim still tells its step. */
bool overview_may_outrank(const struct overview_item *damaged, const struct summary *chosen);

void overview_free(struct overview *overview);

/* As users see a history. Returned by value, for use inside a call. */
struct history_text {
    char text[17];
};
struct history_text history_text(uint64_t history);
