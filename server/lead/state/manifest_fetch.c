#include "server/lead/state/manifest_fetch.h"

#include <inttypes.h>

#include "common/model/record.h"

void manifest_fetch_clear(struct manifest_fetch *fetch)
{
    link_close(fetch->request, NULL);
    message_free(fetch->checkpoint);
    message_free(fetch->record);
    fetch->request = NULL;
    fetch->checkpoint = fetch->record = NULL;
}

static bool send_request(struct manifest_fetch *fetch, const struct cluster *cluster,
                         Wire__StorageRequest request, const Wire__Lineage *lineage,
                         struct status *status)
{
    manifest_fetch_clear(fetch);
    request.storage_id = fetch->storage_id;
    request.lineage = (Wire__Lineage *)lineage;
    fetch->request = storage_call(&cluster->setup.storage, &request, status);
    return fetch->request != NULL;
}

bool manifest_fetch_begin(struct manifest_fetch *fetch, const struct cluster *cluster,
                          const char *job, uint64_t id, const Wire__Lineage *lineage,
                          struct status *status)
{
    return send_request(fetch, cluster,
                        storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_OPEN, job, id),
                        lineage, status);
}

static void note_damage(struct manifest_fetch *fetch, struct cluster *cluster,
                        const Wire__Checkpoint *checkpoint, const char *damage)
{
    cluster_report(cluster, checkpoint->job, "checkpoint %" PRIu64 " is passed over: %s",
                   checkpoint->id, damage);
    if (fetch->damage.code == CODE_OK)
        status_set(&fetch->damage, CODE_DATA_LOSS, "job '%s' has no whole checkpoint: %s",
                   checkpoint->job, damage);
}

bool manifest_fetch_pass_over(struct manifest_fetch *fetch, struct cluster *cluster,
                              const char *job, const Wire__Lineage *lineage, const char *damage,
                              struct status *status)
{
    note_damage(fetch, cluster, manifest_fetch_checkpoint(fetch), damage);
    Wire__CheckpointName damaged = *manifest_fetch_record(fetch)->source;
    Wire__StorageRequest request =
        storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_OPEN, job, 0);
    request.after = &damaged;
    return send_request(fetch, cluster, request, lineage, status);
}

bool manifest_fetch_poll(struct manifest_fetch *fetch, struct cluster *cluster, bool *active,
                         struct status *status)
{
    struct link *request = fetch->request;
    Wire__Frame *frame = (Wire__Frame *)link_peek(request);
    if (fetch->record || (!frame && !link_at_eof(request)))
        return true;
    *active = true;
    if (!frame && request->status.code == CODE_NOT_FOUND && fetch->damage.code != CODE_OK) {
        *status = fetch->damage;
        return false;
    }
    if (!frame)
        return link_fail(request, status);
    if (frame->body_case == WIRE__FRAME__BODY_CHECKPOINT) {
        if (*frame->checkpoint->damage)
            note_damage(fetch, cluster, frame->checkpoint, frame->checkpoint->damage);
        message_free(fetch->checkpoint);
        fetch->checkpoint = link_take(request);
        return true;
    }
    if (frame->body_case != WIRE__FRAME__BODY_RECORD || !fetch->checkpoint ||
        !frame->record->source || !frame->record->lineage)
        return fail_unexpected(status, frame, "from the storage");
    if (!record_check(frame->record, status))
        return false;
    fetch->record = link_take(request);
    return true;
}

struct message *manifest_fetch_take_checkpoint(struct manifest_fetch *fetch)
{
    struct message *checkpoint = fetch->checkpoint;
    fetch->checkpoint = NULL;
    return checkpoint;
}
