/* The errands by which a shard learns at start-up that it can save, and that it has the lead's
 * storage. The first shard to use a storage marks it with a random id. Shards that start together
 * may each leave a mark, and any of them will do. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/system.h"
#include "common/text.h"
#include "storage/errand.h"

static bool write_and_read_back(const struct store *store, struct status *status)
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
    return store_remove(store, "", (const char *[]){name}, 1, ok ? status : &later) && ok;
}

/* `*id` is 0 if there is no mark. */
static bool find_mark(const struct store *store, uint64_t *id, struct status *status)
{
    struct listing listing = {0};
    bool ok = store_list(store, "", false, &listing, status);
    for (size_t i = 0; ok && !*id && i < listing.count; i++)
        *id = layout_parse_storage_mark(listing.items[i].name);
    listing_free(&listing);
    return ok;
}

bool errand_probe(struct errand *errand, struct status *status)
{
    const struct store *store = &errand->store;
    if (!store_check(store, status))
        return false;
    bool writes = write_and_read_back(store, status);
    Wire__Checkpoint mark = WIRE__CHECKPOINT__INIT;
    if ((!writes && status->code != CODE_EXHAUSTED) || !find_mark(store, &mark.id, status))
        return false;
    if (writes && !mark.id) {
        uint64_t id = system_random(NULL);
        writes = store_put(store, layout_storage_mark(id).text, "\n", 1, status);
        mark.id = writes ? id : 0;
    }
    return errand_answer(errand, &mark.base, NULL, status) && writes;
}

/* It reads the mark by name, since a network file system may list a folder as it was up to a
 * minute ago. */
bool errand_identify(struct errand *errand, struct status *status)
{
    const struct store *store = &errand->store;
    void *mark = store_get(store, layout_storage_mark(errand->order->storage_id).text, 1, status);
    bool found = mark != NULL;
    free(mark);
    if (!found && status->code == CODE_DATA_LOSS)
        status_set(status, CODE_NOT_FOUND, "%s", store->config->location);
    return found;
}
