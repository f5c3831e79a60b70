#include "server/core/lead/lead.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "server/core/lead/reading.h"
#include "server/core/lead/report.h"
#include "server/core/lobby.h"

struct lead {
    struct cluster cluster;
    struct lobby lobby;
    struct job_list jobs;
    size_t job_count;
    LIST_HEAD(, reading) readings;
    size_t reading_count;
    uint64_t last_reading_id;
};

struct lead *lead_new(const struct lead_setup *setup)
{
    struct lead *lead = calloc(1, sizeof *lead + setup->shards * sizeof(struct follower));
    if (lead) {
        lead->cluster.setup = *setup;
        lead->cluster.followers = (struct follower *)(lead + 1);
        TAILQ_INIT(&lead->jobs);
    }
    return lead;
}

static void end_reading(struct lead *lead, struct reading *reading)
{
    LIST_REMOVE(reading, entry);
    lead->reading_count--;
    reading_free(reading);
}

/* The shards will not answer reads of a job that they have dropped. */
static void cancel_readings(struct lead *lead, const struct job *job, const struct status *reason)
{
    struct reading *reading;
    LIST_FOREACH (reading, &lead->readings, entry)
        if (reading->stamp.epoch == job->stamp.epoch &&
            reading->answers.count < lead->cluster.setup.shards)
            reading->failure = *reason;
}

static void end_job(struct lead *lead, struct job *job, const struct status *reason)
{
    cancel_readings(lead, job, reason);
    TAILQ_REMOVE(&lead->jobs, job, entry);
    lead->job_count--;
    job_free(job, reason);
}

void lead_free(struct lead *lead)
{
    if (!lead)
        return;
    struct status stopping;
    status_set(&stopping, CODE_UNAVAILABLE, "the lead was stopped");
    lobby_clear(&lead->lobby, &stopping);
    while (!TAILQ_EMPTY(&lead->jobs))
        end_job(lead, TAILQ_FIRST(&lead->jobs), &stopping);
    while (!LIST_EMPTY(&lead->readings)) {
        LIST_FIRST(&lead->readings)->failure = stopping;
        end_reading(lead, LIST_FIRST(&lead->readings));
    }
    for (uint32_t shard = 0; shard < lead->cluster.setup.shards; shard++)
        cluster_dismiss(&lead->cluster, shard, &stopping);
    free(lead);
}

/* ---- New calls. Each handler closes the link or keeps it, unless it fails. */

static struct job *job_named(const struct lead *lead, const char *name)
{
    struct job *job;
    TAILQ_FOREACH (job, &lead->jobs, entry)
        if (strcmp(job->name, name) == 0)
            return job;
    return NULL;
}

/* An empty name means the only job. */
static struct job *find_job(const struct lead *lead, const char *name, struct status *status)
{
    struct job *job =
        !*name && lead->job_count == 1 ? TAILQ_FIRST(&lead->jobs) : job_named(lead, name);
    if (job)
        return job;
    char names[512] = "";
    TAILQ_FOREACH (job, &lead->jobs, entry)
        text_append(names, sizeof names, "%s'%s'", *names ? ", " : "", job->name);
    if (*name)
        status_set(status, CODE_NOT_FOUND, "there is no job '%s'; the cluster has %s", name,
                   *names ? names : "none");
    else if (*names)
        status_set(status, CODE_INVALID, "there are several jobs; name one of %s", names);
    else
        status_set(status, CODE_NOT_FOUND, "the cluster has no job; start a trainer first");
    return NULL;
}

static struct job *add_job(struct lead *lead, const Wire__Join *join, struct status *status)
{
    if (lead->job_count == MAX_JOBS) {
        status_set(status, CODE_EXHAUSTED,
                   "the cluster has its limit of %u jobs; run `stepwell delete` on one", MAX_JOBS);
        return NULL;
    }
    struct job *job = job_new(&lead->cluster, join, status);
    if (job) {
        TAILQ_INSERT_TAIL(&lead->jobs, job, entry);
        lead->job_count++;
    }
    return job;
}

static bool add_renewals(struct lead *lead, struct link *link, uint64_t id, struct status *status)
{
    const struct job *job;
    TAILQ_FOREACH (job, &lead->jobs, entry) {
        struct member *member = roster_find(job, id);
        if (member) {
            link_close(member->renewals, NULL);
            member->renewals = link;
            return true;
        }
    }
    return fail(status, CODE_NOT_FOUND,
                "there is no such member, so no lease to renew; join first");
}

static bool join_job(struct lead *lead, struct link *link, struct status *status)
{
    const Wire__Frame *frame = link_peek(link);
    if (frame->body_case == WIRE__FRAME__BODY_HEARTBEAT)
        return add_renewals(lead, link, frame->heartbeat->member, status);
    if (frame->body_case != WIRE__FRAME__BODY_JOIN)
        return fail_unexpected(status, frame, "in place of Join");
    const Wire__Join *join = frame->join;
    bool sound = join_check(join, status);
    struct job *job = sound ? job_named(lead, join->job) : NULL;
    if (sound && !job)
        job = add_job(lead, join, status);
    if (job && roster_add(job, link, join, status)) {
        link_skip(link);
        return true;
    }
    cluster_report(&lead->cluster, sound ? join->job : "", "rank %u (%.100s) was refused: %s",
                   join->rank, join->process, status->message);
    return false;
}

static bool enlist(struct lead *lead, struct link *link, struct status *status)
{
    const Wire__Frame *frame = link_peek(link);
    if (frame->body_case != WIRE__FRAME__BODY_ENLIST)
        return fail_unexpected(status, frame, "in place of Enlist");
    if (!cluster_enlist(&lead->cluster, link, frame->enlist, status)) {
        cluster_report(&lead->cluster, "", "a shard was refused: %s", status->message);
        return false;
    }
    link_skip(link);
    return true;
}

static bool get_status(struct lead *lead, struct link *link, struct status *status)
{
    const Wire__GetStatusRequest *request = link_peek(link);
    const struct job *only = *request->job ? find_job(lead, request->job, status) : NULL;
    if ((*request->job && !only) || !report_status(link, &lead->cluster, &lead->jobs, only, status))
        return false;
    link_close(link, NULL);
    return true;
}

static bool list_tensors(struct lead *lead, struct link *link, struct status *status)
{
    const Wire__ListTensorsRequest *request = link_peek(link);
    const struct job *job = find_job(lead, request->job, status);
    if (!job)
        return false;
    report_tensors(link, job);
    link_close(link, NULL);
    return true;
}

static bool read_tensor(struct lead *lead, struct link *link, struct status *status)
{
    const Wire__ReadTensorRequest *request = link_peek(link);
    if (lead->reading_count == MAX_READS)
        return fail(status, CODE_EXHAUSTED, "the limit of %u reads at once is reached; try again",
                    MAX_READS);
    const struct job *job = find_job(lead, request->job, status);
    struct reading *reading =
        job ? reading_start(link, job, request, ++lead->last_reading_id, status) : NULL;
    if (!reading)
        return false;
    LIST_INSERT_HEAD(&lead->readings, reading, entry);
    lead->reading_count++;
    link_skip(link);
    return true;
}

static bool delete_job(struct lead *lead, struct link *link, struct status *status)
{
    const Wire__DeleteJobRequest *request = link_peek(link);
    struct job *job = find_job(lead, request->job, status);
    if (!job)
        return false;
    if (job->member_count > 0 && !request->force)
        return fail(status, CODE_PRECONDITION,
                    "job '%s' has %u trainer%s attached; stop them first, or give --force",
                    job->name, job->member_count, job->member_count == 1 ? "" : "s");
    Wire__DeleteJobResponse response = WIRE__DELETE_JOB_RESPONSE__INIT;
    response.job = job->name;
    response.step = job->stamp.step;
    link_send(link, &response.base, NULL);
    struct status reason;
    status_set(&reason, CODE_ABORTED, "job '%s' was deleted at step %" PRIu64 " by %s", job->name,
               job->stamp.step, link->peer);
    log_line(&lead->cluster.setup.log, LOG_INFO, "%s", reason.message);
    end_job(lead, job, &reason);
    link_close(link, NULL);
    return true;
}

static bool admit(void *context, struct link *link, int call)
{
    static bool (*const handlers[])(struct lead *, struct link *, struct status *) = {
        [LEAD_CONTROL] = join_job,        [LEAD_FOLLOW] = enlist,
        [LEAD_GET_STATUS] = get_status,   [LEAD_LIST_TENSORS] = list_tensors,
        [LEAD_READ_TENSOR] = read_tensor, [LEAD_DELETE_JOB] = delete_job,
    };
    struct status status;
    if (!handlers[call](context, link, &status))
        link_close(link, &status);
    return true;
}

void lead_accept(struct lead *lead, struct link *link, enum lead_call call)
{
    lobby_add(&lead->lobby, link, (int)call);
}

/* ---- Shards */

/* What concerns a job or a reading that is gone is dropped. */
static bool hear_shard(struct lead *lead, uint32_t shard, const struct message *message,
                       struct status *status)
{
    const Wire__Frame *frame = message_frame(message);
    struct reading *reading;
    struct job *job;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_EXCERPT:
        LIST_FOREACH (reading, &lead->readings, entry)
            if (reading->id == frame->excerpt->id)
                return reading_add_excerpt(reading, shard, message, status);
        return true;
    case WIRE__FRAME__BODY_CREATED:
    case WIRE__FRAME__BODY_VOTE:
    case WIRE__FRAME__BODY_COMPLAINT:
        TAILQ_FOREACH (job, &lead->jobs, entry)
            if (job->stamp.epoch == frame->epoch)
                return job_hear_shard(job, shard, frame, status);
        return true;
    default:
        return fail_unexpected(status, frame, "from a shard");
    }
}

static void lose_shard(struct lead *lead, uint32_t shard, const struct status *reason)
{
    struct status loss;
    status_set(&loss, reason->code, "shard %u (%s) was lost: %s", shard,
               lead->cluster.followers[shard].address,
               *reason->message ? reason->message : "the connection closed");
    cluster_report(&lead->cluster, "", "%s", loss.message);
    cluster_dismiss(&lead->cluster, shard, &loss);
    struct job *job;
    TAILQ_FOREACH (job, &lead->jobs, entry)
        job_fail(job, loss.message);
}

static bool poll_shard(struct lead *lead, uint32_t shard)
{
    struct link *link = lead->cluster.followers[shard].link;
    struct status status;
    if (!link || !(link->waiting || link_drained(link)))
        return false;
    if (!link->waiting)
        lose_shard(lead, shard, &link->status);
    else if (hear_shard(lead, shard, link->waiting, &status))
        link_skip(link);
    else
        lose_shard(lead, shard, &status);
    return true;
}

/* ---- Polling */

static bool poll_job(struct lead *lead, struct job *job)
{
    bool active = job_poll(job);
    if (job->phase == JOB_FAILED)
        cancel_readings(lead, job, &job->failure);
    if (job_is_abandoned(job)) {
        struct status reason;
        status_set(&reason, CODE_NOT_FOUND, "the job ended before its first step");
        end_job(lead, job, &reason);
    }
    return active;
}

bool lead_poll(struct lead *lead, uint64_t now_ms)
{
    lead->cluster.now_ms = now_ms;
    bool active = false;
    for (uint32_t shard = 0; shard < lead->cluster.setup.shards; shard++)
        active |= poll_shard(lead, shard);
    for (struct job *job = TAILQ_FIRST(&lead->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, entry);
        active |= poll_job(lead, job);
    }
    for (struct reading *reading = LIST_FIRST(&lead->readings), *next; reading; reading = next) {
        next = LIST_NEXT(reading, entry);
        if (!reading_poll(reading, &lead->cluster, &active))
            end_reading(lead, reading);
    }
    return lobby_poll(&lead->lobby, now_ms, admit, lead) || active;
}
