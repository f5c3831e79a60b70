/* Files in a folder or a bucket, behind one table of functions. They all block, so they run on an
 * errand's thread. Every error names the file. */
#pragma once

#include <stdatomic.h>

#include "storage/config.h"
#include "storage/layout.h"

/* Shared between an errand's thread and the thread that may give up on it. */
struct watch {
    atomic_bool cancelled;           /* once it is true, operations fail soon */
    const char *_Atomic operation;   /* such as "list"; NULL between operations */
    _Atomic uint64_t since_ms;       /* when that began, or last got on */
    _Atomic uint64_t unsynced_bytes; /* that it may have to flush before it answers */
};

struct blob_store {
    const struct blob_store_kind *kind;
    const struct storage_config *config;
    struct watch *watch;
};

/* Starts zeroed. Its owner frees it, even after a failure. */
struct listing {
    struct item {
        char *folder; /* directly under the one listed, or "" for that itself */
        char *name;   /* of a file, or "" for `folder` itself */
        uint64_t bytes;
    } * items;
    size_t count;
};

/* A file that is open one way. Each kind of store has its own. */
struct stream;

/* Call these through the blob_store_*() functions below, which keep the watch. */
struct blob_store_kind {
    /* Fails, saying what to install, unless this machine has what the store needs. May be NULL. */
    bool (*check)(const struct blob_store *blobs, struct status *status);
    /* Adds what is in a folder, which need not exist, and if `deep` the files in those folders
     * under it that are named like checkpoints. */
    bool (*list)(const struct blob_store *blobs, const char *folder, bool deep,
                 struct listing *listing, struct status *status);
    /* Removes those of the files that exist. */
    bool (*remove)(const struct blob_store *blobs, const char *folder, const char *const *names,
                   size_t count, struct status *status);
    void (*remove_if_empty)(const struct blob_store *blobs, const char *folder);

    /* A file of `bytes` appears, whole and durable, when it is finished, and otherwise never. */
    struct stream *(*create)(const struct blob_store *blobs, const char *path, uint64_t bytes,
                             struct status *status);
    bool (*write)(struct stream *stream, const void *data, size_t bytes, struct status *status);
    bool (*finish)(struct stream *stream, struct status *status);

    /* Between them, these fail with CODE_DATA_LOSS if the file is missing or ends too soon, and
     * never for an error of the storage. */
    struct stream *(*open)(const struct blob_store *blobs, const char *path, uint64_t offset,
                           struct status *status);
    bool (*read)(struct stream *stream, void *data, size_t bytes, struct status *status);

    void (*close)(struct stream *stream);

    /* Reading through a gap of up to this size is quicker than opening the file again. */
    uint64_t gap_bytes;
};

extern const struct blob_store_kind folder_store;
extern const struct blob_store_kind bucket_store;

struct blob_store blob_store_make(const struct storage_config *config, struct watch *watch);

/* A whole path or URL. Returned by value, for use inside a call. */
struct location {
    char text[MAX_LOCATION_BYTES + sizeof(struct path) + sizeof PARTIAL_SUFFIX];
};
struct location blob_store_locate(const struct blob_store *blobs, const char *path);

bool blob_store_goes_on(const struct blob_store *blobs, struct status *status);

/* Says that a long operation is getting on, which renews its deadline. */
void blob_store_note_progress(const struct blob_store *blobs);

/* Sets CODE_DATA_LOSS, and returns false. `how` follows the file's name: "is missing". */
bool blob_store_damaged(const struct blob_store *blobs, const char *path, const char *how,
                        struct status *status);

/* As the kind's. `bytes` is the whole file's size. A stream may be NULL when it is closed. */
bool blob_store_check(const struct blob_store *blobs, struct status *status);
bool blob_store_remove(const struct blob_store *blobs, const char *folder, const char *const *names,
                       size_t count, struct status *status);
void blob_store_remove_if_empty(const struct blob_store *blobs, const char *folder);
struct stream *blob_store_create(const struct blob_store *blobs, const char *path, uint64_t bytes,
                                 struct status *status);
bool blob_store_write(const struct blob_store *blobs, struct stream *stream, const void *data,
                      size_t bytes, struct status *status);
bool blob_store_finish(const struct blob_store *blobs, struct stream *stream, uint64_t bytes,
                       struct status *status);
struct stream *blob_store_open(const struct blob_store *blobs, const char *path, uint64_t offset,
                               struct status *status);
bool blob_store_read(const struct blob_store *blobs, struct stream *stream, void *data,
                     size_t bytes, struct status *status);
void blob_store_close(const struct blob_store *blobs, struct stream *stream);

/* Small files, in one piece. The caller frees what it gets. */
bool blob_store_put(const struct blob_store *blobs, const char *path, const void *data,
                    size_t bytes, struct status *status);
void *blob_store_get(const struct blob_store *blobs, const char *path, size_t bytes,
                     struct status *status);

/* Sorted by folder, and then by name. */
bool blob_store_list(const struct blob_store *blobs, const char *folder, bool deep,
                     struct listing *listing, struct status *status);

bool listing_add(struct listing *listing, const char *folder, const char *name, uint64_t bytes,
                 struct status *status);
void listing_free(struct listing *listing);

/* A file directly in the folder that was listed; NULL if there is none. */
const struct item *listing_find(const struct listing *listing, const char *name);
