/* What a storage holds of one job, from one listing of its folder. */
#pragma once

#include "storage/manifest.h"
#include "storage/store.h"

/* A checkpoint's folder. With no manifest in it, it is unfinished and does not count. */
struct stored {
    uint64_t id;
    struct path folder;
    const struct item *files;
    size_t file_count;
};

struct catalog {
    struct label job;
    struct label folder;
    uint64_t retired_id;        /* checkpoints up to this one are retired */
    uint64_t last_id;           /* the greatest of which there is any trace */
    struct stored *checkpoints; /* oldest first */
    size_t count;
    struct listing listing;
};

/* Names a catalog, which is empty until it is loaded. Either way it can be freed. */
struct catalog catalog_of(const char *job);
bool catalog_load(struct catalog *catalog, const struct store *store, struct status *status);
void catalog_free(struct catalog *catalog);

/* One for each job's folder, by name, and not yet loaded. The caller frees the array. */
struct catalog *catalogs_of_all(const struct store *store, size_t *count, struct status *status);

/* Each is NULL if there is none. */
const struct stored *catalog_find(const struct catalog *catalog, uint64_t id);
const struct item *stored_file(const struct stored *stored, const char *name);

static inline bool stored_is_finished(const struct stored *stored)
{
    return stored && stored_file(stored, MANIFEST_FILE);
}

/* As catalog_find(), but only a finished one will do. */
const struct stored *catalog_require(const struct catalog *catalog, const struct store *store,
                                     uint64_t id, struct status *status);

/* The manifest needs freeing even after a failure. */
bool stored_read_manifest(const struct stored *stored, const struct store *store,
                          struct manifest *manifest, struct status *status);

/* Puts the bytes of `extra` into the manifest's record. */
bool stored_read_extra(const struct stored *stored, const struct store *store,
                       struct manifest *manifest, struct status *status);

/* Whether the listing has a file, or each shard's, at the size that the manifest gives. */
bool stored_check_size(const struct stored *stored, const struct store *store, const char *name,
                       uint64_t bytes, struct status *status);
bool stored_check_shards(const struct stored *stored, const struct store *store,
                         const struct manifest *manifest, struct status *status);

/* Removes the files that Stepwell wrote, the manifest first, and the folder if that empties it. */
bool stored_remove(const struct stored *stored, const struct store *store, struct status *status);
