#include "server/core/lead/lead.h"

#include <stdlib.h>

#include "server/core/lead/calls.h"
#include "server/core/lead/directory.h"
#include "server/core/lead/duty.h"
#include "server/core/lead/following.h"
#include "server/core/lead/report.h"
#include "server/core/lobby.h"

struct lead {
    struct cluster cluster;
    struct lobby lobby;
    const char *addresses[MAX_SHARDS];
    struct follower followers[];
};

struct lead *lead_new(const struct lead_setup *setup)
{
    struct lead *lead = calloc(1, sizeof *lead + setup->shards * sizeof(struct follower));
    if (!lead)
        return NULL;
    lead->cluster.setup = *setup;
    lead->cluster.followers = lead->followers;
    lead->cluster.addresses = lead->addresses;
    for (uint32_t shard = 0; shard < setup->shards; shard++)
        lead->addresses[shard] = shard == 0 ? "" : lead->followers[shard].address;
    TAILQ_INIT(&lead->cluster.jobs);
    return lead;
}

void lead_free(struct lead *lead)
{
    if (!lead)
        return;
    struct cluster *cluster = &lead->cluster;
    struct status stopping;
    status_set(&stopping, CODE_UNAVAILABLE, "the lead was stopped");
    lobby_clear(&lead->lobby, &stopping);
    duties_end(cluster, &stopping);
    while (!TAILQ_EMPTY(&cluster->jobs))
        directory_remove(TAILQ_FIRST(&cluster->jobs), &stopping);
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        cluster_dismiss(cluster, shard, &stopping);
    free(lead);
}

void lead_accept(struct lead *lead, struct link *link, const struct rpc_method *method)
{
    int index = 0;
    while (lead_method((size_t)index) != method)
        index++;
    lobby_add(&lead->lobby, link, index);
}

struct message *lead_observe(struct lead *lead)
{
    struct job *job;
    TAILQ_FOREACH (job, &lead->cluster.jobs, entry)
        job->survey.wanted = true;
    struct message *message = calloc(1, sizeof *message);
    if (message)
        message->body = (ProtobufCMessage *)report_status(message, &lead->cluster, NULL);
    if (message && message->body)
        return message;
    message_free(message);
    return NULL;
}

static bool admit(void *cluster, struct link *link, int method)
{
    calls_admit(cluster, link, (size_t)method);
    return true;
}

static bool poll_job(struct job *job)
{
    bool active = job_poll(job);
    if (job_is_abandoned(job)) {
        struct status reason;
        status_set(&reason, CODE_NOT_FOUND, "the job ended before its first step");
        directory_remove(job, &reason);
    }
    return active;
}

bool lead_poll(struct lead *lead, uint64_t now_ms)
{
    struct cluster *cluster = &lead->cluster;
    cluster->now_ms = now_ms;
    bool active = following_poll(cluster);
    for (struct job *job = TAILQ_FIRST(&cluster->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, entry);
        active |= poll_job(job);
    }
    active |= duties_poll(cluster);
    return lobby_poll(&lead->lobby, now_ms, admit, cluster) || active;
}
