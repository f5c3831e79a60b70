#include "server/core/lead/inquiry.h"

#include "common/model.h"
#include "common/text.h"
#include "server/core/lead/directory.h"
#include "server/core/lead/duty.h"
#include "stepwell/v1/state.pb-c.h"

struct inquiry {
    struct duty duty;
    struct link *errand;
    char retired[MAX_JOB_NAME_BYTES + 1]; /* empty unless it is for a DeleteJob */
    uint64_t step;
    bool deletes; /* the checkpoints that it is answered with */
};

static void answer_delete(struct link *link, const char *job, uint64_t step)
{
    Wire__DeleteJobResponse response = WIRE__DELETE_JOB_RESPONSE__INIT;
    response.job = job;
    response.step = step;
    link_send(link, &response.base, NULL);
}

/* A job that is only in the storage is looked for again when it is next wanted. */
static void note_deletion(struct cluster *cluster, const Wire__Checkpoint *checkpoint)
{
    struct job *job = directory_lookup(cluster, checkpoint->job);
    if (!job)
        return;
    saves_note_deletion(job, checkpoint->id);
    if (job->stored && !job->checkpoint && job->member_count == 0 && !job->loading) {
        struct status reason;
        status_set(&reason, CODE_UNAVAILABLE, "the job's checkpoint was deleted; try again");
        directory_remove(job, &reason);
    }
}

static void note_damage(struct cluster *cluster, const Wire__Checkpoint *checkpoint)
{
    struct job *job = directory_lookup(cluster, checkpoint->job);
    if (job)
        saves_note_damage(job, checkpoint->id);
}

static bool poll_inquiry(struct duty *duty, bool *active)
{
    struct inquiry *inquiry = (struct inquiry *)duty;
    struct link *errand = inquiry->errand;
    const Wire__Frame *frame = link_peek(errand);
    if (frame && link_has_room(duty->link)) {
        if (frame->body_case == WIRE__FRAME__BODY_CHECKPOINT && !*inquiry->retired) {
            link_send(duty->link, &frame->checkpoint->base, NULL);
            if (inquiry->deletes)
                note_deletion(duty->cluster, frame->checkpoint);
            else if (*frame->checkpoint->damage)
                note_damage(duty->cluster, frame->checkpoint);
        }
        link_skip(errand);
        *active = true;
    }
    if (!link_drained(errand))
        return true;
    duty->failure = errand->status;
    if (*inquiry->retired && errand->status.code == CODE_OK)
        answer_delete(duty->link, inquiry->retired, inquiry->step);
    else if (*inquiry->retired)
        status_set(&duty->failure, errand->status.code,
                   "the job is freed, but its checkpoints are not retired: %s; delete it again",
                   errand->status.message);
    return false;
}

static void clear_inquiry(struct duty *duty)
{
    link_close(((struct inquiry *)duty)->errand, NULL);
}

static struct inquiry *inquire(struct cluster *cluster, struct link *link,
                               const Wire__Errand *errand, struct status *status)
{
    static const struct duty_kind kind = {sizeof(struct inquiry), poll_inquiry, clear_inquiry};
    struct inquiry *inquiry = duty_new(cluster, &kind, link, status);
    if (inquiry)
        inquiry->errand = storage_run(&cluster->setup.storage, errand, &inquiry->duty.failure);
    return inquiry;
}

bool inquiry_list(struct cluster *cluster, struct link *link, Wire__Errand__Kind kind,
                  struct status *status)
{
    const Wire__CheckpointsRequest *request = link_peek(link);
    Wire__Errand errand = errand_of(kind, request->job, request->id);
    return (!*request->job || name_check("job", request->job, MAX_JOB_NAME_BYTES, status)) &&
           inquire(cluster, link, &errand, status);
}

bool inquiry_retire(struct cluster *cluster, struct link *link, const char *job, uint64_t step,
                    struct status *status)
{
    if (!cluster->setup.storage.call) {
        answer_delete(link, job, step);
        link_close(link, NULL);
        return true;
    }
    Wire__Errand errand = errand_of(WIRE__ERRAND__KIND__KIND_RETIRE, job, 0);
    struct inquiry *inquiry = inquire(cluster, link, &errand, status);
    if (inquiry) {
        text_format(inquiry->retired, sizeof inquiry->retired, "%s", job);
        inquiry->step = step;
    }
    return inquiry != NULL;
}

bool inquiry_delete(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__DeleteCheckpointsRequest *request = link_peek(link);
    Wire__Errand errand = errand_of(WIRE__ERRAND__KIND__KIND_DELETE, request->job, request->id);
    errand.history = request->history;
    if (!name_check("job", request->job, MAX_JOB_NAME_BYTES, status))
        return false;
    struct inquiry *inquiry = inquire(cluster, link, &errand, status);
    if (inquiry)
        inquiry->deletes = true;
    return inquiry != NULL;
}
