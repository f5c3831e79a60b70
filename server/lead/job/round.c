#include "server/lead/job/round.h"

#include "server/lead/job/job.h"

void job_round_free(struct job_round *round)
{
    vote_tally_clear(&round->tally);
    message_free(round->last_decision);
}

void job_round_request_attempt(struct job *job, enum attempt_reason reason)
{
    job->round.attempt_reasons |= reason;
}

unsigned job_round_next_attempt(struct job *job, bool is_retry)
{
    struct job_round *round = &job->round;
    unsigned reasons = round->attempt_reasons;
    round->attempt_reasons = 0;
    round->id.attempt++;
    round->retries += is_retry;
    vote_tally_clear(&round->tally);
    return reasons;
}

bool job_round_keep_decision(struct job *job, const Wire__Decision *decision)
{
    struct job_round *round = &job->round;
    struct message *copy = message_clone(&decision->base);
    if (!copy)
        return false;
    message_free(round->last_decision);
    round->last_decision = copy;
    round->last_decision_id = round->id;
    round->former_epoch = 0;
    return true;
}

void job_round_move_past(struct job *job, Wire__Goal goal)
{
    job->round.id = round_id_after(job->round.id, goal);
}

void job_round_draw_epoch(struct job *job)
{
    job->round.id.epoch = cluster_random_id(job->cluster);
    job->round.former_epoch = 0;
}

void job_round_start_epoch(struct job *job, struct round_id first)
{
    job->round.former_epoch = job->round.id.epoch;
    job->round.id = first;
}

void job_round_set_step(struct job *job, uint64_t step)
{
    job->round.id.step = step;
}
