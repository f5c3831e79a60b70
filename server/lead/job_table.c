#include "server/lead/job_table.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/bits.h"
#include "common/base/text.h"
#include "common/model/map.h"
#include "common/model/record.h"
#include "server/lead/job/recovery.h"

struct job *job_table_lookup(const struct cluster *cluster, const char *name)
{
    struct job *job;
    TAILQ_FOREACH (job, &cluster->jobs, entry)
        if (*name ? strcmp(job->name, name) == 0 : cluster->job_count == 1)
            return job;
    return NULL;
}

struct job *job_table_find(const struct cluster *cluster, const char *name, struct status *status)
{
    struct job *job = job_table_lookup(cluster, name);
    if (job)
        return job;
    char names[512] = "";
    TAILQ_FOREACH (job, &cluster->jobs, entry)
        text_append(names, sizeof names, "%s'%s'", *names ? ", " : "", job->name);
    if (*name)
        status_set(status, CODE_NOT_FOUND, "there is no job '%s'; the cluster has %s", name,
                   *names ? names : "none");
    else if (*names)
        status_set(status, CODE_INVALID, "there are several jobs; name one of %s", names);
    else
        status_set(status, CODE_NOT_FOUND, "the cluster has no job; start a trainer first%s",
                   cluster->setup.storage.call
                       ? ", or name one that `stepwell checkpoint list` shows"
                       : "");
    return NULL;
}

void job_table_remove(struct job *job, const struct status *reason)
{
    TAILQ_REMOVE(&job->cluster->jobs, job, entry);
    job->cluster->job_count--;
    recovery_tear_down(job, reason);
    saves_set_checkpoint(job, NULL);
    tensor_norms_free(&job->tensor_norms);
    sampling_free(&job->sampling);
    job_round_free(&job->round);
    metadata_free(&job->metadata);
    free(job->map);
    model_free(&job->model);
    free(job);
}

static bool check_limits(const struct cluster *cluster, const char *name,
                         Wire__Tensor *const *tensors, size_t count, struct status *status)
{
    const struct lead_setup *setup = &cluster->setup;
    if (cluster->job_count == (setup->max_jobs ? setup->max_jobs : MAX_JOBS))
        return fail(status, CODE_EXHAUSTED,
                    "the cluster has its limit of %zu jobs; run `stepwell delete` on one, or raise "
                    "--max-jobs",
                    cluster->job_count);
    if (!cluster_check_name(cluster, name, status))
        return false;
    return cluster_check_model(cluster, tensors, count, status);
}

/* Adds a job that has everything but its map. */
static struct job *add(struct cluster *cluster, const char *name, ProtobufCBinaryData rules,
                       Wire__Tensor *const *tensors, size_t count, struct status *status)
{
    if (!check_limits(cluster, name, tensors, count, status))
        return NULL;
    struct job *job = calloc(1, sizeof *job);
    if (!job) {
        status_set_memory(status);
        return NULL;
    }
    TAILQ_INSERT_TAIL(&cluster->jobs, job, entry);
    cluster->job_count++;
    job->cluster = cluster;
    text_format(job->name, sizeof job->name, "%s", name);
    job_round_draw_epoch(job);
    metadata_begin_history(job);
    save_schedule_restart(job, 0, false);
    if (!model_load(&job->model, tensors, count, status) ||
        !metadata_allocate(job, rules, status)) {
        job_table_remove(job, status);
        return NULL;
    }
    return job;
}

/* Takes the map. If there was no memory for one, it removes the job again and returns NULL. */
static struct job *set_map(struct job *job, Wire__Map *map, struct status *status)
{
    job->map = map;
    if (map)
        return job;
    status_set_memory(status);
    job_table_remove(job, status);
    return NULL;
}

/* Returns a map for the job's tensors under their rules, or NULL if out of memory. It prefers the
 * map that a checkpoint was `saved` under, with which each shard reads just one file. */
static Wire__Map *choose_map(const struct job *job, const uint8_t *trained, const Wire__Map *saved)
{
    const struct model *model = &job->model;
    uint64_t *work = calloc(model->count, sizeof *work);
    if (!work)
        return NULL;
    for (size_t i = 0; i < model->count; i++) {
        const struct rule *rule = tensor_counters_rule(&job->metadata.counters, i);
        struct tensor_shape shape = tensor_shape_of(model->tensors[i]);
        struct status ignored;
        if (rule_is_whole(rule) && !model->tensors[i]->buffer &&
            rule_check_shape(rule, shape, &ignored))
            work[i] = rule_work(rule, shape);
    }
    uint32_t shards = job->cluster->setup.shards;
    bool fits = saved && saved->shards == shards && map_keeps_whole(saved, model, work);
    Wire__Map *map = fits ? map_copy(saved) : map_make(model, trained, work, shards);
    free(work);
    return map;
}

struct job *job_table_add_joined(struct cluster *cluster, const Wire__Join *join,
                                 struct status *status)
{
    struct job *job = add(cluster, join->job, join->rules, join->tensors, join->n_tensors, status);
    if (!job)
        return NULL;
    return set_map(job, choose_map(job, join->trained.data, NULL), status);
}

static Wire__Map *map_for(const struct job *job, const Wire__Record *record)
{
    uint8_t trained[MAX_TENSORS / 8] = {0};
    for (size_t i = 0; i < record->n_tensors; i++)
        if (record_has_state(record, i))
            bits_add(trained, i);
    return choose_map(job, trained, record->map);
}

struct job *job_table_add_recorded(struct cluster *cluster, const Wire__Record *record,
                                   struct status *status)
{
    Wire__Map map;
    Wire__Record part = record_without_optimizer_state(record, &map);
    struct job *job = add(cluster, part.job, part.rules, part.tensors, part.n_tensors, status);
    return job ? set_map(job, map_for(job, &part), status) : NULL;
}
