#include "server/lead/cluster.h"

#include <string.h>

#include "common/base/address.h"
#include "common/base/bits.h"
#include "common/base/text.h"

bool cluster_check_registration(const struct cluster *cluster,
                                const Wire__RegisterShard *registration, struct status *status)
{
    if (!protocol_check(registration->protocol, status) ||
        !address_check(registration->address, status))
        return false;
    if (!text_is_utf8(registration->device))
        return fail(status, CODE_INVALID, "a shard's device must be described in UTF-8");
    if (registration->shards != cluster->setup.shards ||
        registration->shard >= registration->shards)
        return fail(
            status, CODE_INVALID,
            "%s is shard %u of %u, but the lead has --shards %u; give all the same --shards",
            registration->address, registration->shard, registration->shards,
            cluster->setup.shards);
    const struct shard_peer *peer = &cluster->peers[registration->shard];
    if (peer->link && peer->process != registration->process)
        return fail(status, CODE_EXISTS,
                    "%s claims to be shard %u, which is at %s; give each its own --shard",
                    registration->address, registration->shard, peer->address);
    return true;
}

void cluster_register_shard(struct cluster *cluster, struct link *link,
                            const Wire__RegisterShard *registration)
{
    struct shard_peer *peer = &cluster->peers[registration->shard];
    peer->link = link;
    peer->process = registration->process;
    text_format(peer->address, sizeof peer->address, "%s", registration->address);
    text_format(peer->device, sizeof peer->device, "%s", registration->device);
    text_escape(peer->gpu, sizeof peer->gpu, registration->gpu);
    cluster->registered++;
    log_line(&cluster->setup.log, LOG_INFO, "shard %u is at %s, on %s; %u of %u are up",
             registration->shard, peer->address, peer->device, cluster->registered,
             cluster->setup.shards);
}

void cluster_dismiss_shard(struct cluster *cluster, uint32_t shard, const struct status *reason)
{
    struct shard_peer *peer = &cluster->peers[shard];
    if (cluster_has_all_shards(cluster))
        cluster->incomplete_ms = cluster->now_ms;
    if (peer->link)
        cluster->registered--;
    if (peer->draining)
        cluster->drain.count--;
    peer->draining = false;
    link_close(peer->link, reason);
    peer->link = NULL;
}

void cluster_broadcast(const struct cluster *cluster, struct round_id round_id,
                       const ProtobufCMessage *body)
{
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        if (cluster->peers[shard].link)
            frame_send(cluster->peers[shard].link, round_id, body, NULL);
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

    /* The message may quote a peer, and no client could read a status that holds bad UTF-8. */
    struct problem *kept = &cluster->problems[cluster->problem_count++ % MAX_PROBLEMS];
    *kept = problem;
    text_escape(kept->message, sizeof kept->message, problem.message);
}

bool shard_set_has(const struct shard_set *set, uint32_t shard)
{
    return bits_has(set->bits, shard);
}

bool shard_set_add(struct shard_set *set, uint32_t shard)
{
    if (shard_set_has(set, shard))
        return false;
    bits_add(set->bits, shard);
    set->count++;
    return true;
}

void shard_set_remove(struct shard_set *set, uint32_t shard)
{
    set->count -= shard_set_has(set, shard);
    bits_remove(set->bits, shard);
}

void cluster_name_absent(const struct cluster *cluster, const struct shard_set *set, char *text,
                         size_t size)
{
    uint32_t absent[MAX_SHARDS] = {0};
    size_t count = 0;
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        if (!shard_set_has(set, shard))
            absent[count++] = shard;
    text[0] = '\0';
    text_append_list(text, size, "shard", absent, count);
    if (count == 1 && cluster->peers[absent[0]].address[0])
        text_append(text, size, " (%s)", cluster->peers[absent[0]].address);
}

void cluster_name_away(const struct cluster *cluster, char *text, size_t size)
{
    struct shard_set here = {0};
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        if (cluster->peers[shard].link && !cluster->peers[shard].draining)
            shard_set_add(&here, shard);
    cluster_name_absent(cluster, &here, text, size);
}

const char *cluster_away_verb(const struct cluster *cluster)
{
    uint32_t away = cluster->setup.shards - cluster->registered + cluster->drain.count;
    return away > 1 ? "were" : "was";
}

void status_from_shard(struct status *status, uint32_t shard, const Wire__Error *error)
{
    status_from_error(status, error);
    status_set(status, status->code, "shard %u: %s", shard, status->message);
}

bool cluster_check_name(const struct cluster *cluster, const char *name, struct status *status)
{
    const struct lead_setup *setup = &cluster->setup;
    if (!setup->max_name_bytes || strlen(name) <= setup->max_name_bytes)
        return true;
    return fail(
        status, CODE_EXHAUSTED,
        "the name '%.40s...' is over the limit of %u bytes; shorten it, or raise --max-name-bytes",
        name, setup->max_name_bytes);
}

/* Applies the limits to tensors that a job is to have beside `other_count` others. */
static bool check_tensors(const struct cluster *cluster, size_t other_count,
                          Wire__Tensor *const *tensors, size_t count, struct status *status)
{
    uint32_t max_tensors = cluster->setup.max_tensors;
    if (max_tensors && other_count + count > max_tensors)
        return fail(status, CODE_EXHAUSTED,
                    "%zu tensors are over the limit of %u; split the model among jobs, or raise "
                    "--max-tensors",
                    other_count + count, max_tensors);
    for (size_t i = 0; i < count; i++) {
        if (!cluster_check_name(cluster, tensors[i]->name, status))
            return false;
        for (size_t k = 0; k < tensors[i]->n_aliases; k++)
            if (!cluster_check_name(cluster, tensors[i]->aliases[k], status))
                return false;
    }
    return true;
}

bool cluster_check_model(const struct cluster *cluster, Wire__Tensor *const *tensors, size_t count,
                         struct status *status)
{
    for (size_t i = 0; i < count; i++)
        if (tensors[i]->optimizer)
            return fail(status, CODE_INVALID,
                        "'%.40s' is marked `optimizer`; leave such tensors out of a model",
                        tensors[i]->name);
    return check_tensors(cluster, 0, tensors, count, status);
}

bool cluster_check_optimizer_state(const struct cluster *cluster, size_t model_count,
                                   const Wire__OptimizerState *state, struct status *status)
{
    if (!state || check_tensors(cluster, model_count, state->tensors, state->n_tensors, status))
        return true;
    return fail(status, status->code, "with the optimizer state, %s", status->message);
}
