#include "server/shared/storage.h"

bool storage_check(const struct storage *storage, struct status *status)
{
    if (storage->call)
        return true;
    return fail(status, CODE_PRECONDITION,
                "there is nowhere to keep checkpoints; give every shard the same "
                "--checkpoint-storage, or set STEPWELL_CHECKPOINT_STORAGE");
}

struct link *storage_call(const struct storage *storage, const Wire__StorageRequest *request,
                          struct status *status)
{
    if (!storage_check(storage, status))
        return NULL;
    struct link *link = storage->call(storage->context);
    if (!link) {
        status_set_memory(status);
        return NULL;
    }
    frame_send(link, (struct round_id){0}, &request->base, NULL);
    return link;
}
