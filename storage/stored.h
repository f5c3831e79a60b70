/* One checkpoint's folder: tells whether its save finished, reads and checks its small files, and
 * removes it. The functions that take a blob store block. */
#pragma once

#include "storage/blob_store.h"
#include "storage/manifest.h"

/* A checkpoint's folder, as one listing showed it. The save in it may be unfinished. */
struct stored_checkpoint {
    struct checkpoint_name name;
    struct path folder;
    const struct listing_item *files; /* points into the listing */
    size_t file_count;
};

/* ---- What the listing shows */

/* Returns the file of this name, or NULL if there is none. */
const struct listing_item *stored_file(const struct stored_checkpoint *stored, const char *name);

/* Returns the folder's claim and sets `*step` from it, or returns NULL if there is none. */
const struct listing_item *stored_claim(const struct stored_checkpoint *stored, uint64_t *step);

/* `stored` may be NULL. */
static inline bool stored_has_manifest(const struct stored_checkpoint *stored)
{
    return stored && stored_file(stored, MANIFEST_FILE);
}

/* Returns whether the folder is a checkpoint, whole or damaged: it has a manifest, or has lost one.
 * Any other folder is what an unfinished save or deletion has left. `stored` may be NULL. */
bool stored_is_finished(const struct stored_checkpoint *stored);

/* Returns whether the folder is of version 1, has no manifest, and has no partial file to prove
 * that its save was cut short. That version has no markers, so it may be either an unfinished save
 * or a checkpoint that has lost its manifest. It does not count as a checkpoint, but is never
 * cleared. */
bool stored_may_have_lost_manifest(const struct stored_checkpoint *stored);

/* These fail with CODE_DATA_LOSS unless the listing has the right files at the right sizes: one
 * file, every shard's file, or every file that the manifest names. They read nothing. */
bool stored_check_size(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                       const char *name, uint64_t bytes, struct status *status);
bool stored_check_shards(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                         const struct manifest *manifest, struct status *status);
bool stored_check_files(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                        const struct manifest *manifest, struct status *status);

/* ---- Reading. A manifest needs freeing even after a failure. */

bool stored_read_manifest(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                          struct manifest *manifest, struct status *status);

/* Adds the tensors to the record of a manifest that has been read. */
bool stored_read_index(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                       struct manifest *manifest, struct status *status);

/* Reads the manifest, the index and the trainer's extra bytes, which make up the whole record. */
bool stored_read_record(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                        struct manifest *manifest, struct status *status);

/* Call this after any read has failed. A checkpoint that was deleted while it was being read is
 * gone, not damaged. So this lists the folder again, and may turn CODE_DATA_LOSS into
 * CODE_NOT_FOUND. */
void stored_confirm_damage(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                           struct status *status);

/* Lists the same folder as it is now. `*again` points into `listing`, which starts zeroed and needs
 * freeing. */
bool stored_list_again(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                       struct listing *listing, struct stored_checkpoint *again,
                       struct status *status);

/* ---- Removing */

/* Removes the files that Stepwell wrote, and the folder if that empties it. The markers go first
 * and the manifest next, so a removal that is cut short leaves a whole checkpoint or an unfinished
 * folder, and not one that looks damaged. */
bool stored_remove(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                   struct status *status);
