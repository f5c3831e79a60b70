/* The errands by which a shard learns at start-up that it can save, and that it has the lead's
 * storage. The first shard to use a storage marks it with a random id. Shards that start together
 * may each leave a mark, and any of them will do. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/system.h"
#include "common/base/text.h"
#include "storage/storage_request.h"

static bool write_and_read_back(const struct blob_store *blobs, struct status *status)
{
    char name[32];
    text_format(name, sizeof name, ".probe-%016" PRIx64, system_random(NULL));
    if (!blob_store_put(blobs, name, name, strlen(name), status))
        return false;
    char *echo = blob_store_get(blobs, name, strlen(name), status);
    bool ok = echo && (memcmp(echo, name, strlen(name)) == 0 ||
                       fail(status, CODE_DATA_LOSS,
                            "%s did not read back as it was written; choose another storage",
                            blob_store_locate(blobs, name).text));
    free(echo);
    struct status later;
    return blob_store_remove(blobs, "", (const char *[]){name}, 1, ok ? status : &later) && ok;
}

/* `*id` is 0 if there is no mark. */
static bool find_mark(const struct blob_store *blobs, uint64_t *id, struct status *status)
{
    struct listing listing = {0};
    bool ok = blob_store_list(blobs, "", false, &listing, status);
    for (size_t i = 0; ok && !*id && i < listing.count; i++)
        *id = layout_parse_storage_mark(listing.items[i].name);
    listing_free(&listing);
    return ok;
}

bool storage_request_probe(struct storage_request *request, struct status *status)
{
    const struct blob_store *blobs = &request->blobs;
    if (!blob_store_check(blobs, status))
        return false;
    bool writes = write_and_read_back(blobs, status);
    Wire__Checkpoint mark = WIRE__CHECKPOINT__INIT;
    if ((!writes && status->code != CODE_EXHAUSTED) || !find_mark(blobs, &mark.id, status))
        return false;
    if (writes && !mark.id) {
        uint64_t id = system_random(NULL);
        writes = blob_store_put(blobs, layout_storage_mark(id).text, "\n", 1, status);
        mark.id = writes ? id : 0;
    }
    return storage_request_answer(request, &mark.base, NULL, status) && writes;
}

/* It reads the mark by name, since a network file system may list a folder as it was up to a
 * minute ago. */
bool storage_request_identify(struct storage_request *request, struct status *status)
{
    const struct blob_store *blobs = &request->blobs;
    void *mark =
        blob_store_get(blobs, layout_storage_mark(request->order->storage_id).text, 1, status);
    bool found = mark != NULL;
    free(mark);
    if (!found && status->code == CODE_DATA_LOSS)
        status_set(status, CODE_NOT_FOUND, "%s", blobs->config->location);
    return found;
}
