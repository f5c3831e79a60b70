#include "storage/store.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/system.h"
#include "common/text.h"

struct store store_make(const struct storage_config *config, const atomic_bool *cancelled)
{
    return (struct store){config->remote[0] ? &bucket_store : &folder_store, config, cancelled};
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
    return !atomic_load(store->cancelled) || fail(status, CODE_CANCELLED, "it was cancelled");
}

bool store_damaged(const struct store *store, const char *path, const char *how,
                   struct status *status)
{
    return fail(status, CODE_DATA_LOSS, "%s %s; put a good copy back, or use another checkpoint",
                store_locate(store, path).text, how);
}

bool store_put(const struct store *store, const char *path, const void *data, size_t bytes,
               struct status *status)
{
    struct stream *stream = store->kind->create(store, path, bytes, status);
    if (!stream)
        return false;
    bool ok =
        store->kind->write(stream, data, bytes, status) && store->kind->finish(stream, status);
    store->kind->close(stream);
    return ok;
}

void *store_get(const struct store *store, const char *path, size_t bytes, struct status *status)
{
    struct stream *stream = store->kind->open(store, path, 0, status);
    if (!stream)
        return NULL;
    void *data = malloc(bytes + 1);
    if (data ? !store->kind->read(stream, data, bytes, status) : !fail_memory(status)) {
        free(data);
        data = NULL;
    }
    store->kind->close(stream);
    return data;
}

static int compare_items(const void *left, const void *right)
{
    const struct item *a = left;
    const struct item *b = right;
    size_t a_length = strlen(a->folder);
    size_t b_length = strlen(b->folder);
    if (a_length != b_length)
        return a_length < b_length ? -1 : 1;
    int order = strcmp(a->folder, b->folder);
    return order ? order : strcmp(a->name, b->name);
}

bool store_list(const struct store *store, const char *folder, bool deep, struct listing *listing,
                struct status *status)
{
    if (!store_goes_on(store, status) || !store->kind->list(store, folder, deep, listing, status))
        return false;
    if (listing->count > 0)
        qsort(listing->items, listing->count, sizeof *listing->items, compare_items);
    return true;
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

bool store_probe(const struct store *store, struct status *status)
{
    char name[32];
    text_format(name, sizeof name, ".probe-%016" PRIx64, system_random(NULL));
    if (!store_put(store, name, name, strlen(name), status))
        return false;
    char *echo = store_get(store, name, strlen(name), status);
    bool ok = echo && (memcmp(echo, name, strlen(name)) == 0 ||
                       fail(status, CODE_DATA_LOSS,
                            "%s did not read back as it was written; choose another storage",
                            store_locate(store, name).text));
    free(echo);
    struct status later;
    return store->kind->remove(store, "", (const char *[]){name}, 1, ok ? status : &later) && ok;
}
