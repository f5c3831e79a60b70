/* Applies retention to a storage.
 *
 * Only a checkpoint that is plainly whole, and is where Stepwell put it, takes part. Any other
 * neither takes a place that a good one could have had, nor is deleted. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "storage/errand.h"

/* What is needed of a manifest, which can be large. */
struct summary {
    const struct catalog *catalog;
    const struct stored *stored;
    struct label experiment;
    struct label trial;
    struct label metric; /* empty for none */
    double value;
    bool larger_is_better;
    char time[32];
};

struct survey {
    struct errand *errand;
    const struct manifest *committed;
    struct summary *summaries;
    size_t count;
    struct catalog *others;
    size_t other_count;
};

static struct label label_or(const char *text, const char *otherwise)
{
    struct label label;
    text_format(label.text, sizeof label.text, "%s", text[0] ? text : otherwise);
    return label;
}

static struct summary summarise(const struct manifest *manifest)
{
    static const Wire__Progress none = WIRE__PROGRESS__INIT;
    const Wire__Record *record = manifest->record;
    const Wire__Progress *progress = record->progress ? record->progress : &none;
    struct summary summary = {.experiment = label_or(progress->experiment, "default"),
                              .trial = label_or(progress->trial, record->job),
                              .larger_is_better = progress->larger_is_better};
    if (progress->n_metrics > 0) {
        summary.metric = label_or(progress->metrics[0]->name, "");
        summary.value = progress->metrics[0]->value;
    }
    text_format(summary.time, sizeof summary.time, "%s", manifest->time);
    return summary;
}

static void admit(struct survey *survey, const struct catalog *catalog, const struct stored *stored,
                  const struct manifest *manifest)
{
    struct status ignored;
    const struct store *store = &survey->errand->store;
    if (manifest->id != stored->id ||
        strcmp(layout_job_folder(manifest->record->job).text, catalog->folder.text) != 0 ||
        (manifest->extra_bytes > 0 &&
         !stored_check_size(stored, store, EXTRA_FILE, manifest->extra_bytes, &ignored)) ||
        !stored_check_shards(stored, store, manifest, &ignored))
        return;
    struct summary *summary = &survey->summaries[survey->count++];
    *summary = summarise(manifest);
    summary->catalog = catalog;
    summary->stored = stored;
    /* Within a job the ids give the order, even if a clock has gone back. */
    if (survey->count > 1 && summary[-1].catalog == catalog &&
        strcmp(summary[-1].time, summary->time) > 0)
        memcpy(summary->time, summary[-1].time, sizeof summary->time);
}

static bool survey_job(struct survey *survey, struct catalog *catalog, struct status *status)
{
    const struct store *store = &survey->errand->store;
    if (!catalog_load(catalog, store, status))
        return false;
    struct summary *grown =
        reallocarray(survey->summaries, survey->count + catalog->count + 1, sizeof *grown);
    if (!grown)
        return fail_memory(status);
    survey->summaries = grown;
    bool own = catalog == &survey->errand->catalog;
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored *stored = &catalog->checkpoints[i];
        struct manifest manifest = {0};
        bool ok = true;
        if (own && survey->committed && survey->committed->id == stored->id)
            admit(survey, catalog, stored, survey->committed);
        else if (!stored_is_finished(stored))
            continue;
        else if (stored_read_manifest(stored, store, &manifest, status))
            admit(survey, catalog, stored, &manifest);
        else
            ok = status->code == CODE_DATA_LOSS || status->code == CODE_UNSUPPORTED;
        manifest_free(&manifest);
        if (!ok)
            return false;
    }
    return true;
}

/* A job that is a trial by itself, and keeps its latest, is decided by its own checkpoints. */
static bool needs_other_jobs(const struct survey *survey)
{
    struct retention counts = survey->errand->store.config->retention;
    bool needs = counts.experiment_best > 0 || counts.trial_latest == 0;
    for (size_t i = 0; i < survey->count; i++)
        needs |= strcmp(survey->summaries[i].trial.text, survey->errand->order->job) != 0;
    return needs;
}

/* To miss some of another job's checkpoints can only make more be kept. */
static bool survey_other_jobs(struct survey *survey, struct status *status)
{
    struct errand *errand = survey->errand;
    survey->others = catalogs_of_all(&errand->store, &survey->other_count, status);
    for (size_t i = 0; survey->others && i < survey->other_count; i++) {
        struct catalog *other = &survey->others[i];
        if (strcmp(other->folder.text, errand->catalog.folder.text) == 0 ||
            survey_job(survey, other, status))
            continue;
        if (!store_goes_on(&errand->store, status))
            return false;
        log_line(&errand->log, LOG_WARNING, "retention passes over job '%s': %s", other->job.text,
                 status->message);
    }
    return survey->others;
}

/* By experiment, then oldest first. */
static int compare_summaries(const void *left, const void *right)
{
    const struct summary *a = left;
    const struct summary *b = right;
    int order = strcmp(a->experiment.text, b->experiment.text);
    if (order == 0)
        order = strcmp(a->time, b->time);
    if (order == 0)
        order = strcmp(a->catalog->folder.text, b->catalog->folder.text);
    return order ? order : (a->stored->id > b->stored->id) - (a->stored->id < b->stored->id);
}

static void remove_checkpoint(struct errand *errand, const struct stored *stored, const char *why)
{
    struct status status;
    if (stored_remove(stored, &errand->store, &status))
        log_line(&errand->log, LOG_INFO, "removed %s, which %s",
                 store_locate(&errand->store, stored->folder.text).text, why);
    else if (status.code != CODE_CANCELLED)
        log_line(&errand->log, LOG_WARNING, "retention failed: %s", status.message);
}

static bool is_concerned(const struct survey *survey, const struct summary *summaries, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (summaries[i].catalog == &survey->errand->catalog &&
            (!survey->committed || survey->committed->id == summaries[i].stored->id))
            return true;
    return false;
}

static bool prune_experiment(struct errand *errand, const struct summary *summaries, size_t count,
                             struct status *status)
{
    struct candidate *candidates = calloc(count, sizeof *candidates);
    if (!candidates)
        return fail_memory(status);
    for (size_t i = 0; i < count; i++) {
        const struct summary *summary = &summaries[i];
        candidates[i] = (struct candidate){
            .job = summary->catalog->folder.text,
            .trial = summary->trial.text,
            .metric = summary->metric.text[0] ? summary->metric.text : NULL,
            .value = summary->value,
            .larger_is_better = summary->larger_is_better,
            .retired = summary->stored->id <= summary->catalog->retired_id,
        };
    }
    retention_apply_rule(errand->store.config->retention, candidates, count);
    retention_spare(candidates, count);
    for (size_t i = 0; i < count; i++)
        if (!candidates[i].keep)
            remove_checkpoint(errand, summaries[i].stored, "retention no longer keeps");
    free(candidates);
    return true;
}

static void clear_unfinished(struct errand *errand, uint64_t before)
{
    const struct catalog *catalog = &errand->catalog;
    for (size_t i = 0; i < catalog->count && catalog->checkpoints[i].id < before; i++) {
        const struct stored *stored = &catalog->checkpoints[i];
        bool any_ours = false;
        for (size_t k = 0; k < stored->file_count; k++)
            any_ours |= layout_is_ours(stored->files[k].name);
        if (!any_ours)
            errand->store.kind->remove_if_empty(&errand->store, stored->folder.text);
        else if (!stored_is_finished(stored))
            remove_checkpoint(errand, stored, "was never finished");
    }
}

static bool prune(struct survey *survey, struct status *status)
{
    struct errand *errand = survey->errand;
    if (!survey_job(survey, &errand->catalog, status))
        return false;
    clear_unfinished(errand,
                     survey->committed ? survey->committed->id : errand->catalog.retired_id + 1);
    if (needs_other_jobs(survey) && !survey_other_jobs(survey, status))
        return false;
    const struct summary *summaries = survey->summaries;
    qsort(survey->summaries, survey->count, sizeof *summaries, compare_summaries);
    for (size_t first = 0, end = 0; first < survey->count; first = end) {
        while (end < survey->count &&
               strcmp(summaries[end].experiment.text, summaries[first].experiment.text) == 0)
            end++;
        if (is_concerned(survey, summaries + first, end - first) &&
            !prune_experiment(errand, summaries + first, end - first, status))
            return false;
    }
    return true;
}

void errand_prune(struct errand *errand, const struct manifest *committed)
{
    struct survey survey = {.errand = errand, .committed = committed};
    struct status status;
    if (!prune(&survey, &status) && status.code != CODE_CANCELLED)
        log_line(&errand->log, LOG_WARNING, "retention failed: %s", status.message);
    for (size_t i = 0; i < survey.other_count; i++)
        catalog_free(&survey.others[i]);
    free(survey.others);
    free(survey.summaries);
}
