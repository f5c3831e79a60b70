/* A blob store holds files, in a folder (folder_store.c) or in an object store (object_store.c).
 *
 * Every operation blocks, so it runs on a storage request's own thread. Paths are relative to the
 * top of the storage, and every error names the file. */
#pragma once

#include <stdatomic.h>

#include "storage/config.h"
#include "storage/layout.h"

/* Lets the storage service's thread time a request's operations, and cancel them. */
struct blob_watch {
    atomic_bool cancelled;           /* once this is true, every operation fails soon */
    const char *_Atomic operation;   /* the one in progress, such as "list"; otherwise NULL */
    _Atomic uint64_t since_ms;       /* when the operation began, or last made progress */
    _Atomic uint64_t unsynced_bytes; /* what the operation may have to flush before it returns */
};

/* One request's view of the storage. It owns nothing that it points to. */
struct blob_store {
    const struct blob_store_ops *kind;
    const struct storage_config *config;
    struct blob_watch *watch;
};

/* A file or a subfolder in a listing. */
struct listing_item {
    char *folder; /* a subfolder of the listed folder, or "" for the listed folder itself */
    char *name;   /* a file in `folder`, or "" if the item stands for `folder` */
    uint64_t bytes;
};

/* The contents of a folder. A listing starts zeroed, and needs freeing even after a failure. */
struct listing {
    struct listing_item *items;
    size_t count;
};

/* A file that is open for reading or for writing. Each back end casts it to a type of its own. */
struct blob_stream;

/* The operations of one back end. Call them through the blob_store_*() functions below, which keep
 * the watch up to date. */
struct blob_store_ops {
    /* Checks that this machine has the tools that the back end needs, and otherwise says what to
     * install. It is NULL if the back end needs none. */
    bool (*check)(const struct blob_store *blobs, struct status *status);

    /* Adds the contents of a folder, which need not exist, to the listing. With `deep` it also adds
     * the files of each subfolder that is named like a checkpoint. */
    bool (*list)(const struct blob_store *blobs, const char *folder, bool deep,
                 struct listing *listing, struct status *status);
    /* Removes the named files from a folder. A file that does not exist is no error. */
    bool (*remove)(const struct blob_store *blobs, const char *folder, const char *const *names,
                   size_t count, struct status *status);
    void (*remove_if_empty)(const struct blob_store *blobs, const char *folder);

    /* These write a file of `bytes`. The file appears, whole and durable, when `finish` is called.
     * If the stream is closed before then, the file never appears. */
    struct blob_stream *(*create)(const struct blob_store *blobs, const char *path, uint64_t bytes,
                                  struct status *status);
    bool (*write)(struct blob_stream *stream, const void *data, size_t bytes,
                  struct status *status);
    bool (*finish)(struct blob_stream *stream, struct status *status);

    /* These read a file from `offset` on. One or the other fails with CODE_DATA_LOSS if the file is
     * missing or ends too soon. An error of the storage itself never has that code. */
    struct blob_stream *(*open)(const struct blob_store *blobs, const char *path, uint64_t offset,
                                struct status *status);
    bool (*read)(struct blob_stream *stream, void *data, size_t bytes, struct status *status);

    /* Frees a stream of either direction. */
    void (*close)(struct blob_stream *stream);

    /* Reading through a gap of up to this size is quicker than opening the file again. */
    uint64_t gap_bytes;
};

extern const struct blob_store_ops folder_store;
extern const struct blob_store_ops object_store;

/* ---- Operations. Each does what the back end's function of the same name does. */

bool blob_store_check(const struct blob_store *blobs, struct status *status);

/* The listing is sorted by folder, and then by name. */
bool blob_store_list(const struct blob_store *blobs, const char *folder, bool deep,
                     struct listing *listing, struct status *status);
bool blob_store_remove(const struct blob_store *blobs, const char *folder, const char *const *names,
                       size_t count, struct status *status);
void blob_store_remove_if_empty(const struct blob_store *blobs, const char *folder);

struct blob_stream *blob_store_create(const struct blob_store *blobs, const char *path,
                                      uint64_t bytes, struct status *status);
bool blob_store_write(const struct blob_store *blobs, struct blob_stream *stream, const void *data,
                      size_t bytes, struct status *status);
/* `bytes` is the size of the whole file, which extends the operation's deadline. */
bool blob_store_finish(const struct blob_store *blobs, struct blob_stream *stream, uint64_t bytes,
                       struct status *status);

struct blob_stream *blob_store_open(const struct blob_store *blobs, const char *path,
                                    uint64_t offset, struct status *status);
bool blob_store_read(const struct blob_store *blobs, struct blob_stream *stream, void *data,
                     size_t bytes, struct status *status);

/* `stream` may be NULL. */
void blob_store_close(const struct blob_store *blobs, struct blob_stream *stream);

/* ---- Small files */

/* Writes a whole file. */
bool blob_store_put(const struct blob_store *blobs, const char *path, const void *data,
                    size_t bytes, struct status *status);

/* Returns the first `bytes` of a file, which the caller frees. */
void *blob_store_get(const struct blob_store *blobs, const char *path, size_t bytes,
                     struct status *status);

/* Removes one file, if it exists. */
bool blob_store_remove_file(const struct blob_store *blobs, const char *folder, const char *name,
                            struct status *status);

/* ---- For back ends and for messages */

/* An absolute path or a URL. It is returned by value, so that it can be used as an argument. */
struct location {
    char text[MAX_LOCATION_BYTES + sizeof(struct path) + sizeof PARTIAL_SUFFIX];
};
struct location blob_store_locate(const struct blob_store *blobs, const char *path);

/* Fails with CODE_CANCELLED if the request has been cancelled. */
bool blob_store_check_not_cancelled(const struct blob_store *blobs, struct status *status);

/* Notes that a long operation is making progress, which renews its deadline. */
void blob_store_note_progress(const struct blob_store *blobs);

/* Sets CODE_DATA_LOSS, and returns false. `how` follows the file's name, as in "is missing". */
bool blob_store_damaged(const struct blob_store *blobs, const char *path, const char *how,
                        struct status *status);

/* ---- Listings */

/* Appends an item, with its own copies of the names. */
bool listing_add(struct listing *listing, const char *folder, const char *name, uint64_t bytes,
                 struct status *status);
void listing_free(struct listing *listing);

/* Returns the file of this name that lies directly in the listed folder, or NULL. */
const struct listing_item *listing_find(const struct listing *listing, const char *name);
