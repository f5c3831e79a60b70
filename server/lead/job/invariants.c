#include "server/lead/job/invariants.h"

/* Each find_broken_*() returns the invariant that is broken, or NULL. */

static const char *find_broken_in_residency(const struct job *job)
{
    const struct residency *residency = &job->residency;
    if (residency->made_illegal_transition)
        return "a job's state changes only by the listed transitions";
    if (job_state_is_failure(residency->state) != (residency->failure.code != CODE_OK))
        return "a job has a failure to report if and only if it has failed";
    if (job_is_resident(job) && job->partitions.phase != PARTITIONS_READY)
        return "a resident job has a partition on every shard";
    if (job_is_stored(job) && !job->cluster->setup.storage.call)
        return "only a cluster with a storage has stored jobs";
    if (job_has_failed(job) && job->partitions.phase != PARTITIONS_NONE)
        return "a failed job has no partitions";
    if (loading_is_in_place(job->loading) && job_is_resident(job))
        return "a load in place overwrites no state";
    return NULL;
}

static const char *find_broken_in_members(const struct job *job)
{
    const struct members *members = &job->members;
    if (members->made_illegal_transition)
        return "a member's state changes only by the listed transitions";
    bool can_have_sessions = job->partitions.phase == PARTITIONS_READY &&
                             (job_is_resident(job) || job->residency.state == JOB_EMPTY) &&
                             !loading_is_in_place(job->loading);
    uint32_t count = 0;
    FOR_EACH_MEMBER (member, job) {
        count++;
        if (member->rank >= members->world_size || members->by_rank[member->rank] != member)
            return "a member is listed under its own rank";
        if ((member->session == 0) != (member->state == MEMBER_JOINING))
            return "a member has a session id once it has been admitted";
        if (member_is_admitted(member) && !can_have_sessions)
            return "members are admitted only to partitions that hold the job's state or await it";
        if (member->state == MEMBER_JOINING && member->may_be_closing)
            return "a new member waits only for members that have been admitted";
        if (member->state == MEMBER_COMPUTING && member->request)
            return "a member that is computing has no request";
        if (member->state == MEMBER_WAITING && !member->request)
            return "a member that is waiting has a request";
        if (member->state == MEMBER_PLANNED && !job_plan(job) && !job->round.attempt_reasons)
            return "a planned request belongs to a plan";
    }
    if (count != members->count)
        return "the count of members is that of the table";
    return NULL;
}

static const char *find_broken_in_round(const struct job *job)
{
    const struct job_round *round = &job->round;
    if (job_plan(job) && job->partitions.phase != PARTITIONS_READY)
        return "a plan is for partitions that are ready";
    if (!job_plan(job) && round->tally.votes.count > 0)
        return "a vote is on a plan";
    if (round->last_decision && round_id_compare(round->last_decision_id, round->id) >= 0)
        return "the open round comes after the last decided one";
    return NULL;
}

static const char *find_broken_in_sampling(const struct job *job)
{
    const Wire__Assignment *assignment = message_assignment(job->sampling.assignment);
    if (assignment && !(assignment->cursor && assignment->cursor->order))
        return "an assignment has a cursor";
    return NULL;
}

static const char *find_broken_in_pins(const struct job *job)
{
    const struct snapshot_pin *pin;
    LIST_FOREACH (pin, &job->pins.list, entry) {
        if (!pin->ticket)
            continue;
        if (!job_is_resident(job))
            return "a snapshot is of a resident job";
        if (pin->ticket != job->pins.live && pin->ticket != job->pins.kept)
            return "a granted pin is on a snapshot that the shards have";
    }
    return NULL;
}

static const char *find_broken_in_job(const struct job *job)
{
    const char *broken = find_broken_in_residency(job);
    if (!broken)
        broken = find_broken_in_members(job);
    if (!broken)
        broken = find_broken_in_round(job);
    if (!broken)
        broken = find_broken_in_sampling(job);
    if (!broken)
        broken = find_broken_in_pins(job);
    return broken;
}

/* These hold from when a plan is sent until it is decided. */
static const char *find_broken_in_plan(const struct job *job)
{
    const Wire__Ready *plan = job_plan(job);
    if (!plan)
        return "a vote is on a plan";
    if (job->round.attempt_reasons)
        return "an attempt that has been given up is neither voted on nor decided";
    if (!cluster_is_whole(job->cluster))
        return "no job changes while a shard is away";
    if (!job_is_resident(job) && plan->goal != WIRE__GOAL__GOAL_ASSIGN)
        return "a job with no weights can only be assigned some";
    bool is_store = plan->goal == WIRE__GOAL__GOAL_STORE;
    if (is_store != (job->stores.phase == STORE_OPEN))
        return "a store is planned in an attempt that was opened for it, and nothing else is";
    if (is_store)
        return NULL;
    if (!job_has_quorum(job))
        return "a round has a quorum of members";
    if (!(job->round.tally.weights.divisor > 0))
        return "the divisor of the mean gradient is positive";
    if (plan->goal == WIRE__GOAL__GOAL_STEP && job->sampling.assignment && !job->sampling.planned)
        return "a step of a job that has a cursor leaves it with one";
    FOR_EACH_MEMBER (member, job) {
        if (member->is_early)
            return "no round is planned before the job has gathered";
        if (member->state != MEMBER_WAITING && member->state != MEMBER_PLANNED)
            return "a plan has a request from every member";
        if (plan->goal == WIRE__GOAL__GOAL_STEP && member->state != MEMBER_PLANNED)
            return "a step leaves no member out";
    }
    return NULL;
}

static const char *find_broken_in_votes(const struct job *job)
{
    const struct vote_tally *tally = &job->round.tally;
    for (uint32_t shard = 0; shard < job->cluster->setup.shards; shard++)
        if (!shard_set_has(&tally->votes, shard))
            return "a decision has every shard's vote";
    if (tally->refusal.code != CODE_OK)
        return "no shard has refused a plan that is decided";
    return NULL;
}

static bool report(const char *broken, struct status *status)
{
    return broken ? fail_invariant(status, broken) : true;
}

bool invariants_check_job(const struct job *job, struct status *status)
{
    return report(find_broken_in_job(job), status);
}

bool invariants_check_plan(const struct job *job, struct status *status)
{
    return invariants_check_job(job, status) && report(find_broken_in_plan(job), status);
}

bool invariants_check_decision(const struct job *job, struct status *status)
{
    return invariants_check_plan(job, status) && report(find_broken_in_votes(job), status);
}
