/* stepwell top: repeatedly shows each job's speed, its straggler and its largest gradients. */
#include <inttypes.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "client/cli/endpoint.h"
#include "client/cli/safe.h"
#include "common/base/system.h"
#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    TENSORS_SHOWN = 5
};

#define CLEAR_SCREEN "\033[H\033[2J"

struct status_sample {
    struct message *status;
    uint64_t time_ms;
};

static struct message *call_and_wait(struct cli_endpoint *endpoint, const struct rpc_method *method,
                                     const ProtobufCMessage *request, struct status *status)
{
    if (!call_lead(endpoint, method, request, status))
        return NULL;
    return call_expect(endpoint, status);
}

static const Wire__GetStatusResponse *status_of(const struct status_sample *sample)
{
    return (const Wire__GetStatusResponse *)sample->status->body;
}

static bool take_sample(struct cli_endpoint *endpoint, struct status_sample *sample,
                        struct status *status)
{
    Wire__GetStatusRequest request = WIRE__GET_STATUS_REQUEST__INIT;
    request.job = endpoint->arguments->job ? endpoint->arguments->job : "";
    sample->status = call_and_wait(endpoint, &METHOD_GET_STATUS, &request.base, status);
    sample->time_ms = system_now_ms();
    return sample->status != NULL;
}

/* Returns the job's status in the earlier sample. Returns `job` itself if the job was not there, or
 * has since been rolled back. */
static const Wire__JobStatus *find_earlier(const struct status_sample *before,
                                           const Wire__JobStatus *job)
{
    for (size_t i = 0; i < status_of(before)->n_jobs; i++) {
        const Wire__JobStatus *earlier = status_of(before)->jobs[i];
        if (earlier->epoch == job->epoch && earlier->step <= job->step)
            return earlier;
    }
    return job;
}

/* Returns how many seconds the other members have waited for a trainer since the earlier sample. */
static double lateness_since(const Wire__JobStatus *earlier, const Wire__TrainerStatus *trainer)
{
    for (size_t i = 0; i < earlier->n_trainers; i++)
        if (earlier->trainers[i]->rank == trainer->rank &&
            earlier->trainers[i]->late_seconds <= trainer->late_seconds)
            return trainer->late_seconds - earlier->trainers[i]->late_seconds;
    return trainer->late_seconds;
}

static void print_pace(FILE *out, const Wire__JobStatus *job, const Wire__JobStatus *earlier,
                       double seconds)
{
    fprintf(out, "Job '%s': step %" PRIu64 ", %.3g steps a second, %zu of %u trainers\n",
            safe(job->name).text, job->step, (double)(job->step - earlier->step) / seconds,
            job->n_trainers, job->world_size);
    const Wire__TrainerStatus *straggler = NULL;
    double most = 0;
    for (size_t i = 0; i < job->n_trainers; i++) {
        if (lateness_since(earlier, job->trainers[i]) > most) {
            straggler = job->trainers[i];
            most = lateness_since(earlier, straggler);
        }
    }
    if (straggler)
        fprintf(out, "  straggler  rank %u (%s), waited for %.0f%% of the time\n", straggler->rank,
                safe(straggler->process).text, most < seconds ? 100 * most / seconds : 100);
    if (job->waiting_seconds > 0)
        fprintf(out, "  waiting    %" PRIu64 " s for %s\n", job->waiting_seconds,
                safe(job->waiting_for).text);
}

/* Prints a job's largest gradient norms. It prints nothing if the call fails, as it does when the
 * job has gone since the sample. */
static void print_norms(FILE *out, struct cli_endpoint *endpoint, const Wire__JobStatus *job)
{
    Wire__GetGradientNormsRequest request = WIRE__GET_GRADIENT_NORMS_REQUEST__INIT;
    request.job = job->name;
    request.limit = TENSORS_SHOWN;
    struct status ignored;
    struct message *answer =
        call_and_wait(endpoint, &METHOD_GET_GRADIENT_NORMS, &request.base, &ignored);
    if (!answer)
        return;
    const Wire__GetGradientNormsResponse *norms = (const void *)answer->body;
    if (norms->step > 0)
        fprintf(out, "  gradient   %-10.4g at step %" PRIu64 "\n", norms->norm, norms->step);
    for (size_t i = 0; i < norms->n_tensors; i++)
        fprintf(out, "             %-10.4g %s\n", norms->tensors[i]->norm,
                safe(norms->tensors[i]->tensor).text);
    message_free(answer);
}

/* Prints one view. The whole view is built in memory first, since each job's norms take a step to
 * arrive. */
static bool show(struct cli_endpoint *endpoint, const struct status_sample *before,
                 const struct status_sample *now, struct status *status)
{
    char *text = NULL;
    size_t bytes;
    FILE *out = open_memstream(&text, &bytes);
    if (!out)
        return fail_memory(status);
    if (status_of(now)->n_jobs == 0)
        fputs("No jobs.\n", out);
    for (size_t i = 0; i < status_of(now)->n_jobs; i++) {
        const Wire__JobStatus *job = status_of(now)->jobs[i];
        print_pace(out, job, find_earlier(before, job),
                   (double)(now->time_ms - before->time_ms) / 1000);
        print_norms(out, endpoint, job);
    }
    if (fclose(out) != 0) {
        free(text);
        return fail_memory(status);
    }
    printf("%s%s\n", isatty(STDOUT_FILENO) ? CLEAR_SCREEN : "", text);
    free(text);
    if (fflush(stdout) != 0)
        return fail(status, CODE_CANCELLED, "nobody is reading");
    return true;
}

static int run(const struct arguments *arguments, struct status *status)
{
    struct cli_endpoint endpoint;
    struct status_sample before = {0};
    struct timespec pause = {(time_t)(arguments->interval_ms / 1000),
                             (long)(arguments->interval_ms % 1000) * 1000000};
    bool ok = endpoint_open(&endpoint, arguments, status);
    if (ok)
        ok = take_sample(&endpoint, &before, status);
    for (uint32_t shown = 0; ok && (arguments->count == 0 || shown < arguments->count); shown++) {
        struct status_sample now;
        nanosleep(&pause, NULL);
        ok = take_sample(&endpoint, &now, status);
        if (ok)
            ok = show(&endpoint, &before, &now, status);
        message_free(before.status);
        before = now;
    }
    message_free(before.status);
    endpoint_close(&endpoint);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static const struct flag FLAGS[] = {
    {"job", FLAG_TEXT, ARGUMENT(job), "NAME", .help = "Show this job alone."},
    {"interval", FLAG_SECONDS, ARGUMENT(interval_ms), "SECONDS", "2", .least = 0.1, .most = 86400,
     .no_variable = true, .help = "How long to wait between views."},
    {"count", FLAG_NUMBER, ARGUMENT(count), "N", "0", .most = UINT32_MAX, .no_variable = true,
     .help = "Stop after this many. 0 means never."},
    CLUSTER_FLAGS,
    {0},
};

const struct command COMMAND_TOP = {
    .name = "top",
    .brief = "Watch each job's pace, its straggler and its largest gradients",
    .usage.program = "stepwell top",
    .usage.summary = "Shows, again and again, each job's steps a second, the trainer that the "
                     "others wait for most, and the tensors with the largest gradients.",
    .usage.flags = FLAGS,
    .run = run,
};
