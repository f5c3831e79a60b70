#include "server/core/lead/cluster.h"

#include <string.h>

#include "common/address.h"
#include "common/bits.h"
#include "common/text.h"

bool cluster_check_enlist(const struct cluster *cluster, const Wire__Enlist *enlist,
                          struct status *status)
{
    if (!protocol_check(enlist->protocol, status) || !address_check(enlist->address, status))
        return false;
    if (!text_is_utf8(enlist->device))
        return fail(status, CODE_INVALID, "a shard's device must be described in UTF-8");
    if (enlist->shards != cluster->setup.shards || enlist->shard >= enlist->shards)
        return fail(
            status, CODE_INVALID,
            "%s is shard %u of %u, but the lead has --shards %u; give all the same --shards",
            enlist->address, enlist->shard, enlist->shards, cluster->setup.shards);
    const struct follower *follower = &cluster->followers[enlist->shard];
    if (follower->link && follower->process != enlist->process)
        return fail(status, CODE_EXISTS,
                    "%s claims to be shard %u, which is at %s; give each its own --shard",
                    enlist->address, enlist->shard, follower->address);
    return true;
}

void cluster_enlist(struct cluster *cluster, struct link *link, const Wire__Enlist *enlist)
{
    struct follower *follower = &cluster->followers[enlist->shard];
    follower->link = link;
    follower->process = enlist->process;
    text_format(follower->address, sizeof follower->address, "%s", enlist->address);
    text_format(follower->device, sizeof follower->device, "%s", enlist->device);
    text_escape(follower->gpu, sizeof follower->gpu, enlist->gpu);
    cluster->enlisted++;
    log_line(&cluster->setup.log, LOG_INFO, "shard %u is at %s, on %s; %u of %u are up",
             enlist->shard, follower->address, follower->device, cluster->enlisted,
             cluster->setup.shards);
}

void cluster_dismiss(struct cluster *cluster, uint32_t shard, const struct status *reason)
{
    struct follower *follower = &cluster->followers[shard];
    if (cluster->enlisted == cluster->setup.shards)
        cluster->lost_ms = cluster->now_ms;
    cluster->enlisted -= follower->link != NULL;
    cluster->retiring -= follower->retiring;
    follower->retiring = false;
    link_close(follower->link, reason);
    follower->link = NULL;
}

void cluster_broadcast(const struct cluster *cluster, struct stamp stamp,
                       const ProtobufCMessage *body)
{
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        if (cluster->followers[shard].link)
            frame_send(cluster->followers[shard].link, stamp, body, NULL);
}

void cluster_report(struct cluster *cluster, const char *job, const char *format, ...)
{
    struct problem problem = {.time_ms = cluster->now_ms};
    text_format(problem.job, sizeof problem.job, "%s", job);
    va_list arguments;
    va_start(arguments, format);
    text_vformat(problem.message, sizeof problem.message, format, arguments);
    va_end(arguments);
    if (*job)
        log_line(&cluster->setup.log, LOG_WARNING, "job '%s': %s", job, problem.message);
    else
        log_line(&cluster->setup.log, LOG_WARNING, "%s", problem.message);

    /* Peers' words get in here, and a status with bad UTF-8 in it is unreadable to every client. */
    struct problem *kept = &cluster->problems[cluster->problem_count++ % MAX_PROBLEMS];
    *kept = problem;
    text_escape(kept->message, sizeof kept->message, problem.message);
}

bool roll_add(struct roll *roll, uint32_t shard)
{
    if (bits_has(roll->answered, shard))
        return false;
    bits_add(roll->answered, shard);
    roll->count++;
    return true;
}

void cluster_name_absent(const struct cluster *cluster, const struct roll *roll, char *text,
                         size_t size)
{
    uint32_t absent[MAX_SHARDS] = {0};
    size_t count = 0;
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        if (!bits_has(roll->answered, shard))
            absent[count++] = shard;
    text[0] = '\0';
    text_append_list(text, size, "shard", absent, count);
    if (count == 1 && cluster->followers[absent[0]].address[0])
        text_append(text, size, " (%s)", cluster->followers[absent[0]].address);
}

void cluster_name_away(const struct cluster *cluster, char *text, size_t size)
{
    struct roll here = {0};
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        if (cluster->followers[shard].link && !cluster->followers[shard].retiring)
            roll_add(&here, shard);
    cluster_name_absent(cluster, &here, text, size);
}

void status_from_shard(struct status *status, uint32_t shard, const Wire__Error *error)
{
    status_from_error(status, error);
    status_set(status, status->code, "shard %u: %s", shard, status->message);
}
