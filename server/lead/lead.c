#include "server/lead/lead.h"

#include <stdlib.h>

#include "server/lead/job/poll.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/calls.h"
#include "server/lead/rpc/pending_rpc.h"
#include "server/lead/rpc/report.h"
#include "server/lead/shard_registry.h"
#include "server/shared/accept_queue.h"

struct lead {
    struct cluster cluster; /* first, so that a test can reach the jobs */
    struct accept_queue accept_queue;
    const char *addresses[MAX_SHARDS];
    struct shard_peer peers[];
};

struct lead *lead_new(const struct lead_setup *setup)
{
    struct lead *lead = calloc(1, sizeof *lead + setup->shards * sizeof(struct shard_peer));
    if (!lead)
        return NULL;
    lead->cluster.setup = *setup;
    lead->cluster.peers = lead->peers;
    lead->cluster.addresses = lead->addresses;
    for (uint32_t shard = 0; shard < setup->shards; shard++)
        lead->addresses[shard] = shard == 0 ? "" : lead->peers[shard].address;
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
    accept_queue_clear(&lead->accept_queue, &stopping);
    pending_rpcs_end(cluster, &stopping);
    while (!TAILQ_EMPTY(&cluster->jobs))
        job_table_remove(TAILQ_FIRST(&cluster->jobs), &stopping);
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        cluster_dismiss_shard(cluster, shard, &stopping);
    free(lead);
}

void lead_accept(struct lead *lead, struct link *link, const struct rpc_method *method)
{
    int index = 0;
    while (lead_method((size_t)index) != method)
        index++;
    accept_queue_add(&lead->accept_queue, link, index);
}

struct message *lead_observe(struct lead *lead)
{
    struct job *job;
    TAILQ_FOREACH (job, &lead->cluster.jobs, entry)
        tensor_norms_request(job);
    struct message *message = calloc(1, sizeof *message);
    if (!message)
        return NULL;
    message->body = (ProtobufCMessage *)report_status(message, &lead->cluster, NULL);
    if (!message->body) {
        message_free(message);
        return NULL;
    }
    return message;
}

static bool on_first_message(void *cluster, struct link *link, int method)
{
    calls_accept(cluster, link, (size_t)method);
    return true;
}

static bool poll_job(struct job *job)
{
    bool active = job_poll(job);
    if (job->members.count == 0 && !job->residency.persistent && !job->loading) {
        struct status reason;
        status_set(&reason, CODE_NOT_FOUND, "the job ended before its first step");
        job_table_remove(job, &reason);
    }
    return active;
}

bool lead_poll(struct lead *lead, uint64_t now_ms)
{
    struct cluster *cluster = &lead->cluster;
    cluster->now_ms = now_ms;
    bool active = shard_registry_poll(cluster);
    for (struct job *job = TAILQ_FIRST(&cluster->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, entry);
        active |= poll_job(job);
    }
    active |= pending_rpcs_poll(cluster);
    active |= accept_queue_poll(&lead->accept_queue, now_ms, on_first_message, cluster);
    return active;
}
