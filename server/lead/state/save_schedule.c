#include "server/lead/state/save_schedule.h"

#include "server/lead/job/job.h"

enum {
    /* A checkpoint that is due gives the trainers this long to set their progress, which may follow
     * a validation. The first applies to trainers that have never set any. */
    FIRST_PROGRESS_TIMEOUT_MS = 1000,
    PROGRESS_TIMEOUT_MS = 600000,
};

void save_schedule_restart(struct job *job, uint64_t step, bool was_periodic)
{
    struct save_schedule *schedule = &job->schedule;
    schedule->step = step;
    schedule->time_ms = job->cluster->now_ms;
    schedule->due_ms = 0;
    schedule->owed = false;
    schedule->was_periodic = was_periodic;
}

void save_schedule_owe(struct job *job)
{
    job->schedule.owed = true;
}

void save_schedule_note_members(struct job *job)
{
    if (job->members.count > 0)
        job->schedule.had_trainers = true;
}

void save_schedule_note_edit(struct job *job, bool will_be_saved)
{
    struct save_schedule *schedule = &job->schedule;
    schedule->edits_until_step = job_step(job) + 2;
    /* The periodic checkpoint of this step was taken too soon to have the edit. */
    if (schedule->was_periodic && schedule->step == job_step(job) && !will_be_saved)
        schedule->owed = true;
}

void save_schedule_note_deletion(struct job *job)
{
    job->schedule.time_ms = job->cluster->now_ms;
    job->schedule.had_trainers = false;
}

bool save_schedule_is_due(const struct job *job)
{
    const struct save_schedule *schedule = &job->schedule;
    uint64_t every_steps = job->cluster->setup.save_every_steps;
    uint64_t every_ms = job->cluster->setup.save_every_ms;
    if (!job_is_readable(job))
        return false;
    if (schedule->owed)
        return true;
    if (every_steps && job_step(job) / every_steps != schedule->step / every_steps)
        return true;
    if (!job->residency.persistent || job_is_saved(job))
        return false;
    if (schedule->had_trainers && job->members.count == 0 && (every_steps || every_ms))
        return true;
    return every_ms && job->cluster->now_ms - schedule->time_ms >= every_ms;
}

/* Trainers set their progress after a step, and may edit weights then, as a clamp or a moving
 * average does. So the step's checkpoint waits for those, but at the longest until the next step is
 * planned. */
bool save_schedule_poll(struct job *job)
{
    struct save_schedule *schedule = &job->schedule;
    uint64_t now_ms = job->cluster->now_ms;
    if (!save_schedule_is_due(job))
        return false;
    /* The trainers can set nothing before their step has returned. */
    if (!schedule->due_ms || partitions_are_applying(job))
        schedule->due_ms = now_ms;
    const Wire__Ready *plan = job_plan(job);
    if ((plan && plan->goal == WIRE__GOAL__GOAL_STEP) || job->members.count == 0)
        return true;

    const Wire__Progress *progress = job_progress(job);
    bool expects_edits = job_step(job) < schedule->edits_until_step;
    uint64_t timeout_ms =
        progress || expects_edits ? PROGRESS_TIMEOUT_MS : FIRST_PROGRESS_TIMEOUT_MS;
    if (now_ms - schedule->due_ms >= timeout_ms)
        return true;
    bool has_final_progress = progress && progress->step == job_step(job) &&
                              job->metadata.progress_rank == members_lowest(job)->rank;
    return has_final_progress && !expects_edits;
}
