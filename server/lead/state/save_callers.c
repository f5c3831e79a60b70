#include "server/lead/state/save_callers.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/model/record.h"
#include "server/lead/job/job.h"

enum {
    MAX_SAVE_CALLERS = MAX_TRAINERS,
    /* A call fails after this many failed attempts, though the lead goes on trying. */
    MAX_FAILURES = 3,
};

struct save_caller {
    LIST_ENTRY(save_caller) entry;
    struct link *link;
    bool served;
    unsigned failures;
    bool is_restore;
    Wire__RestoreResponse restore_response;
};

static const Wire__Progress *progress_of(const struct save_caller *caller)
{
    if (caller->is_restore)
        return NULL;
    const Wire__SaveCheckpointRequest *request = link_peek(caller->link);
    return request->progress;
}

static struct save_caller *add(struct job *job, struct link *link, struct status *status)
{
    if (job->save_callers.count == MAX_SAVE_CALLERS) {
        status_set(status, CODE_EXHAUSTED,
                   "%d calls are waiting for a checkpoint already; try again", MAX_SAVE_CALLERS);
        return NULL;
    }
    struct save_caller *caller = calloc(1, sizeof *caller);
    if (!caller) {
        status_set_memory(status);
        return NULL;
    }
    caller->link = link;
    LIST_INSERT_HEAD(&job->save_callers.list, caller, entry);
    job->save_callers.count++;
    return caller;
}

bool save_callers_add(struct job *job, struct link *link, struct status *status)
{
    /* Progress from another epoch describes a state that the job has left. */
    Wire__SaveCheckpointRequest *request = (Wire__SaveCheckpointRequest *)link->waiting->body;
    if (request->epoch && request->epoch != job->round.id.epoch)
        request->progress = NULL;
    if (!storage_check(&job->cluster->setup.storage, status) ||
        !progress_check(request->progress, status) || !job_check_readable(job, status))
        return false;
    return add(job, link, status) != NULL;
}

void save_callers_add_restore(struct job *job, struct link *link, uint64_t checkpoint_id)
{
    Wire__RestoreResponse response = WIRE__RESTORE_RESPONSE__INIT;
    response.job = job->name;
    response.step = job_step(job);
    response.checkpoint = checkpoint_id;
    struct status ignored;
    struct save_caller *caller = job->schedule.owed ? add(job, link, &ignored) : NULL;
    if (!caller) {
        link_send(link, &response.base, NULL);
        link_close(link, NULL);
        return;
    }
    caller->is_restore = true;
    caller->restore_response = response;
}

void save_callers_serve(struct job *job, bool can_record_progress)
{
    struct save_caller *caller;
    LIST_FOREACH (caller, &job->save_callers.list, entry)
        if (can_record_progress || !progress_of(caller))
            caller->served = true;
}

const Wire__Progress *save_callers_progress(const struct job *job, uint64_t step)
{
    const Wire__Progress *earliest = NULL;
    const struct save_caller *caller;
    LIST_FOREACH (caller, &job->save_callers.list, entry) {
        const Wire__Progress *progress = caller->served ? progress_of(caller) : NULL;
        if (progress && (progress->step == 0 || progress->step == step))
            earliest = progress;
    }
    return earliest;
}

/* Ends a call with either a checkpoint or a failure, and frees the caller. */
static void answer(struct job *job, struct save_caller *caller, const Wire__Checkpoint *checkpoint,
                   const struct status *failure)
{
    if (caller->is_restore) {
        /* The restore stands even if its save has failed, so the call succeeds and says that. */
        char cause[STATUS_MESSAGE_BYTES];
        text_escape(cause, sizeof cause, failure ? failure->message : "");
        caller->restore_response.save_failure = cause;
        link_send(caller->link, &caller->restore_response.base, NULL);
        link_close(caller->link, NULL);
    } else {
        if (checkpoint)
            link_send(caller->link, &checkpoint->base, NULL);
        link_close(caller->link, failure);
    }
    LIST_REMOVE(caller, entry);
    job->save_callers.count--;
    free(caller);
}

void save_callers_on_success(struct job *job, const Wire__Checkpoint *checkpoint)
{
    struct save_caller *next;
    for (struct save_caller *caller = LIST_FIRST(&job->save_callers.list); caller; caller = next) {
        next = LIST_NEXT(caller, entry);
        if (caller->served)
            answer(job, caller, checkpoint, NULL);
    }
}

void save_callers_on_failure(struct job *job, const struct status *failure, bool is_final)
{
    struct save_caller *next;
    for (struct save_caller *caller = LIST_FIRST(&job->save_callers.list); caller; caller = next) {
        next = LIST_NEXT(caller, entry);
        if (!caller->served)
            continue;
        caller->served = false;
        caller->failures++;
        if (is_final || caller->failures == MAX_FAILURES)
            answer(job, caller, NULL, failure);
    }
}

void save_callers_retry(struct job *job)
{
    struct save_caller *caller;
    LIST_FOREACH (caller, &job->save_callers.list, entry)
        caller->served = false;
}

void save_callers_end(struct job *job, const struct status *reason)
{
    save_callers_serve(job, true);
    save_callers_on_failure(job, reason, true);
}
