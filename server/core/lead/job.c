/* A job's life on the lead: making it on the shards, then opening and deciding its rounds. */
#include "server/core/lead/job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/bits.h"
#include "common/map.h"
#include "common/text.h"

static bool fill(struct job *job, const Wire__Join *join, struct status *status)
{
    const struct lead_setup *setup = &job->cluster->setup;
    text_format(job->name, sizeof job->name, "%s", join->job);
    job->stamp.epoch = setup->entropy.next(setup->entropy.context);
    job->rule = rule_find(join->rule, status);
    if (!job->rule || !model_load(&job->model, join->tensors, join->n_tensors, status))
        return false;
    job->map = map_make(&job->model, join->trained.data, setup->shards);
    job->tallies = calloc(job->model.count, sizeof *job->tallies);
    job->shard_bytes = calloc(setup->shards, sizeof *job->shard_bytes);
    return (job->map && job->tallies && job->shard_bytes) || fail_memory(status);
}

struct job *job_new(struct cluster *cluster, const Wire__Join *join, struct status *status)
{
    struct job *job = calloc(1, sizeof *job);
    if (!job) {
        status_set_memory(status);
        return NULL;
    }
    job->cluster = cluster;
    if (fill(job, join, status))
        return job;
    job_free(job, status);
    return NULL;
}

static void disband(struct job *job, const struct status *reason)
{
    roster_clear(job, reason);
    ballot_clear(&job->ballot);
    if (job->phase == JOB_CREATING || job->phase == JOB_HELD)
        cluster_broadcast(job->cluster, job->stamp, &((Wire__Drop)WIRE__DROP__INIT).base);
}

void job_free(struct job *job, const struct status *reason)
{
    disband(job, reason);
    free(job->shard_bytes);
    free(job->tallies);
    free(job->map);
    model_free(&job->model);
    free(job);
}

void job_fail(struct job *job, const char *cause)
{
    if (job->phase == JOB_GATHERING || job->phase == JOB_FAILED)
        return;
    status_set(&job->failure, CODE_DATA_LOSS,
               "the job lost its state at step %" PRIu64
               ": %s; run `stepwell delete` on it, and start again",
               job->stamp.step, cause);
    if (job->member_count == 0)
        cluster_report(job->cluster, job->name, "%s", job->failure.message);
    disband(job, &job->failure);
    job->phase = JOB_FAILED;
    memset(job->shard_bytes, 0, job->cluster->setup.shards * sizeof *job->shard_bytes);
}

/* ---- Hearing shards */

static bool hear_created(struct job *job, uint32_t shard, const Wire__Frame *frame,
                         struct status *status)
{
    if (job->phase != JOB_CREATING || !roll_add(&job->created, shard))
        return fail_unexpected(status, frame, "unasked");
    job->shard_bytes[shard] = frame->created->bytes;
    if (frame->created->error) {
        struct status refusal;
        status_from_shard(&refusal, shard, frame->created->error);
        disband(job, &refusal);
        job->phase = JOB_FAILED;
        job->failure = refusal;
    } else if (job->created.count == job->cluster->setup.shards) {
        job->phase = JOB_HELD;
        job->unsettled = true;
    }
    return true;
}

static void hear_complaint(struct job *job, uint32_t shard, const Wire__Complaint *complaint)
{
    struct status status;
    status_from_shard(&status, shard, complaint->error);
    struct member *member = roster_find(job, complaint->member);
    if (member)
        roster_remove(job, member, &status);
    else if (!complaint->member)
        job_fail(job, status.message);
}

bool job_hear_shard(struct job *job, uint32_t shard, const Wire__Frame *frame,
                    struct status *status)
{
    if (job->phase == JOB_FAILED)
        return true;
    if (frame->body_case == WIRE__FRAME__BODY_CREATED)
        return hear_created(job, shard, frame, status);
    if (frame->body_case == WIRE__FRAME__BODY_COMPLAINT) {
        if (!frame->complaint->error)
            return fail_unexpected(status, frame, "with no error");
        hear_complaint(job, shard, frame->complaint);
        return true;
    }
    job->shard_bytes[shard] = frame->vote->bytes;
    return stamp_compare(frame_stamp(frame), job->stamp) < 0 ||
           ballot_add_vote(&job->ballot, shard, frame->vote, status);
}

/* ---- Opening rounds */

static bool has_members(const struct job *job, bool welcomed)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->welcomed == welcomed)
            return true;
    return false;
}

/* Trainers that are started together arrive one by one. A job that could do with fewer gives the
 * rest a lease's time, so that its first steps are not made short-handed. */
bool job_can_welcome(const struct job *job)
{
    const struct cluster *cluster = job->cluster;
    return job_is_quorate(job) && (job->member_count == job->world_size || has_members(job, true) ||
                                   cluster->now_ms - job->joined_ms >= cluster->setup.lease_ms);
}

static void create(struct job *job)
{
    Wire__Create create = WIRE__CREATE__INIT;
    create.job = job->name;
    create.rule = job->rule->name;
    create.tensors = job->model.tensors;
    create.n_tensors = job->model.count;
    create.map = job->map;
    cluster_broadcast(job->cluster, job->stamp, &create.base);
    job->phase = JOB_CREATING;
}

static void welcome(const struct job *job, struct member *member)
{
    const char *addresses[MAX_SHARDS];
    const char *gpus[MAX_SHARDS];
    Wire__Welcome welcome = WIRE__WELCOME__INIT;
    welcome.member = member->id;
    welcome.map = job->map;
    welcome.empty = !job->has_weights;
    welcome.assigned =
        (ProtobufCBinaryData){bits_bytes(job->model.count), (uint8_t *)job->assigned};
    welcome.addresses = addresses;
    welcome.gpus = gpus;
    welcome.n_addresses = welcome.n_gpus = job->cluster->setup.shards;
    for (size_t shard = 0; shard < welcome.n_addresses; shard++) {
        addresses[shard] = shard == 0 ? "" : job->cluster->followers[shard].address;
        gpus[shard] = job->cluster->followers[shard].gpu;
    }
    frame_send(member->link, job->stamp, &welcome.base, NULL);
    member->welcomed = true;
}

static void announce(const struct job *job)
{
    Wire__Member members[MAX_TRAINERS];
    Wire__Member *list[MAX_TRAINERS];
    Wire__Open open = WIRE__OPEN__INIT;
    open.members = list;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        const struct member *member = job->members[rank];
        if (!member || !member->welcomed)
            continue;
        members[rank] = (Wire__Member)WIRE__MEMBER__INIT;
        members[rank].rank = rank;
        members[rank].id = member->id;
        members[rank].gradient_dtype = (Wire__Dtype)member->dtypes.gradient;
        members[rank].weight_dtype = (Wire__Dtype)member->dtypes.weight;
        members[rank].team = member->team.id;
        members[rank].gpu = member->team.id ? member->gpu : "";
        list[open.n_members++] = &members[rank];
    }
    cluster_broadcast(job->cluster, job->stamp, &open.base);
    for (size_t i = 0; i < open.n_members; i++)
        list[i]->id = 0;
    for (size_t i = 0; i < open.n_members; i++)
        frame_send(job->members[list[i]->rank]->link, job->stamp, &open.base, NULL);
}

static void drop_request(struct member *member)
{
    message_free(member->request);
    member->request = NULL;
}

static void end_ballot(struct job *job)
{
    ballot_clear(&job->ballot);
    job->waiting_since_ms = 0;
}

/* Gives up the open round, and opens its next attempt for the members that there are now. */
static void retry(struct job *job)
{
    end_ballot(job);
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank])
            drop_request(job->members[rank]);
    job->stamp.attempt++;
    if (job_can_welcome(job)) {
        job->departure.code = CODE_OK;
        for (uint32_t rank = 0; rank < job->world_size; rank++)
            if (job->members[rank] && !job->members[rank]->welcomed)
                welcome(job, job->members[rank]);
    }
    if (job->roster_changed || job->teams_changed)
        teams_assign(job);
    job->unsettled = job->roster_changed = job->teams_changed = false;
    announce(job);
}

/* ---- Deciding rounds */

static const Wire__Ready *request_of(const struct member *member)
{
    return message_frame(member->request)->ready;
}

static uint32_t count_requests(const struct job *job)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        count += job->members[rank] && job->members[rank]->request;
    return count;
}

/* Nobody can take a missing rank's part, so those who would wait for it are told instead. */
static void turn_away_requests(struct job *job)
{
    struct status status;
    status_set(&status, CODE_ABORTED,
               "%s. The job keeps step %" PRIu64 "; start its trainers again with resume",
               job->departure.message, job->stamp.step);
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->request)
            roster_dismiss(job, job->members[rank], &status);
}

/* The oldest member, unless another has a clip to catch up on. */
static struct member *find_proposer(const struct job *job)
{
    struct member *proposer = roster_oldest(job);
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] &&
            plan_is_past(request_of(proposer), request_of(job->members[rank])))
            proposer = job->members[rank];
    return proposer;
}

/* One member's request becomes the plan, if all the others agree with it. */
static void propose(struct job *job)
{
    struct member *proposer = find_proposer(job);
    Wire__Ready *ready = message_frame(proposer->request)->ready;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        struct status status;
        if (!member)
            continue;
        if (plan_is_past(request_of(member), ready) ||
            plan_compare(request_of(member), rank, ready, proposer->rank, &job->model, job->rule,
                         &status))
            bits_add_all(ready->present.data, request_of(member)->present.data, job->model.count);
        else
            roster_remove(job, member, &status);
    }
    if (job->unsettled)
        return;
    job->ballot.request = proposer->request;
    proposer->request = NULL;
    Wire__Plan plan = WIRE__PLAN__INIT;
    plan.ready = ready;
    cluster_broadcast(job->cluster, job->stamp, &plan.base);
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->team.id)
            frame_send(job->members[rank]->link, job->stamp, &plan.base, NULL);
}

static void note_skip(struct job *job, const Wire__Decision *decision)
{
    char text[WAITING_TEXT_BYTES];
    decision_explain_skip(decision, text, sizeof text);
    log_line(&job->cluster->setup.log, LOG_WARNING, "job '%s': step %" PRIu64 " is skipped: %s",
             job->name, job->stamp.step, text);
    job->skipped_steps++;
}

static void answer_requests(struct job *job, const Wire__Decision *decision)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (!member ||
            (member->request && plan_is_past(request_of(member), ballot_plan(&job->ballot))))
            continue;
        frame_send(member->link, job->stamp, &decision->base, NULL);
        drop_request(member);
    }
}

static void decide(struct job *job)
{
    uint32_t ranks[MAX_TRAINERS];
    const Wire__Ready *plan = ballot_plan(&job->ballot);
    Wire__Decision decision = ballot_decide(&job->ballot, job->member_count, ranks);
    bool final = decision.verdict != WIRE__DECISION__VERDICT__VERDICT_MEASURED;
    if (final)
        cluster_broadcast(job->cluster, job->stamp, &decision.base);
    answer_requests(job, &decision);
    if (decision.verdict == WIRE__DECISION__VERDICT__VERDICT_SKIP) {
        note_skip(job, &decision);
    } else if (final) {
        plan_record(plan, &job->model, job->rule, job->tallies);
        job->has_weights = true;
        bits_add_all(job->assigned, plan->present.data, job->model.count);
    }
    if (final)
        job->stamp = stamp_after(job->stamp, plan->goal);
    end_ballot(job);
}

static bool advance(struct job *job)
{
    uint32_t shards = job->cluster->setup.shards;
    if (job->phase == JOB_GATHERING && job_can_welcome(job) && job->cluster->enlisted == shards)
        create(job);
    else if (job->phase == JOB_HELD && job->unsettled)
        retry(job);
    else if (job->phase == JOB_HELD && has_members(job, false) && job_can_welcome(job))
        job->unsettled = job->roster_changed = true;
    else if (!job_is_quorate(job) && !job->min_trainers && count_requests(job) > 0)
        turn_away_requests(job);
    else if (job_is_quorate(job) && count_requests(job) == job->member_count)
        propose(job);
    else if (job->ballot.refusal.code != CODE_OK)
        roster_clear(job, &job->ballot.refusal);
    else if (job->ballot.votes.count == shards)
        decide(job);
    else
        return false;
    return true;
}

bool job_poll(struct job *job)
{
    bool active = roster_poll(job);
    while (advance(job))
        active = true;
    job_warn_of_waiting(job);
    return active;
}
