#include "server/metrics.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "common/base/text.h"
#include "stepwell/v1/state.pb-c.h"

struct page {
    struct evbuffer *out;
    const char *name; /* of the family in hand */
};

static void begin(struct page *page, const char *name, const char *type, const char *help)
{
    page->name = name;
    evbuffer_add_printf(page->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

/* Prometheus takes the label "job" for itself. `labels` are ours, and need no escaping. */
static void add(const struct page *page, const char *job, const char *labels, double value)
{
    evbuffer_add_printf(page->out, "%s{%s", page->name, job ? "job_name=\"" : "");
    for (const char *at = job; at && *at; at++)
        evbuffer_add_printf(page->out, "%s%c", *at == '"' || *at == '\\' || *at == '\n' ? "\\" : "",
                            *at == '\n' ? 'n' : *at);
    evbuffer_add_printf(page->out, "%s%s} %.15g\n",
                        !job      ? ""
                        : *labels ? "\","
                                  : "\"",
                        labels, isnan(value) ? NAN : value);
}

/* ---- Any shard's */

static double resident_bytes(void)
{
    char line[128] = "";
    char *resident;
    FILE *file = fopen("/proc/self/statm", "re");
    bool read = file && fgets(line, sizeof line, file);
    if (file)
        fclose(file);
    strtod(line, &resident);
    return read ? strtod(resident, NULL) * (double)sysconf(_SC_PAGESIZE) : NAN;
}

static void add_by_transport(const struct page *page, const uint64_t *bytes)
{
    add(page, NULL, "transport=\"grpc\"", (double)bytes[WIRE__TRANSPORT__TRANSPORT_GRPC]);
    add(page, NULL, "transport=\"shared_memory\"",
        (double)bytes[WIRE__TRANSPORT__TRANSPORT_SHARED_MEMORY]);
    add(page, NULL, "transport=\"device_memory\"",
        (double)bytes[WIRE__TRANSPORT__TRANSPORT_DEVICE_MEMORY]);
}

static void write_shard(struct page *page, const struct shard *shard)
{
    struct shard_counts counts = shard_count(shard);
    begin(page, "stepwell_received_bytes_total", "counter",
          "Gradients and weights that trainers have pushed to this shard.");
    add_by_transport(page, counts.received_bytes);
    begin(page, "stepwell_sent_bytes_total", "counter",
          "Weights that this shard has given trainers.");
    add_by_transport(page, counts.sent_bytes);
    begin(page, "stepwell_applying_seconds_total", "counter",
          "Time that this shard has spent on updates.");
    add(page, NULL, "", (double)counts.applying_ms / 1000);
    begin(page, "stepwell_state_bytes", "gauge", "Master weights and moments on this shard.");
    add(page, NULL, "", (double)counts.held_bytes);
    begin(page, "process_resident_memory_bytes", "gauge",
          "Host memory in use, trainers' regions included.");
    add(page, NULL, "", resident_bytes());
}

/* ---- The lead's */

static void add_steps(const struct page *page, const Wire__JobStatus *job)
{
    add(page, job->name, "", (double)job->step);
}

static void add_skips(const struct page *page, const Wire__JobStatus *job)
{
    add(page, job->name, "", (double)job->skipped_steps);
}

static void add_retries(const struct page *page, const Wire__JobStatus *job)
{
    add(page, job->name, "", (double)job->retries);
}

static void add_times(const struct page *page, const Wire__JobStatus *job)
{
    add(page, job->name, "phase=\"computing\"", job->times->computing);
    add(page, job->name, "phase=\"straggling\"", job->times->straggling);
    add(page, job->name, "phase=\"pushing\"", job->times->pushing);
    add(page, job->name, "phase=\"paused\"", job->times->paused);
}

static void add_lateness(const struct page *page, const Wire__JobStatus *job)
{
    for (size_t i = 0; i < job->n_trainers; i++) {
        char rank[32];
        text_format(rank, sizeof rank, "rank=\"%u\"", job->trainers[i]->rank);
        add(page, job->name, rank, job->trainers[i]->late_seconds);
    }
}

static void add_trainers(const struct page *page, const Wire__JobStatus *job)
{
    add(page, job->name, "", (double)job->n_trainers);
}

static void add_waiting(const struct page *page, const Wire__JobStatus *job)
{
    add(page, job->name, "", (double)job->waiting_seconds);
}

static void add_failure(const struct page *page, const Wire__JobStatus *job)
{
    add(page, job->name, "", job->phase == WIRE__JOB_STATUS__PHASE__PHASE_FAILED);
}

static void add_norm(const struct page *page, const Wire__JobStatus *job)
{
    add(page, job->name, "", job->gradient_norm);
}

static void add_checkpoint_age(const struct page *page, const Wire__JobStatus *job)
{
    struct tm saved = {0};
    if (job->checkpoint && strptime(job->checkpoint->time, "%Y-%m-%dT%H:%M:%S", &saved))
        add(page, job->name, "", difftime(time(NULL), timegm(&saved)));
}

static void add_failed_saves(const struct page *page, const Wire__JobStatus *job)
{
    add(page, job->name, "", (double)job->failed_saves);
}

static void add_save_failing(const struct page *page, const Wire__JobStatus *job)
{
    add(page, job->name, "", *job->save_failure != '\0');
}

static const struct {
    const char *name;
    const char *type;
    const char *help;
    void (*add)(const struct page *page, const Wire__JobStatus *job);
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

static void write_cluster(struct page *page, const Wire__GetStatusResponse *status)
{
    size_t away = 0;
    for (size_t i = 0; i < status->n_shards; i++)
        away += !status->shards[i]->connected;
    begin(page, "stepwell_shards_away", "gauge", "Shards that the lead has no connection to.");
    add(page, NULL, "", (double)away);
    for (size_t family = 0; family < sizeof JOB_FAMILIES / sizeof *JOB_FAMILIES; family++) {
        begin(page, JOB_FAMILIES[family].name, JOB_FAMILIES[family].type,
              JOB_FAMILIES[family].help);
        for (size_t i = 0; i < status->n_jobs; i++)
            JOB_FAMILIES[family].add(page, status->jobs[i]);
    }
}

bool metrics_write(struct evbuffer *out, const struct shard *shard, struct lead *lead)
{
    struct page page = {.out = out};
    write_shard(&page, shard);
    struct message *status = lead ? lead_observe(lead) : NULL;
    if (status)
        write_cluster(&page, (const Wire__GetStatusResponse *)status->body);
    bool ok = status || !lead;
    message_free(status);
    return ok;
}
