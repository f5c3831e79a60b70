#include "server/lead/state/parking.h"

#include "server/lead/job/job.h"

enum {
    CONFIRMATION_TIMEOUT_MS = 5000
};

void parking_cancel_confirmation(struct job *job)
{
    link_close(job->parking.confirmation, NULL);
    job->parking.confirmation = NULL;
}

/* Asks the storage whether the newest checkpoint is still whole, and has the job saved again if it
 * is not. A storage that fails or is slow is trusted to have it. Returns false while the lead
 * waits. */
static bool poll_confirmation(struct job *job)
{
    struct parking *parking = &job->parking;
    uint64_t now_ms = job->cluster->now_ms;
    const Wire__Checkpoint *checkpoint = saves_checkpoint(&job->saves);
    if (!checkpoint)
        return true;
    if (!parking->confirmation) {
        struct status ignored;
        Wire__StorageRequest request =
            storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_OPEN, job->name, checkpoint->id);
        request.checks_files = true;
        parking->confirmation = storage_call(&job->cluster->setup.storage, &request, &ignored);
        parking->confirmation_began_ms = now_ms;
        return parking->confirmation == NULL;
    }
    while (link_peek(parking->confirmation))
        link_skip(parking->confirmation);
    if (!link_at_eof(parking->confirmation))
        return now_ms - parking->confirmation_began_ms >= CONFIRMATION_TIMEOUT_MS;
    enum code code = parking->confirmation->status.code;
    if (code == CODE_NOT_FOUND || code == CODE_DATA_LOSS)
        saves_note_damage(job, checkpoint->id);
    return true;
}

/* Any checkpoint of the present state will do for a job with no members, as nobody would notice
 * that the state has a new name. */
static bool is_parked(const struct job *job)
{
    return job_is_saved(job) && (job->saves.is_parked || job->members.count == 0);
}

bool parking_advance(struct job *job)
{
    struct parking *parking = &job->parking;
    /* A save that is under way must end first. Confirming the old checkpoint meanwhile would ask
     * the storage again at every poll. */
    bool needs_confirmation =
        is_parked(job) && !parking->has_fresh_checkpoint && !job->saves.attempt;
    if (needs_confirmation && !poll_confirmation(job))
        return false;
    parking_cancel_confirmation(job);
    parking->wants_save = !is_parked(job) && !parking->gave_up;
    if (parking->wants_save || job->saves.attempt)
        return false;
    parking->gave_up = false;
    return true;
}

void parking_poll(struct job *job)
{
    bool is_draining = job->cluster->drain.count > 0;
    if (!is_draining || !job_is_readable(job))
        job->parking.wants_save = false;
    if (!is_draining) {
        job->parking.has_fresh_checkpoint = false;
        parking_cancel_confirmation(job);
    }
}

void parking_on_save(struct job *job, bool has_parked)
{
    job->parking.has_fresh_checkpoint = job->cluster->drain.count > 0;
    if (has_parked)
        job->parking.wants_save = false;
}

void parking_on_failed_save(struct job *job, const struct status *failure)
{
    struct cluster_drain *drain = &job->cluster->drain;
    if (!job->parking.wants_save || job->cluster->now_ms < drain->deadline_ms ||
        !job_is_readable(job))
        return;
    status_set(&drain->failure, failure->code, "job '%s': %s", job->name, failure->message);
    job->parking.gave_up = true;
}
