#include "storage/blob_store.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/system.h"
#include "common/base/text.h"

struct location blob_store_locate(const struct blob_store *blobs, const char *path)
{
    struct location location;
    const char *root = blobs->config->location;
    text_format(location.text, sizeof location.text, "%s%s%s", root,
                *path && strcmp(root, "/") != 0 ? "/" : "", path);
    return location;
}

bool blob_store_check_not_cancelled(const struct blob_store *blobs, struct status *status)
{
    if (blobs->watch->cancelled)
        return fail(status, CODE_CANCELLED, "it was cancelled");
    return true;
}

bool blob_store_damaged(const struct blob_store *blobs, const char *path, const char *how,
                        struct status *status)
{
    return fail(status, CODE_DATA_LOSS, "%s %s; put a good copy back, or use another checkpoint",
                blob_store_locate(blobs, path).text, how);
}

/* ---- Operations */

void blob_store_note_progress(const struct blob_store *blobs)
{
    blobs->watch->since_ms = system_now_ms();
}

/* Starts the clock on an operation. Its name completes "when asked to ..." in a timeout's error. */
static void begin_operation(const struct blob_store *blobs, const char *operation)
{
    blob_store_note_progress(blobs);
    blobs->watch->operation = operation;
}

static void end_operation(const struct blob_store *blobs)
{
    blobs->watch->operation = NULL;
}

bool blob_store_check(const struct blob_store *blobs, struct status *status)
{
    begin_operation(blobs, "reach");
    bool ok = !blobs->kind->check || blobs->kind->check(blobs, status);
    end_operation(blobs);
    return ok;
}

static int compare_items(const void *left, const void *right)
{
    const struct listing_item *a = left;
    const struct listing_item *b = right;
    int order = strcmp(a->folder, b->folder);
    return order ? order : strcmp(a->name, b->name);
}

bool blob_store_list(const struct blob_store *blobs, const char *folder, bool deep,
                     struct listing *listing, struct status *status)
{
    if (!blob_store_check_not_cancelled(blobs, status))
        return false;
    begin_operation(blobs, "list");
    bool ok = blobs->kind->list(blobs, folder, deep, listing, status);
    end_operation(blobs);
    if (ok && listing->count > 0)
        qsort(listing->items, listing->count, sizeof *listing->items, compare_items);
    return ok;
}

bool blob_store_remove(const struct blob_store *blobs, const char *folder, const char *const *names,
                       size_t count, struct status *status)
{
    if (!blob_store_check_not_cancelled(blobs, status))
        return false;
    begin_operation(blobs, "remove files from");
    bool ok = blobs->kind->remove(blobs, folder, names, count, status);
    end_operation(blobs);
    return ok;
}

void blob_store_remove_if_empty(const struct blob_store *blobs, const char *folder)
{
    begin_operation(blobs, "remove a folder from");
    blobs->kind->remove_if_empty(blobs, folder);
    end_operation(blobs);
}

struct blob_stream *blob_store_create(const struct blob_store *blobs, const char *path,
                                      uint64_t bytes, struct status *status)
{
    if (!blob_store_check_not_cancelled(blobs, status))
        return NULL;
    begin_operation(blobs, "create a file in");
    struct blob_stream *stream = blobs->kind->create(blobs, path, bytes, status);
    end_operation(blobs);
    return stream;
}

bool blob_store_write(const struct blob_store *blobs, struct blob_stream *stream, const void *data,
                      size_t bytes, struct status *status)
{
    begin_operation(blobs, "write a file in");
    bool ok = blobs->kind->write(stream, data, bytes, status);
    end_operation(blobs);
    return ok;
}

bool blob_store_finish(const struct blob_store *blobs, struct blob_stream *stream, uint64_t bytes,
                       struct status *status)
{
    blobs->watch->unsynced_bytes = bytes;
    begin_operation(blobs, "finish a file in");
    bool ok = blobs->kind->finish(stream, status);
    end_operation(blobs);
    blobs->watch->unsynced_bytes = 0;
    return ok;
}

struct blob_stream *blob_store_open(const struct blob_store *blobs, const char *path,
                                    uint64_t offset, struct status *status)
{
    begin_operation(blobs, "open a file in");
    struct blob_stream *stream = blobs->kind->open(blobs, path, offset, status);
    end_operation(blobs);
    return stream;
}

bool blob_store_read(const struct blob_store *blobs, struct blob_stream *stream, void *data,
                     size_t bytes, struct status *status)
{
    begin_operation(blobs, "read a file in");
    bool ok = blobs->kind->read(stream, data, bytes, status);
    end_operation(blobs);
    return ok;
}

void blob_store_close(const struct blob_store *blobs, struct blob_stream *stream)
{
    if (!stream)
        return;
    begin_operation(blobs, "close a file in");
    blobs->kind->close(stream);
    end_operation(blobs);
}

/* ---- Small files */

bool blob_store_put(const struct blob_store *blobs, const char *path, const void *data,
                    size_t bytes, struct status *status)
{
    struct blob_stream *stream = blob_store_create(blobs, path, bytes, status);
    if (!stream)
        return false;
    bool ok = blob_store_write(blobs, stream, data, bytes, status);
    if (ok)
        ok = blob_store_finish(blobs, stream, bytes, status);
    blob_store_close(blobs, stream);
    return ok;
}

void *blob_store_get(const struct blob_store *blobs, const char *path, size_t bytes,
                     struct status *status)
{
    struct blob_stream *stream = blob_store_open(blobs, path, 0, status);
    if (!stream)
        return NULL;
    void *data = malloc(bytes + 1); /* never 0, for which malloc may return NULL */
    if (!data) {
        status_set_memory(status);
    } else if (!blob_store_read(blobs, stream, data, bytes, status)) {
        free(data);
        data = NULL;
    }
    blob_store_close(blobs, stream);
    return data;
}

bool blob_store_remove_file(const struct blob_store *blobs, const char *folder, const char *name,
                            struct status *status)
{
    return blob_store_remove(blobs, folder, &name, 1, status);
}

/* ---- Listings */

bool listing_add(struct listing *listing, const char *folder, const char *name, uint64_t bytes,
                 struct status *status)
{
    /* The array doubles whenever the count is 0 or a power of two. */
    if ((listing->count & (listing->count - 1)) == 0) {
        struct listing_item *grown =
            reallocarray(listing->items, 2 * listing->count + 1, sizeof *grown);
        if (!grown)
            return fail_memory(status);
        listing->items = grown;
    }
    /* Both names share one allocation. */
    struct listing_item item = {.folder = malloc(strlen(folder) + strlen(name) + 2),
                                .bytes = bytes};
    if (!item.folder)
        return fail_memory(status);
    item.name = stpcpy(item.folder, folder) + 1;
    stpcpy(item.name, name);
    listing->items[listing->count++] = item;
    return true;
}

void listing_free(struct listing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        free(listing->items[i].folder);
    free(listing->items);
    *listing = (struct listing){0};
}

const struct listing_item *listing_find(const struct listing *listing, const char *name)
{
    for (size_t i = 0; i < listing->count; i++)
        if (!*listing->items[i].folder && strcmp(listing->items[i].name, name) == 0)
            return &listing->items[i];
    return NULL;
}
