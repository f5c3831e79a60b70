/* Opens a job's rounds, and decides them. */
#include "server/lead/job/job.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/bits.h"

enum {
    /* A restarted lead has heard by then from every living trainer, as gRPC tries once a second. It
     * has no other way to know of one that sat the last round out, or joined since. */
    RECALL_MS = 1500
};

/* ---- Opening rounds */

static bool has_returned(const struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->returned)
            return true;
    return false;
}

static bool has_last_members(const struct job *job)
{
    for (size_t i = 0; i < job->last.n_ranks; i++)
        if (job->last.ranks[i] >= job->world_size || !job->members[job->last.ranks[i]])
            return false;
    return job->last.n_ranks > 0;
}

/* Trainers that are started together, or that come back together, arrive one by one. A job that
 * could do with fewer gives the rest a lease's time, so that its first steps are not made
 * short-handed, and waits for as long as it takes for those that it knows to be alive. */
bool job_has_gathered(const struct job *job)
{
    const struct cluster *cluster = job->cluster;
    if (!job_is_quorate(job))
        return false;
    if (job->member_count == job->world_size || members_has_started(job))
        return true;
    uint64_t waited_ms = cluster->now_ms - job->joined_ms;
    return !leases_expect_more(job) &&
           (waited_ms >= cluster->setup.lease_ms ||
            (waited_ms >= RECALL_MS && has_returned(job) && has_last_members(job)));
}

/* A trainer that has been a member is welcomed back even if the other ranks have left, since it may
 * still have weights to pull or edits to store. A restarted lead first gives the others a lease. */
static bool can_admit(const struct job *job, const struct member *member)
{
    const struct cluster *cluster = job->cluster;
    if (!member || member->admitted || !cluster_is_whole(cluster) || job->stored ||
        loading_is_in_place(job))
        return false;
    if (member->session || job_has_gathered(job))
        return true;
    return member->returned && cluster->now_ms - job->joined_ms >= cluster->setup.lease_ms &&
           !leases_expect_more(job);
}

static bool can_admit_any(const struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (can_admit(job, job->members[rank]))
            return true;
    return false;
}

static void join_response(struct job *job, struct member *member)
{
    const struct cluster *cluster = job->cluster;
    const char *gpus[MAX_SHARDS];
    for (size_t shard = 0; shard < cluster->setup.shards; shard++)
        gpus[shard] = cluster->peers[shard].gpu;
    Wire__JoinResponse join_response = WIRE__JOIN_RESPONSE__INIT;
    join_response.session = member->session = cluster_draw(cluster);
    join_response.map = job->map;
    join_response.empty = !job->has_weights;
    join_response.was_absent = member->was_absent;
    join_response.addresses = cluster->addresses;
    join_response.gpus = gpus;
    join_response.n_addresses = join_response.n_gpus = cluster->setup.shards;
    join_response.last = &job->last;
    join_response.progress = (Wire__Progress *)job_progress(job);
    frame_send(member->link, job->round_id, &join_response.base, NULL);
    member->admitted = true;
}

static void announce(const struct job *job)
{
    Wire__Member members[MAX_TRAINERS];
    Wire__Member *list[MAX_TRAINERS];
    Wire__Open open = WIRE__OPEN__INIT;
    open.members = list;
    open.store = job->stores.phase == STORE_OPEN;
    open.storing_rank = open.store ? job->stores.rank : 0;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        const struct member *member = job->members[rank];
        if (!member || !member->admitted)
            continue;
        members[rank] = (Wire__Member)WIRE__MEMBER__INIT;
        members[rank].rank = rank;
        members[rank].session = member->session;
        members[rank].gradient_dtype = (Wire__Dtype)member->dtypes.gradient;
        members[rank].weight_dtype = (Wire__Dtype)member->dtypes.weight;
        members[rank].sitting_out = member->sitting_out;
        members[rank].team = member->team.id;
        members[rank].gpu = member->team.id ? member->gpu : "";
        list[open.n_members++] = &members[rank];
    }
    cluster_broadcast(job->cluster, job->round_id, &open.base);
    for (size_t i = 0; i < open.n_members; i++)
        list[i]->session = 0;
    uint8_t assigned[MAX_TENSORS / 8];
    open.assigned = (ProtobufCBinaryData){bits_bytes(job->model.count), assigned};
    memset(assigned, 0, open.assigned.len);
    for (size_t i = 0; i < job->model.count; i++)
        if (job->counters.arrays[i] & ARRAYS_WEIGHTS)
            bits_add(assigned, i);
    for (size_t i = 0; i < open.n_members; i++)
        frame_send(job->members[list[i]->rank]->link, job->round_id, &open.base, NULL);
}

static void end_tally(struct job *job)
{
    vote_tally_clear(&job->tally);
    tensor_norms_end(job, 0);
    job->waiting_since_ms = 0;
}

/* Gives up the open round, and opens its next attempt for the members that there are now. */
static void retry(struct job *job)
{
    stores_begin_attempt(job);
    job->retries += job->has_weights && job->stores.phase != STORE_OPEN &&
                    (job->discarded || job->tally.request || members_count_requests(job) > 0);
    loading_cancel(job, true, NULL);
    end_tally(job);
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank]) {
            member_drop_request(job->members[rank]);
            job->members[rank]->planned = false;
        }
    job->round_id.attempt++;
    if (cluster_is_whole(job->cluster) && job_has_gathered(job))
        job->departure.code = CODE_OK;
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (can_admit(job, job->members[rank]))
            join_response(job, job->members[rank]);
    if (job->members_changed || job->teams_changed)
        teams_assign(job);
    job->needs_new_attempt = job->members_changed = job->teams_changed = job->discarded = false;
    announce(job);
}

/* ---- Deciding rounds */

/* Nobody can take a missing rank's part, so those who would wait for it are told instead. Returns
 * whether there were any. */
static bool turn_away_requests(struct job *job)
{
    if (job->min_trainers || job_is_quorate(job) || job->departure.code == CODE_OK)
        return false;
    struct status status;
    status_set(&status, CODE_ABORTED,
               "%s. The job keeps step %" PRIu64 "; start its trainers again with resume. If "
               "ranks have different numbers of batches, have each call sit_out after its last",
               job->departure.message, job->round_id.step);
    bool any = false;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (member && member->request && member_request(member)->goal != WIRE__GOAL__GOAL_STORE) {
            members_dismiss(job, member, &status);
            any = true;
        }
    }
    return any;
}

void job_decline(struct job *job, struct member *member, Wire__Goal others, Wire__Error *error)
{
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = WIRE__DECISION__VERDICT__VERDICT_DECLINED;
    decision.goal = others;
    decision.error = error;
    frame_send(member->link, job->round_id, &decision.base, NULL);
    /* A member that is declined with no error may go on to pull the weights. */
    if (!error)
        member->collected = (struct round_id){0};
    job->needs_new_attempt = true;
}

static bool is_working(const struct member *member)
{
    return member && member->admitted && !member->sitting_out;
}

void job_decline_plan(struct job *job, const struct status *reason)
{
    uint64_t calls[MAX_TRAINERS];
    Wire__Error error = error_from_status(reason);
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = WIRE__DECISION__VERDICT__VERDICT_DECLINED;
    decision.error = &error;
    decision.calls = calls;
    decision.n_calls = job->world_size;
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        calls[rank] = is_working(job->members[rank]) ? job->members[rank]->call : 0;
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (is_working(job->members[rank]))
            frame_send(job->members[rank]->link, job->round_id, &decision.base, NULL);
    job->needs_new_attempt = true;
}

/* It changes nothing, but it is an outcome, so that a member who misses it can learn of it. */
static void end_sitting_out(struct job *job)
{
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = WIRE__DECISION__VERDICT__VERDICT_ALL_OUT;
    job_set_outcome(job);
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        if (job->members[rank]) {
            frame_send(job->members[rank]->link, job->round_id, &decision.base, NULL);
            job->members[rank]->sitting_out = false;
        }
    }
    job->needs_new_attempt = job->teams_changed = true;
}

/* Asks the shards to vote on the ballot's plan, if there now is one. A load needs no vote. */
static void send_plan(struct job *job)
{
    const Wire__Ready *ready = vote_tally_plan(&job->tally);
    if (!ready || ready->goal == WIRE__GOAL__GOAL_LOAD)
        return;
    uint8_t selected[MAX_TENSORS / 8];
    Wire__Ready question = vote_tally_question(&job->tally, job->model.count, selected);
    Wire__Plan plan = WIRE__PLAN__INIT;
    plan.ready = &question;
    plan.tensor_norms = tensor_norms_begin(job, ready);
    cluster_broadcast(job->cluster, job->round_id, &plan.base);
    for (uint32_t rank = 0; plan_is_clipped(ready) && rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->team.id)
            frame_send(job->members[rank]->link, job->round_id, &plan.base, NULL);
}

/* Once every member has made a request. */
static void propose(struct job *job)
{
    if (members_lowest(job)->sitting_out) {
        end_sitting_out(job);
    } else if (!answers_pass_on(job) && !comparison_answer(job)) {
        agreement_make_plan(job);
        send_plan(job);
    }
}

static void note_skip(struct job *job, const Wire__Decision *decision)
{
    char text[WAITING_TEXT_BYTES];
    decision_explain_skip(decision, text, sizeof text);
    log_line(&job->cluster->setup.log, LOG_WARNING, "job '%s': step %" PRIu64 " is skipped: %s",
             job->name, job->round_id.step, text);
    job->skipped_steps++;
}

static void answer_requests(struct job *job, const Wire__Decision *decision)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (!member || !member->planned)
            continue;
        frame_send(member->link, job->round_id, &decision->base, NULL);
        member_drop_request(member);
        member->planned = false;
    }
}

static uint32_t count_working(const struct job *job)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        count += job->members[rank] && !job->members[rank]->sitting_out;
    return count;
}

static void record_outcome(struct job *job, const Wire__Ready *plan, const Wire__Decision *decision)
{
    job_set_outcome(job);
    job->last.skipped = decision->verdict == WIRE__DECISION__VERDICT__VERDICT_SKIP;
    job->persistent |= plan->goal == WIRE__GOAL__GOAL_STEP;
    if (plan->goal == WIRE__GOAL__GOAL_STEP)
        job->skipping = job->last.skipped;
    if (job->last.skipped) {
        note_skip(job, decision);
    } else {
        plan_record(plan, &job->model, job->rule, &job->counters);
        job->has_weights = true;
    }
    if (plan_edits(plan))
        saves_note_edit(job);
    job->round_id = round_id_after(job->round_id, plan->goal);
}

/* A reduce and a store are not outcomes, and leave out some members. So the next round is opened by
 * an Open, which all of them get. */
static void end_without_outcome(struct job *job, const Wire__Ready *plan)
{
    if (plan->goal == WIRE__GOAL__GOAL_STORE) {
        plan_record(plan, &job->model, job->rule, &job->counters);
        stores_note_store(job, plan->store);
        saves_note_edit(job);
    }
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank])
            member_drop_request(job->members[rank]);
    job->round_id = round_id_after(job->round_id, plan->goal);
    job->needs_new_attempt = true;
}

/* Keeps the decision until the next, whose votes show that every shard has had this one. */
static bool order(struct job *job, const Wire__Decision *decision)
{
    struct message *copy = message_clone(&decision->base);
    if (!copy)
        return false;
    message_free(job->decision);
    job->decision = copy;
    job->decided = job->round_id;
    job->former_epoch = 0;
    if (decision->goal != WIRE__GOAL__GOAL_REDUCE)
        snapshot_pins_prepare_change(job);
    cluster_broadcast(job->cluster, job->round_id, &decision->base);
    return true;
}

/* Status shows the norm of the whole gradient, not that of a part or of what a clip has left. */
static void note_norm(struct job *job, const Wire__Ready *plan, double norm)
{
    for (size_t i = 0; i < job->model.count; i++)
        if (bits_has(plan->present.data, i) && !job->model.tensors[i]->buffer &&
            (!bits_has(plan->selected.data, i) || plan_scale(plan, i) != 1))
            return;
    job->gradient_norm = norm;
}

/* Asks the shards for the norm's next part, or else answers. The round stays open. */
static void measure(struct job *job)
{
    if (!vote_tally_add_part(&job->tally, job->model.count, count_working(job))) {
        send_plan(job);
        return;
    }
    uint64_t calls[MAX_TRAINERS];
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = WIRE__DECISION__VERDICT__VERDICT_MEASURED;
    decision.goal = WIRE__GOAL__GOAL_MEASURE;
    decision.norm = job->tally.norm;
    decision.calls = calls;
    decision.n_calls = job->world_size;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        const struct member *member = job->members[rank];
        calls[rank] = member && member->planned && member->awaits_norm ? member->call : 0;
    }
    answer_requests(job, &decision);
    note_norm(job, vote_tally_plan(&job->tally), decision.norm);
    end_tally(job);
}

static void decide(struct job *job)
{
    const Wire__Ready *plan = vote_tally_plan(&job->tally);
    if (plan->goal == WIRE__GOAL__GOAL_MEASURE) {
        measure(job);
        return;
    }
    uint32_t ranks[MAX_TRAINERS];
    Wire__Decision decision = vote_tally_decide(&job->tally, ranks);
    if (!order(job, &decision)) {
        job->needs_new_attempt = true;
        return;
    }
    if (decision.goal == WIRE__GOAL__GOAL_STEP &&
        decision.verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY)
        tuning_count_step(job);
    answer_requests(job, &decision);
    if (plan->goal == WIRE__GOAL__GOAL_REDUCE || plan->goal == WIRE__GOAL__GOAL_STORE)
        end_without_outcome(job, plan);
    else
        record_outcome(job, plan, &decision);
    tensor_norms_end(job, count_working(job));
    end_tally(job);
}

/* A member's load is no vote: the loading carries it out, and ends the round. */
static void begin_planned_load(struct job *job)
{
    struct status status;
    if (!loading_from_member(job, &status))
        job_decline_plan(job, &status);
}

static bool advance_members(struct job *job)
{
    if (job->needs_new_attempt)
        retry(job);
    else if (can_admit_any(job))
        job->needs_new_attempt = job->members_changed = true;
    else
        return turn_away_requests(job);
    return true;
}

static bool advance_tally(struct job *job)
{
    const Wire__Ready *plan = vote_tally_plan(&job->tally);
    struct member *storer = plan ? NULL : stores_find_asker(job);
    if (storer && !stores_advance(job, storer))
        return false;
    if (storer)
        send_plan(job);
    else if (job_is_quorate(job) && members_count_requests(job) == job->member_count)
        propose(job);
    else if (plan && plan->goal == WIRE__GOAL__GOAL_LOAD && !job->loading)
        begin_planned_load(job);
    else if (job->tally.refusal.code != CODE_OK)
        members_clear(job, &job->tally.refusal);
    else if (job->tally.votes.count == job->cluster->setup.shards && !saves_pause_job(job))
        decide(job);
    else
        return false;
    return true;
}

bool rounds_advance(struct job *job)
{
    return job->phase == JOB_HELD &&
           (advance_members(job) || (cluster_is_whole(job->cluster) && advance_tally(job)));
}
