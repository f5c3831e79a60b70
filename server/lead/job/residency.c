#include "server/lead/job/residency.h"

#include "common/base/text.h"
#include "server/lead/job/job.h"

#define TO(state) (1U << (state))

/* The states that may follow each state. A restore can make any job resident, and a broken
 * invariant can fail any. */
static const unsigned TRANSITIONS[] = {
    [JOB_EMPTY] = TO(JOB_RESIDENT) | TO(JOB_STORED) | TO(JOB_FAILED) | TO(JOB_LOST),
    [JOB_RESIDENT] = TO(JOB_RESIDENT) | TO(JOB_STORED) | TO(JOB_FAILED) | TO(JOB_LOST),
    [JOB_STORED] = TO(JOB_RESIDENT) | TO(JOB_FAILED) | TO(JOB_LOST),
    [JOB_FAILED] = TO(JOB_RESIDENT) | TO(JOB_STORED) | TO(JOB_FAILED) | TO(JOB_LOST),
    [JOB_LOST] = TO(JOB_RESIDENT) | TO(JOB_FAILED) | TO(JOB_LOST),
};

void residency_set_state(struct job *job, enum job_state state, const struct status *failure)
{
    struct residency *residency = &job->residency;
    residency->made_illegal_transition = !(TRANSITIONS[residency->state] & TO(state));
    residency->state = state;
    if (failure)
        residency->failure = *failure;
    else
        residency->failure.code = CODE_OK;
    if (state == JOB_RESIDENT) {
        residency->loss[0] = '\0';
        residency->reloads = (struct backoff){0};
    }
}

void residency_set_loss(struct job *job, const char *cause)
{
    text_format(job->residency.loss, sizeof job->residency.loss, "%s", cause);
}

void residency_make_persistent(struct job *job)
{
    job->residency.persistent = true;
}

void residency_note_failed_reload(struct job *job)
{
    backoff_fail(&job->residency.reloads, job->cluster->now_ms);
}
