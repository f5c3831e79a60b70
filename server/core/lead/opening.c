#include "server/core/lead/opening.h"

#include <inttypes.h>

#include "kernels/record.h"

void opening_clear(struct opening *opening)
{
    link_close(opening->errand, NULL);
    message_free(opening->checkpoint);
    message_free(opening->record);
    opening->errand = NULL;
    opening->checkpoint = opening->record = NULL;
}

static bool ask(struct opening *opening, const struct cluster *cluster, Wire__Errand errand,
                const Wire__Lineage *lineage, struct status *status)
{
    opening_clear(opening);
    errand.storage_id = opening->storage_id;
    errand.lineage = (Wire__Lineage *)lineage;
    opening->errand = storage_run(&cluster->setup.storage, &errand, status);
    return opening->errand != NULL;
}

bool opening_begin(struct opening *opening, const struct cluster *cluster, const char *job,
                   uint64_t id, const Wire__Lineage *lineage, struct status *status)
{
    return ask(opening, cluster, errand_of(WIRE__ERRAND__KIND__KIND_OPEN, job, id), lineage,
               status);
}

static void note_damage(struct opening *opening, struct cluster *cluster,
                        const Wire__Checkpoint *checkpoint, const char *damage)
{
    cluster_report(cluster, checkpoint->job, "checkpoint %" PRIu64 " is passed over: %s",
                   checkpoint->id, damage);
    if (opening->damage.code == CODE_OK)
        status_set(&opening->damage, CODE_DATA_LOSS, "job '%s' has no whole checkpoint: %s",
                   checkpoint->job, damage);
}

bool opening_pass_over(struct opening *opening, struct cluster *cluster, const char *job,
                       const Wire__Lineage *lineage, const char *damage, struct status *status)
{
    note_damage(opening, cluster, opening_checkpoint(opening), damage);
    Wire__CheckpointName damaged = *message_frame(opening->record)->record->source;
    Wire__Errand errand = errand_of(WIRE__ERRAND__KIND__KIND_OPEN, job, 0);
    errand.after = &damaged;
    return ask(opening, cluster, errand, lineage, status);
}

bool opening_poll(struct opening *opening, struct cluster *cluster, bool *active,
                  struct status *status)
{
    struct link *errand = opening->errand;
    Wire__Frame *frame = (Wire__Frame *)link_peek(errand);
    if (opening->record || (!frame && !link_drained(errand)))
        return true;
    *active = true;
    if (!frame && errand->status.code == CODE_NOT_FOUND && opening->damage.code != CODE_OK) {
        *status = opening->damage;
        return false;
    }
    if (!frame)
        return link_fail(errand, status);
    if (frame->body_case == WIRE__FRAME__BODY_CHECKPOINT) {
        if (*frame->checkpoint->damage)
            note_damage(opening, cluster, frame->checkpoint, frame->checkpoint->damage);
        message_free(opening->checkpoint);
        opening->checkpoint = link_take(errand);
        return true;
    }
    if (frame->body_case != WIRE__FRAME__BODY_RECORD || !opening->checkpoint ||
        !frame->record->source || !frame->record->lineage)
        return fail_unexpected(status, frame, "from the storage");
    if (!record_check(frame->record, status))
        return false;
    opening->record = link_take(errand);
    return true;
}
