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

struct store {
    const struct store_kind *kind;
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

/* Call these through the store_*() functions below, which keep the watch. */
struct store_kind {
    /* Fails, saying what to install, unless this machine has what the store needs. May be NULL. */
    bool (*check)(const struct store *store, struct status *status);
    /* Adds what is in a folder, which need not exist, and if `deep` the files in those folders
     * under it that are named like checkpoints. */
    bool (*list)(const struct store *store, const char *folder, bool deep, struct listing *listing,
                 struct status *status);
    /* Removes those of the files that exist. */
    bool (*remove)(const struct store *store, const char *folder, const char *const *names,
                   size_t count, struct status *status);
    void (*remove_if_empty)(const struct store *store, const char *folder);

    /* A file of `bytes` appears, whole and durable, when it is finished, and otherwise never. */
    struct stream *(*create)(const struct store *store, const char *path, uint64_t bytes,
                             struct status *status);
    bool (*write)(struct stream *stream, const void *data, size_t bytes, struct status *status);
    bool (*finish)(struct stream *stream, struct status *status);

    /* Between them, these fail with CODE_DATA_LOSS if the file is missing or ends too soon, and
     * never for an error of the storage. */
    struct stream *(*open)(const struct store *store, const char *path, uint64_t offset,
                           struct status *status);
    bool (*read)(struct stream *stream, void *data, size_t bytes, struct status *status);

    void (*close)(struct stream *stream);

    /* Reading through a gap of up to this size is quicker than opening the file again. */
    uint64_t gap_bytes;
};

extern const struct store_kind folder_store;
extern const struct store_kind bucket_store;

struct store store_make(const struct storage_config *config, struct watch *watch);

/* A whole path or URL. Returned by value, for use inside a call. */
struct location {
    char text[MAX_LOCATION_BYTES + sizeof(struct path) + sizeof PARTIAL_SUFFIX];
};
struct location store_locate(const struct store *store, const char *path);

bool store_goes_on(const struct store *store, struct status *status);

/* Says that a long operation is getting on, which renews its deadline. */
void store_note_progress(const struct store *store);

/* Sets CODE_DATA_LOSS, and returns false. `how` follows the file's name: "is missing". */
bool store_damaged(const struct store *store, const char *path, const char *how,
                   struct status *status);

/* As the kind's. `bytes` is the whole file's size. A stream may be NULL when it is closed. */
bool store_check(const struct store *store, struct status *status);
bool store_remove(const struct store *store, const char *folder, const char *const *names,
                  size_t count, struct status *status);
void store_remove_if_empty(const struct store *store, const char *folder);
struct stream *store_create(const struct store *store, const char *path, uint64_t bytes,
                            struct status *status);
bool store_write(const struct store *store, struct stream *stream, const void *data, size_t bytes,
                 struct status *status);
bool store_finish(const struct store *store, struct stream *stream, uint64_t bytes,
                  struct status *status);
struct stream *store_open(const struct store *store, const char *path, uint64_t offset,
                          struct status *status);
bool store_read(const struct store *store, struct stream *stream, void *data, size_t bytes,
                struct status *status);
void store_close(const struct store *store, struct stream *stream);

/* Small files, in one piece. The caller frees what it gets. */
bool store_put(const struct store *store, const char *path, const void *data, size_t bytes,
               struct status *status);
void *store_get(const struct store *store, const char *path, size_t bytes, struct status *status);

/* Sorted by folder, and then by name. */
bool store_list(const struct store *store, const char *folder, bool deep, struct listing *listing,
                struct status *status);

bool listing_add(struct listing *listing, const char *folder, const char *name, uint64_t bytes,
                 struct status *status);
void listing_free(struct listing *listing);

/* A file directly in the folder that was listed; NULL if there is none. */
const struct item *listing_find(const struct listing *listing, const char *name);
