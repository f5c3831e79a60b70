/* What a storage holds of one job, from one listing of its folder. */
#pragma once

#include "storage/blob_store.h"
#include "storage/manifest.h"

/* A checkpoint's folder, as one listing showed it. The save in it may be unfinished. */
struct stored {
    struct checkpoint_name name;
    struct path folder;
    const struct item *files;
    size_t file_count;
};

struct catalog {
    struct label job;
    struct label folder;
    uint64_t retired_id;        /* checkpoints up to this one are retired */
    uint64_t last_id;           /* the greatest of which there is any trace */
    struct stored *checkpoints; /* by id */
    size_t count;
    struct listing listing;
};

/* Names a catalog, which is empty until it is loaded. Either way it can be freed. */
struct catalog catalog_of(const char *job);
bool catalog_load(struct catalog *catalog, const struct blob_store *blobs, struct status *status);
void catalog_free(struct catalog *catalog);

/* One for each job's folder, by name, and not yet loaded. The caller frees the array. */
struct catalog *catalogs_of_all(const struct blob_store *blobs, size_t *count,
                                struct status *status);

/* Each is NULL if there is none. */
const struct stored *catalog_find(const struct catalog *catalog, struct checkpoint_name name);
const struct item *stored_file(const struct stored *stored, const char *name);

static inline bool stored_has_manifest(const struct stored *stored)
{
    return stored && stored_file(stored, MANIFEST_FILE);
}

/* Returns whether the folder is a checkpoint, whole or damaged: it has a manifest, or has lost one.
 * Any other folder is what an unfinished save or deletion has left. `stored` may be NULL. */
bool stored_is_finished(const struct stored *stored);

/* The claim file of a checkpoint's folder, and the step in it; NULL if there is none. */
const struct item *stored_claim(const struct stored *stored, uint64_t *step);

/* Sets CODE_NOT_FOUND, and returns false. */
bool catalog_lacks(const struct catalog *catalog, const struct blob_store *blobs, uint64_t id,
                   struct status *status);

/* The finished checkpoint with this id. It fails if there is none, or if there are two. */
const struct stored *catalog_require(const struct catalog *catalog, const struct blob_store *blobs,
                                     uint64_t id, struct status *status);

/* The manifest needs freeing even after a failure. */
bool stored_read_manifest(const struct stored *stored, const struct blob_store *blobs,
                          struct manifest *manifest, struct status *status);

/* These complete the manifest's record: with its tensors, and with the bytes of `extra`. */
bool stored_read_index(const struct stored *stored, const struct blob_store *blobs,
                       struct manifest *manifest, struct status *status);
bool stored_read_extra(const struct stored *stored, const struct blob_store *blobs,
                       struct manifest *manifest, struct status *status);

/* Whether the listing has a file, each shard's, or all, at the size that the manifest gives. */
bool stored_check_size(const struct stored *stored, const struct blob_store *blobs,
                       const char *name, uint64_t bytes, struct status *status);
bool stored_check_shards(const struct stored *stored, const struct blob_store *blobs,
                         const struct manifest *manifest, struct status *status);
bool stored_check_files(const struct stored *stored, const struct blob_store *blobs,
                        const struct manifest *manifest, struct status *status);

/* Call this after any read has failed. What was deleted while it was being read is gone, not
 * damaged, so this looks again and may turn CODE_DATA_LOSS into CODE_NOT_FOUND. Returns false. */
bool stored_confirm_damage(const struct stored *stored, const struct blob_store *blobs,
                           struct status *status);

/* The same folder as it is now. The result points into `listing`, which starts zeroed and needs
 * freeing. */
bool stored_list_again(const struct stored *stored, const struct blob_store *blobs,
                       struct listing *listing, struct stored *again, struct status *status);

/* Removes the files that Stepwell wrote, and the folder if that empties it. The markers go first
 * and the manifest next, so a removal that is cut short leaves a whole checkpoint or an unfinished
 * folder, and never one that looks damaged. */
bool stored_remove(const struct stored *stored, const struct blob_store *blobs,
                   struct status *status);
