#include "storage/store.h"

#include <stdlib.h>
#include <string.h>

#include "common/system.h"
#include "common/text.h"

struct store store_make(const struct storage_config *config, struct watch *watch)
{
    return (struct store){config->remote[0] ? &bucket_store : &folder_store, config, watch};
}

struct location store_locate(const struct store *store, const char *path)
{
    struct location location;
    const char *root = store->config->location;
    text_format(location.text, sizeof location.text, "%s%s%s", root,
                *path && strcmp(root, "/") != 0 ? "/" : "", path);
    return location;
}

bool store_goes_on(const struct store *store, struct status *status)
{
    return !store->watch->cancelled || fail(status, CODE_CANCELLED, "it was cancelled");
}

bool store_damaged(const struct store *store, const char *path, const char *how,
                   struct status *status)
{
    return fail(status, CODE_DATA_LOSS, "%s %s; put a good copy back, or use another checkpoint",
                store_locate(store, path).text, how);
}

/* ---- Operations */

void store_note_progress(const struct store *store)
{
    store->watch->since_ms = system_now_ms();
}

static void enter(const struct store *store, const char *operation)
{
    store_note_progress(store);
    store->watch->operation = operation;
}

static void leave(const struct store *store)
{
    store->watch->operation = NULL;
}

bool store_check(const struct store *store, struct status *status)
{
    enter(store, "reach");
    bool ok = !store->kind->check || store->kind->check(store, status);
    leave(store);
    return ok;
}

bool store_remove(const struct store *store, const char *folder, const char *const *names,
                  size_t count, struct status *status)
{
    enter(store, "remove files from");
    bool ok =
        store_goes_on(store, status) && store->kind->remove(store, folder, names, count, status);
    leave(store);
    return ok;
}

void store_remove_if_empty(const struct store *store, const char *folder)
{
    enter(store, "remove a folder from");
    store->kind->remove_if_empty(store, folder);
    leave(store);
}

struct stream *store_create(const struct store *store, const char *path, uint64_t bytes,
                            struct status *status)
{
    enter(store, "create a file in");
    struct stream *stream =
        store_goes_on(store, status) ? store->kind->create(store, path, bytes, status) : NULL;
    leave(store);
    return stream;
}

bool store_write(const struct store *store, struct stream *stream, const void *data, size_t bytes,
                 struct status *status)
{
    enter(store, "write a file in");
    bool ok = store->kind->write(stream, data, bytes, status);
    leave(store);
    return ok;
}

bool store_finish(const struct store *store, struct stream *stream, uint64_t bytes,
                  struct status *status)
{
    store->watch->unsynced_bytes = bytes;
    enter(store, "finish a file in");
    bool ok = store->kind->finish(stream, status);
    leave(store);
    store->watch->unsynced_bytes = 0;
    return ok;
}

struct stream *store_open(const struct store *store, const char *path, uint64_t offset,
                          struct status *status)
{
    enter(store, "open a file in");
    struct stream *stream = store->kind->open(store, path, offset, status);
    leave(store);
    return stream;
}

bool store_read(const struct store *store, struct stream *stream, void *data, size_t bytes,
                struct status *status)
{
    enter(store, "read a file in");
    bool ok = store->kind->read(stream, data, bytes, status);
    leave(store);
    return ok;
}

void store_close(const struct store *store, struct stream *stream)
{
    if (!stream)
        return;
    enter(store, "close a file in");
    store->kind->close(stream);
    leave(store);
}

bool store_put(const struct store *store, const char *path, const void *data, size_t bytes,
               struct status *status)
{
    struct stream *stream = store_create(store, path, bytes, status);
    bool ok = stream && store_write(store, stream, data, bytes, status) &&
              store_finish(store, stream, bytes, status);
    store_close(store, stream);
    return ok;
}

void *store_get(const struct store *store, const char *path, size_t bytes, struct status *status)
{
    struct stream *stream = store_open(store, path, 0, status);
    if (!stream)
        return NULL;
    void *data = malloc(bytes + 1);
    if (data ? !store_read(store, stream, data, bytes, status) : !fail_memory(status)) {
        free(data);
        data = NULL;
    }
    store_close(store, stream);
    return data;
}

/* ---- Listings */

static int compare_items(const void *left, const void *right)
{
    const struct item *a = left;
    const struct item *b = right;
    int order = strcmp(a->folder, b->folder);
    return order ? order : strcmp(a->name, b->name);
}

bool store_list(const struct store *store, const char *folder, bool deep, struct listing *listing,
                struct status *status)
{
    enter(store, "list");
    bool ok =
        store_goes_on(store, status) && store->kind->list(store, folder, deep, listing, status);
    leave(store);
    if (ok && listing->count > 0)
        qsort(listing->items, listing->count, sizeof *listing->items, compare_items);
    return ok;
}

bool listing_add(struct listing *listing, const char *folder, const char *name, uint64_t bytes,
                 struct status *status)
{
    if ((listing->count & (listing->count - 1)) == 0) {
        struct item *grown = reallocarray(listing->items, 2 * listing->count + 1, sizeof *grown);
        if (!grown)
            return fail_memory(status);
        listing->items = grown;
    }
    struct item item = {.folder = malloc(strlen(folder) + strlen(name) + 2), .bytes = bytes};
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

const struct item *listing_find(const struct listing *listing, const char *name)
{
    for (size_t i = 0; i < listing->count; i++)
        if (!*listing->items[i].folder && strcmp(listing->items[i].name, name) == 0)
            return &listing->items[i];
    return NULL;
}
