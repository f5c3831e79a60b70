/* Handles the CHECK, PROBE and IDENTIFY requests. By these a shard learns at start-up that it can
 * save, and the lead learns that the shard has the same storage.
 *
 * The first shard to use a storage leaves a storage mark in it, which is named by a random id.
 * Shards that start together may each leave a mark, and any of those will do. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/system.h"
#include "common/base/text.h"
#include "storage/handlers.h"

bool storage_on_check(struct storage_request *request, struct status *status)
{
    return blob_store_check(&request->blobs, status);
}

/* Writes a small file that holds its own name, reads it back, and removes it. */
static bool write_and_read_back(const struct blob_store *blobs, struct status *status)
{
    char name[32];
    text_format(name, sizeof name, ".probe-%016" PRIx64, system_random(NULL));
    if (!blob_store_put(blobs, name, name, strlen(name), status))
        return false;
    char *contents = blob_store_get(blobs, name, strlen(name), status);
    bool ok = contents != NULL;
    if (ok && memcmp(contents, name, strlen(name)) != 0)
        ok = fail(status, CODE_DATA_LOSS,
                  "%s did not read back as it was written; choose another storage",
                  blob_store_locate(blobs, name).text);
    free(contents);
    if (!ok) {
        struct status ignored;
        blob_store_remove_file(blobs, "", name, &ignored);
        return false;
    }
    return blob_store_remove_file(blobs, "", name, status);
}

/* Sets `*id` to that of the first storage mark, or to 0 if there is none. */
static bool find_mark(const struct blob_store *blobs, uint64_t *id, struct status *status)
{
    struct listing listing = {0};
    bool ok = blob_store_list(blobs, "", false, &listing, status);
    *id = 0;
    for (size_t i = 0; ok && !*id && i < listing.count; i++)
        *id = layout_parse_storage_mark(listing.items[i].name);
    listing_free(&listing);
    return ok;
}

bool storage_on_probe(struct storage_request *request, struct status *status)
{
    const struct blob_store *blobs = &request->blobs;
    if (!blob_store_check(blobs, status))
        return false;
    /* A shard may start on a full disk, so then the request answers before it fails. */
    bool writable = write_and_read_back(blobs, status);
    if (!writable && status->code != CODE_EXHAUSTED)
        return false;

    Wire__Checkpoint answer = WIRE__CHECKPOINT__INIT;
    if (!find_mark(blobs, &answer.id, status))
        return false;
    if (writable && !answer.id) {
        uint64_t id = system_random(NULL);
        writable = blob_store_put(blobs, layout_storage_mark(id).text, "\n", 1, status);
        if (writable)
            answer.id = id;
    }
    if (!storage_request_answer(request, &answer.base, NULL, status))
        return false;
    return writable;
}

bool storage_on_identify(struct storage_request *request, struct status *status)
{
    /* The mark is read by name, since a network file system may list a folder as it was up to a
     * minute ago. */
    const struct blob_store *blobs = &request->blobs;
    struct label name = layout_storage_mark(request->args->storage_id);
    void *contents = blob_store_get(blobs, name.text, 1, status);
    if (contents) {
        free(contents);
        return true;
    }
    if (status->code == CODE_DATA_LOSS)
        status_set(status, CODE_NOT_FOUND, "%s", blobs->config->location);
    return false;
}
