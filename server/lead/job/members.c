/* Who is in a job: joining, leaving, and what members say on their control links. */
#include "server/lead/job/job.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/bits.h"
#include "common/base/text.h"
#include "common/model/record.h"

static struct wire_dtypes dtypes_of(const Wire__Join *join)
{
    return (struct wire_dtypes){(enum dtype)join->gradient_dtype, (enum dtype)join->weight_dtype};
}

bool join_check(const struct cluster *cluster, const Wire__Join *join, struct status *status)
{
    if (!protocol_check(join->protocol, status) ||
        !name_check("job", join->job, MAX_JOB_NAME_BYTES, status) ||
        !rank_check(join->rank, join->world_size, join->min_trainers, status) ||
        !wire_dtypes_check(dtypes_of(join), status))
        return false;
    if (join->anonymous && !cluster->setup.final)
        return fail(status, CODE_INVALID,
                    "min_trainers lets a trainer join a job that is running, so on a cluster that "
                    "others may share, a run with no job name could take over another's; give it a "
                    "job (or STEPWELL_JOB), or set resume (or STEPWELL_RESUME)");
    if (join->trained.len != bits_bytes(join->n_tensors))
        return fail(status, CODE_INVALID,
                    "the set of trained tensors has %zu bytes; send %zu for %zu tensors",
                    join->trained.len, bits_bytes(join->n_tensors), join->n_tensors);
    return true;
}

bool member_is_senior(const struct member *member, const struct member *other)
{
    if (member->standing != other->standing)
        return member->standing > other->standing;
    return member->arrival < other->arrival;
}

static struct member *find_first(const struct job *job, bool by_seniority)
{
    struct member *first = NULL;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (!member || (first && member->sitting_out && !first->sitting_out))
            continue;
        if (!first || first->sitting_out != member->sitting_out ||
            (by_seniority && member_is_senior(member, first)))
            first = member;
    }
    return first;
}

struct member *members_oldest(const struct job *job)
{
    return find_first(job, true);
}

struct member *members_lowest(const struct job *job)
{
    return find_first(job, false);
}

uint32_t members_count_requests(const struct job *job)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        count += job->members[rank] && job->members[rank]->request;
    return count;
}

bool members_counts(const struct job *job, const struct member *member)
{
    return !member->sitting_out && member->standing == members_oldest(job)->standing;
}

bool members_any_admitted(const struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->admitted)
            return true;
    return false;
}

bool members_has_started(const struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->session)
            return true;
    return false;
}

struct member *members_find(const struct job *job, uint64_t id)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->id == id)
            return job->members[rank];
    return NULL;
}

void members_dismiss(struct job *job, struct member *member, const struct status *status)
{
    job->members[member->rank] = NULL;
    job->member_count--;
    job->needs_new_attempt = job->members_changed = true;
    if (job->member_count == 0)
        job->departure.code = CODE_OK;
    link_close(member->link, status);
    link_close(member->renewals, NULL);
    message_free(member->paths);
    message_free(member->request);
    free(member);
}

void members_remove(struct job *job, struct member *member, const struct status *status)
{
    struct status departure;
    if (status->code == CODE_OK) {
        status_set(&departure, CODE_ABORTED, "rank %u (%s) has left", member->rank,
                   member->process);
        log_line(&job->cluster->setup.log, LOG_INFO, "job '%s': %s at step %" PRIu64, job->name,
                 departure.message, job->round_id.step);
    } else {
        status_set(&departure, CODE_ABORTED, "rank %u (%s) is gone: %s", member->rank,
                   member->process, status->message);
        cluster_report(job->cluster, job->name, "%s", departure.message);
    }
    /* Only the first is news: it is why the others go. */
    if (member->session && job->departure.code == CODE_OK)
        job->departure = departure;
    members_dismiss(job, member, status);
}

void members_clear(struct job *job, const struct status *status)
{
    if (job->member_count > 0)
        cluster_report(job->cluster, job->name, "%s", status->message);
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank])
            members_dismiss(job, job->members[rank], status);
}

void member_notify(const struct member *member, const char *text)
{
    Wire__Notice notice = WIRE__NOTICE__INIT;
    notice.text = text;
    if (link_has_room(member->link))
        frame_send(member->link, (struct round_id){0}, &notice.base, NULL);
}

/* ---- Joining */

bool join_check_new(const struct cluster *cluster, const Wire__Join *join, struct status *status)
{
    if (!join->returning)
        return true;
    return fail(
        status, CODE_DATA_LOSS,
        "the cluster no longer has job '%s', as it was deleted or the lead was restarted, and "
        "there is no checkpoint%s; restart the lead with the storage that has one, or start the "
        "trainers afresh",
        join->job, cluster->setup.storage.call ? "" : " (the cluster has no --checkpoint-storage)");
}

static bool check_history(const struct job *job, const Wire__Join *join, struct status *status)
{
    if (job->phase == JOB_FAILED) {
        *status = job->failure;
        return false;
    }
    if (!job->has_weights && !job->stored && !join_check_new(job->cluster, join, status))
        return false;
    if (join->member && join->rank < job->world_size && job->members[join->rank])
        return fail(status, CODE_ABORTED,
                    "while it was away, another rank %u joined from %s and took its place",
                    join->rank, job->members[join->rank]->process);
    if (job->persistent && !join->resume && !join->member)
        return fail(status, CODE_EXISTS,
                    "job '%s' is already at step %" PRIu64
                    "; to go on with its weights and moments set resume (or STEPWELL_RESUME=1), or "
                    "to start afresh run `stepwell delete` on it or choose another job name",
                    job->name, job->round_id.step);
    return true;
}

static bool check_company(const struct job *job, const Wire__Join *join, struct status *status)
{
    const struct member *oldest = members_oldest(job);
    if (!oldest)
        return true;
    if (join->world_size != job->world_size)
        return fail(status, CODE_INVALID,
                    "rank %u has a world size of %u, but rank %u (%s) has %u; they must agree",
                    join->rank, join->world_size, oldest->rank, oldest->process, job->world_size);
    if (join->min_trainers != job->min_trainers)
        return fail(
            status, CODE_INVALID,
            "min_trainers is %u on rank %u, but %u on rank %u (0 is unset); they must agree",
            join->min_trainers, join->rank, job->min_trainers, oldest->rank);
    struct wire_dtypes dtypes = dtypes_of(join);
    if (dtypes.gradient != oldest->dtypes.gradient || dtypes.weight != oldest->dtypes.weight)
        return fail(status, CODE_INVALID,
                    "gradient_dtype and weight_dtype are %s and %s on rank %u, but %s and %s on "
                    "rank %u; they must agree",
                    dtype_name(dtypes.gradient), dtype_name(dtypes.weight), join->rank,
                    dtype_name(oldest->dtypes.gradient), dtype_name(oldest->dtypes.weight),
                    oldest->rank);
    return true;
}

static bool check_model(const struct job *job, const struct model *model, const struct rule *rule,
                        uint32_t rank, struct status *status)
{
    char ours[32];
    char theirs[32] = "the shards";
    text_format(ours, sizeof ours, "rank %u", rank);
    if (job->member_count > 0)
        text_format(theirs, sizeof theirs, "rank %u", members_oldest(job)->rank);
    if (rule != job->rule)
        return fail(status, CODE_INVALID,
                    "the optimizer is %s on %s, but %s on %s; use the same one, or another job",
                    rule->name, ours, job->rule->name, theirs);
    return model_compare(model, ours, &job->model, theirs, status);
}

static bool check_newcomer(struct job *job, const Wire__Join *join, struct status *status)
{
    struct model model = {0};
    const struct rule *rule = rule_find(join->rule, status);
    bool sound = rule && model_load(&model, join->tensors, join->n_tensors, status) &&
                 check_history(job, join, status);
    bool fits = sound && check_company(job, join, status) &&
                check_model(job, &model, rule, join->rank, status);
    model_free(&model);
    /* Before there is any state, neither side is the right one, and all would wait in vain. */
    if (sound && !fits && job->phase == JOB_GATHERING && !job->persistent)
        members_clear(job, status);
    return fits;
}

static void detach_session(struct job *job, struct member *member)
{
    member->admitted = false;
    job->needs_new_attempt = job->members_changed = true;
}

static struct member *find_sender(const struct job *job, const Wire__Join *join)
{
    struct member *holder = join->rank < job->world_size ? job->members[join->rank] : NULL;
    return holder && join->token && holder->token == join->token ? holder
                                                                 : members_find(job, join->member);
}

bool members_add(struct job *job, struct link *link, const Wire__Join *join, struct status *status)
{
    struct member *known = find_sender(job, join);
    if (known) {
        status_set(status, CODE_UNAVAILABLE, "it has called again");
        link_close(known->link, status);
        known->link = link;
        known->spoke_ms = job->cluster->now_ms;
        lease_renew(job, known);
        detach_session(job, known);
        return true;
    }
    if (!join->member)
        leases_expel_cut(job);
    if (!check_newcomer(job, join, status))
        return false;
    struct member *member = malloc(sizeof *member);
    if (!member)
        return fail_memory(status);
    const struct lead_setup *setup = &job->cluster->setup;
    *member = (struct member){.id = join->member ? join->member : cluster_draw(job->cluster),
                              .token = join->token,
                              .spoke_ms = job->cluster->now_ms,
                              .returned = join->returning,
                              .was_declined = join->returning,
                              .was_absent =
                                  join->returning && join->min_trainers && members_has_started(job),
                              .rank = join->rank,
                              .arrival = job->arrivals++,
                              .dtypes = dtypes_of(join),
                              .link = link};
    lease_renew(job, member);
    text_escape(member->process, sizeof member->process, join->process);
    text_escape(member->device, sizeof member->device, join->device);
    text_escape(member->gpu, sizeof member->gpu, join->gpu);
    text_escape(member->place, sizeof member->place, join->place);
    text_escape(member->nccl_reason, sizeof member->nccl_reason, join->nccl_reason);
    if (job->members[member->rank]) {
        struct status fenced;
        status_set(
            &fenced, CODE_ABORTED,
            "a duplicate rank %u joined from %s and took its place; give each trainer a rank "
            "of its own, and each run a job of its own",
            member->rank, member->process);
        members_remove(job, job->members[member->rank], &fenced);
    }
    job->world_size = join->world_size;
    job->members[member->rank] = member;
    job->min_trainers = join->min_trainers;
    job->member_count++;
    job->joined_ms = job->cluster->now_ms;
    job->needs_new_attempt = job->members_changed = true;
    log_line(&setup->log, LOG_INFO, "job '%s': rank %u of %u (%s) joined at step %" PRIu64,
             job->name, member->rank, job->world_size, member->process, job->round_id.step);
    if (job->saves.failure.code != CODE_OK)
        member_notify(member, job->saves.failure.message);
    return true;
}

/* ---- Hearing members */

static void answer_heartbeat(const struct job *job, const struct member *member)
{
    if (!link_has_room(member->link))
        return;
    char text[WAITING_TEXT_BYTES];
    uint32_t ranks[MAX_TRAINERS];
    job_waiting_for(job, text, ranks);
    char activity[WAITING_TEXT_BYTES];
    job_activity(job, activity);
    Wire__HeartbeatReply reply = WIRE__HEARTBEAT_REPLY__INIT;
    reply.member = member->id;
    reply.waiting_for = text;
    reply.activity = activity;
    reply.final = job->cluster->setup.final;
    reply.lease_ms = job->cluster->setup.lease_ms;
    frame_send(member->link, job->round_id, &reply.base, NULL);
}

static bool on_paths(struct job *job, struct member *member, struct status *status)
{
    const Wire__Frame *frame = link_peek(member->link);
    bool sound = member->session && frame->paths->n_paths == job->cluster->setup.shards;
    for (size_t i = 0; sound && i < frame->paths->n_paths; i++) {
        const Wire__Path *path = frame->paths->paths[i];
        sound = protobuf_c_enum_descriptor_get_value(&wire__transport__descriptor,
                                                     (int)path->transport) &&
                (!*path->reason || name_check("reason", path->reason, MAX_REASON_BYTES, status));
    }
    if (!sound)
        return fail(
            status, CODE_INVALID,
            "Paths must follow JoinResponse, with a known transport and a short reason for each "
            "shard");
    message_free(member->paths);
    member->paths = link_take(member->link);
    tuning_meet(job, member);
    return true;
}

static bool check_assigned(const struct job *job, const Wire__Ready *ready, struct status *status)
{
    if (plan_replaces(ready) || ready->goal == WIRE__GOAL__GOAL_SIT_OUT)
        return true;
    if (!job->has_weights)
        return fail(status, CODE_PRECONDITION, "the job has no weights yet; assign them first");
    for (size_t i = 0; ready->goal == WIRE__GOAL__GOAL_STEP && i < job->model.count; i++)
        if (bits_has(ready->present.data, i) && !job->model.tensors[i]->buffer &&
            !(job->counters.arrays[i] & ARRAYS_WEIGHTS))
            return fail(status, CODE_PRECONDITION,
                        "the job has no weights for '%s'; call push_weights before training it",
                        job->model.tensors[i]->name);
    return true;
}

/* A Ready or a Discard. */
static bool on_request(struct job *job, struct member *member, struct status *status)
{
    const Wire__Frame *frame = link_peek(member->link);
    int order = round_id_compare(frame_round_id(frame), job->round_id);
    if (!member->session || order > 0)
        return fail_unexpected(status, frame, "for a round that is not open yet");
    if (order < 0 || !member->admitted) {
        link_skip(member->link);
        return true;
    }
    if (frame->body_case == WIRE__FRAME__BODY_DISCARD) {
        job->needs_new_attempt = job->discarded = true;
        link_skip(member->link);
        return true;
    }
    if (member->request || job->tally.request || !stores_allow_request(job, member, frame->ready))
        return fail(status, CODE_INVALID, "Ready was repeated; wait for the lead's decision");
    if (!plan_check(frame->ready, &job->model, job->rule, status) ||
        !answers_check(frame->ready->last_answer, status) ||
        !check_assigned(job, frame->ready, status))
        return false;
    /* Who sits out decides who is the lowest rank and who is in a team, so it takes a new attempt.
     */
    if (member->sitting_out != (frame->ready->goal == WIRE__GOAL__GOAL_SIT_OUT)) {
        member->sitting_out = !member->sitting_out;
        job->needs_new_attempt = job->teams_changed = true;
    }
    member->call = frame->ready->call;
    member->awaits_norm = frame->ready->clip && frame->ready->clip->ends_call;
    member->request = link_take(member->link);
    member->planned = false;
    return true;
}

static bool on_collected(struct member *member, struct status *status)
{
    const Wire__Frame *frame = link_peek(member->link);
    if (!member->session || !protobuf_c_enum_descriptor_get_value(&wire__standing__descriptor,
                                                                  (int)frame->collected->standing))
        return fail_unexpected(status, frame, "before JoinResponse, or with an unknown standing");
    member->collected = frame_round_id(frame);
    member->standing = frame->collected->standing;
    member->was_absent = false;
    link_skip(member->link);
    return true;
}

/* What is said of a state that the job has left is dropped. */
static bool on_progress(struct job *job, const struct member *member, struct status *status)
{
    const Wire__Frame *frame = link_peek(member->link);
    const Wire__Progress *held = job_progress(job);
    if (!progress_check(frame->progress, status))
        return false;
    frame->progress->step = frame->step;
    if (frame->epoch == job->round_id.epoch && frame->step == job->round_id.step &&
        !(held && held->step == frame->step && job->progress_rank < member->rank)) {
        if (!job_set_progress(job, frame->progress, status))
            return false;
        job->progress_rank = member->rank;
        saves_note_progress(job);
    }
    link_skip(member->link);
    return true;
}

/* False if the member must go, with CODE_OK if it simply finished. */
static bool on_frame(struct job *job, struct member *member, struct status *status)
{
    const Wire__Frame *frame = link_peek(member->link);
    lease_renew(job, member);
    member->spoke_ms = job->cluster->now_ms;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_HEARTBEAT:
        if (!lease_check_reach(job, member, frame->heartbeat->attaching, status))
            return false;
        answer_heartbeat(job, member);
        link_skip(member->link);
        return true;
    case WIRE__FRAME__BODY_PATHS:
        return on_paths(job, member, status);
    case WIRE__FRAME__BODY_REATTACH:
        if (frame->reattach->session == member->session && member->admitted)
            detach_session(job, member);
        link_skip(member->link);
        return true;
    case WIRE__FRAME__BODY_COLLECTED:
        return on_collected(member, status);
    case WIRE__FRAME__BODY_PROGRESS:
        return on_progress(job, member, status);
    case WIRE__FRAME__BODY_READY:
    case WIRE__FRAME__BODY_DISCARD:
        return on_request(job, member, status);
    case WIRE__FRAME__BODY_RENDEZVOUS:
        if (!teams_on_rendezvous(job, member, frame, status))
            return false;
        link_skip(member->link);
        return true;
    case WIRE__FRAME__BODY_TEAM_REPORT:
        teams_on_report(job, member, frame->team_report);
        link_skip(member->link);
        return true;
    case WIRE__FRAME__BODY_LEAVE:
        return fail(status, *frame->leave->reason ? CODE_ABORTED : CODE_OK, "%s",
                    frame->leave->reason);
    default:
        return fail_unexpected(status, frame, "from a member");
    }
}

bool members_poll(struct job *job)
{
    bool active = false;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (!member)
            continue;
        struct status status;
        bool speaking = member->link->waiting != NULL;
        if ((speaking && !on_frame(job, member, &status)) || !lease_check(job, member, &status))
            members_remove(job, member, &status);
        active |= speaking;
    }
    return active;
}
