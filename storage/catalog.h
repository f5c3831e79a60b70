/* A catalog is what one listing shows of a job's folder: its checkpoints' folders, and which of
 * them are retired. Loading it reads no file. */
#pragma once

#include "storage/stored.h"

struct catalog {
    struct label job;
    struct label folder;
    uint64_t retired_id; /* checkpoints up to this one are retired */
    uint64_t last_id;    /* the highest id of any folder or retired marker */
    struct stored_checkpoint
        *checkpoints; /* by id and then writer; unfinished folders are included */
    size_t count;
    struct listing listing; /* what `checkpoints` point into */
};

/* Returns the job's catalog, which is empty until it is loaded. It may be freed either way. */
struct catalog catalog_of(const char *job);

/* Lists the job's folder, in place of any earlier listing. Old pointers become invalid. */
bool catalog_load(struct catalog *catalog, const struct blob_store *blobs, struct status *status);

/* Empties the catalog, which can then be loaded again. */
void catalog_free(struct catalog *catalog);

/* Returns a catalog for each job in the storage, in order of name and not yet loaded. The caller
 * frees the array. */
struct catalog *catalog_list_jobs(const struct blob_store *blobs, size_t *count,
                                  struct status *status);

/* Returns the folder with this name, finished or not, or NULL if there is none. */
const struct stored_checkpoint *catalog_find(const struct catalog *catalog,
                                             struct checkpoint_name name);

/* Returns the finished checkpoint with this id. It fails if there is none, or if there are two. */
const struct stored_checkpoint *catalog_require(const struct catalog *catalog,
                                                const struct blob_store *blobs, uint64_t id,
                                                struct status *status);

/* Reports with CODE_NOT_FOUND that the job has no such checkpoint, and returns false. */
bool catalog_fail_not_found(const struct catalog *catalog, const struct blob_store *blobs,
                            uint64_t id, struct status *status);
