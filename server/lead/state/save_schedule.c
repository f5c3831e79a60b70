#include "server/lead/state/save_schedule.h"

#include "server/lead/job/job.h"

enum {
    /* A checkpoint that is due gives trainers this long to say their progress, which may follow a
     * validation. */
    FIRST_PROGRESS_TIMEOUT_MS = 1000,
    PROGRESS_TIMEOUT_MS = 600000,
};

void schedule_restart(struct job *job)
{
    struct save_schedule *schedule = &job->schedule;
    schedule->step = job->round_id.step;
    schedule->time_ms = job->cluster->now_ms;
    schedule->due_ms = 0;
    schedule->owed = schedule->was_periodic = false;
}

bool schedule_is_due(const struct job *job)
{
    const struct lead_setup *setup = &job->cluster->setup;
    const struct save_schedule *schedule = &job->schedule;
    uint64_t steps = setup->save_every_steps;
    if (!job_is_readable(job))
        return false;
    if (schedule->owed || (steps && job->round_id.step / steps != schedule->step / steps))
        return true;
    if (!job->persistent || saves_is_current(job))
        return false;
    bool trainers_left = schedule->had_trainers && job->member_count == 0;
    return (trainers_left && (steps || setup->save_every_ms)) ||
           (setup->save_every_ms &&
            job->cluster->now_ms - schedule->time_ms >= setup->save_every_ms);
}

/* Trainers say their progress after a step, and may edit weights then, as a clamp or a moving
 * average does. So its checkpoint waits for that, at the longest until the next step is planned. */
bool schedule_poll(struct job *job)
{
    struct save_schedule *schedule = &job->schedule;
    uint64_t now_ms = job->cluster->now_ms;
    if (!schedule_is_due(job))
        return false;
    if (!schedule->due_ms)
        schedule->due_ms = now_ms;
    const Wire__Ready *plan = vote_tally_plan(&job->tally);
    if ((plan && plan->goal == WIRE__GOAL__GOAL_STEP) || job->member_count == 0)
        return true;
    bool expects_edits = job->round_id.step < schedule->edits_until;
    uint64_t timeout_ms =
        job->progress || expects_edits ? PROGRESS_TIMEOUT_MS : FIRST_PROGRESS_TIMEOUT_MS;
    if (now_ms - schedule->due_ms >= timeout_ms)
        return true;
    return !expects_edits && job->progress && job_progress(job)->step == job->round_id.step &&
           job->progress_rank == members_lowest(job)->rank;
}
