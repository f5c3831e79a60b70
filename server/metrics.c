#include "server/metrics.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "common/base/text.h"
#include "stepwell/v1/state.pb-c.h"

struct metrics_page {
    struct evbuffer *out;
    const char *family; /* the name of the metric whose samples are being written */
};

static void begin_family(struct metrics_page *page, const char *name, const char *type,
                         const char *help)
{
    page->family = name;
    evbuffer_add_printf(page->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void add_escaped(struct evbuffer *out, const char *label_value)
{
    for (const char *letter = label_value; *letter; letter++) {
        if (*letter == '\n')
            evbuffer_add_printf(out, "\\n");
        else if (*letter == '"' || *letter == '\\')
            evbuffer_add_printf(out, "\\%c", *letter);
        else
            evbuffer_add_printf(out, "%c", *letter);
    }
}

/* Writes one sample of the current family. `job` may be NULL. `labels` may be empty, and comes from
 * this file, so it needs no escaping. */
static void add_sample(const struct metrics_page *page, const char *job, const char *labels,
                       double value)
{
    evbuffer_add_printf(page->out, "%s{", page->family);
    if (job) {
        /* The label is not called "job", because Prometheus uses that name itself. */
        evbuffer_add_printf(page->out, "job_name=\"");
        add_escaped(page->out, job);
        evbuffer_add_printf(page->out, "\"%s", *labels ? "," : "");
    }
    /* A NaN with its sign bit set would be printed as "-nan". */
    evbuffer_add_printf(page->out, "%s} %.15g\n", labels, isnan(value) ? NAN : value);
}

/* ---- The metrics that every shard has */

/* Returns the process's resident memory, or NaN if that cannot be read. */
static double resident_bytes(void)
{
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file)
        return NAN;
    char line[128];
    bool has_line = fgets(line, sizeof line, file) != NULL;
    fclose(file);
    if (!has_line)
        return NAN;
    /* The line's second number is the count of resident pages. */
    char *after_first;
    strtod(line, &after_first);
    return strtod(after_first, NULL) * (double)sysconf(_SC_PAGESIZE);
}

static void add_by_transport(const struct metrics_page *page, const uint64_t *bytes)
{
    add_sample(page, NULL, "transport=\"grpc\"", (double)bytes[WIRE__TRANSPORT__TRANSPORT_GRPC]);
    add_sample(page, NULL, "transport=\"shared_memory\"",
               (double)bytes[WIRE__TRANSPORT__TRANSPORT_SHARED_MEMORY]);
    add_sample(page, NULL, "transport=\"device_memory\"",
               (double)bytes[WIRE__TRANSPORT__TRANSPORT_DEVICE_MEMORY]);
}

static void write_shard(struct metrics_page *page, const struct shard *shard)
{
    struct shard_counts counts = shard_get_counts(shard);
    begin_family(page, "stepwell_received_bytes_total", "counter",
                 "Gradients and weights that trainers have pushed to this shard.");
    add_by_transport(page, counts.received_bytes);
    begin_family(page, "stepwell_sent_bytes_total", "counter",
                 "Weights that this shard has given trainers, with differences at their own size.");
    add_by_transport(page, counts.sent_bytes);
    begin_family(page, "stepwell_read_bytes_total", "counter",
                 "State that this shard has given readers, with differences at their own size.");
    add_sample(page, NULL, "", (double)counts.read_bytes);
    begin_family(page, "stepwell_refused_differences_total", "counter",
                 "Times that a trainer could not use a difference, and was sent whole weights.");
    add_sample(page, NULL, "", (double)counts.refused_differences);
    begin_family(page, "stepwell_applying_seconds_total", "counter",
                 "Time that this shard has spent on updates.");
    add_sample(page, NULL, "", (double)counts.applying_ms / 1000);
    begin_family(page, "stepwell_state_bytes", "gauge",
                 "Master weights and moments on this shard.");
    add_sample(page, NULL, "", (double)counts.held_bytes);
    begin_family(page, "process_resident_memory_bytes", "gauge",
                 "Host memory in use, trainers' regions included.");
    add_sample(page, NULL, "", resident_bytes());
}

/* ---- The metrics that only the lead has */

static void add_steps(const struct metrics_page *page, const Wire__JobStatus *job)
{
    add_sample(page, job->name, "", (double)job->step);
}

static void add_skips(const struct metrics_page *page, const Wire__JobStatus *job)
{
    add_sample(page, job->name, "", (double)job->skipped_steps);
}

static void add_retries(const struct metrics_page *page, const Wire__JobStatus *job)
{
    add_sample(page, job->name, "", (double)job->retries);
}

static void add_times(const struct metrics_page *page, const Wire__JobStatus *job)
{
    add_sample(page, job->name, "phase=\"computing\"", job->times->computing);
    add_sample(page, job->name, "phase=\"straggling\"", job->times->straggling);
    add_sample(page, job->name, "phase=\"pushing\"", job->times->pushing);
    add_sample(page, job->name, "phase=\"paused\"", job->times->paused);
}

static void add_lateness(const struct metrics_page *page, const Wire__JobStatus *job)
{
    for (size_t i = 0; i < job->n_trainers; i++) {
        char rank[32];
        text_format(rank, sizeof rank, "rank=\"%u\"", job->trainers[i]->rank);
        add_sample(page, job->name, rank, job->trainers[i]->late_seconds);
    }
}

static void add_trainers(const struct metrics_page *page, const Wire__JobStatus *job)
{
    add_sample(page, job->name, "", (double)job->n_trainers);
}

static void add_waiting(const struct metrics_page *page, const Wire__JobStatus *job)
{
    add_sample(page, job->name, "", (double)job->waiting_seconds);
}

static void add_failure(const struct metrics_page *page, const Wire__JobStatus *job)
{
    add_sample(page, job->name, "", job->phase == WIRE__JOB_STATUS__PHASE__PHASE_FAILED);
}

static void add_norm(const struct metrics_page *page, const Wire__JobStatus *job)
{
    add_sample(page, job->name, "", job->gradient_norm);
}

static void add_checkpoint_age(const struct metrics_page *page, const Wire__JobStatus *job)
{
    struct tm saved = {0};
    if (job->checkpoint && strptime(job->checkpoint->time, "%Y-%m-%dT%H:%M:%S", &saved))
        add_sample(page, job->name, "", difftime(time(NULL), timegm(&saved)));
}

static void add_failed_saves(const struct metrics_page *page, const Wire__JobStatus *job)
{
    add_sample(page, job->name, "", (double)job->failed_saves);
}

static void add_save_failing(const struct metrics_page *page, const Wire__JobStatus *job)
{
    add_sample(page, job->name, "", *job->save_failure != '\0');
}

static const struct {
    const char *name;
    const char *type;
    const char *help;
    void (*add)(const struct metrics_page *page, const Wire__JobStatus *job);
} JOB_FAMILIES[] = {
    {"stepwell_step", "gauge", "The job's step count, which a rollback lowers.", add_steps},
    {"stepwell_skipped_steps_total", "counter", "Steps skipped for a gradient that was not finite.",
     add_skips},
    {"stepwell_retries_total", "counter", "Rounds that were given up and made again.", add_retries},
    {"stepwell_phase_seconds_total", "counter", "Time in each phase of a step.", add_times},
    {"stepwell_trainer_late_seconds_total", "counter",
     "How long others have waited for this trainer.", add_lateness},
    {"stepwell_trainers", "gauge", "The job's members.", add_trainers},
    {"stepwell_waiting_seconds", "gauge", "How long the open round has kept a trainer waiting.",
     add_waiting},
    {"stepwell_failed", "gauge", "1 if the job has lost its state.", add_failure},
    {"stepwell_gradient_norm", "gauge",
     "Of the mean gradient, at the last clip or after the last scrape.", add_norm},
    {"stepwell_checkpoint_age_seconds", "gauge", "Since the job's last checkpoint was finished.",
     add_checkpoint_age},
    {"stepwell_checkpoint_failures_total", "counter", "Attempts to save the job that have failed.",
     add_failed_saves},
    {"stepwell_checkpoint_failing", "gauge", "1 if the last attempt to save the job failed.",
     add_save_failing},
};

static void write_cluster(struct metrics_page *page, const Wire__GetStatusResponse *status)
{
    size_t away = 0;
    for (size_t i = 0; i < status->n_shards; i++)
        away += !status->shards[i]->connected;
    begin_family(page, "stepwell_shards_away", "gauge",
                 "Shards that the lead has no connection to.");
    add_sample(page, NULL, "", (double)away);
    for (size_t family = 0; family < sizeof JOB_FAMILIES / sizeof *JOB_FAMILIES; family++) {
        begin_family(page, JOB_FAMILIES[family].name, JOB_FAMILIES[family].type,
                     JOB_FAMILIES[family].help);
        for (size_t i = 0; i < status->n_jobs; i++)
            JOB_FAMILIES[family].add(page, status->jobs[i]);
    }
}

bool metrics_write(struct evbuffer *out, const struct shard *shard, struct lead *lead)
{
    struct metrics_page page = {.out = out};
    write_shard(&page, shard);
    if (!lead)
        return true;
    struct message *status = lead_observe(lead);
    if (!status)
        return false;
    write_cluster(&page, (const Wire__GetStatusResponse *)status->body);
    message_free(status);
    return true;
}
