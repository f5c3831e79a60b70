#include "client/cli/call.h"

#include <string.h>
#include <unistd.h>

#include "common/base/system.h"
#include "common/wire/frame.h"
#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"
#include "storage/storage_service.h"

enum {
    PROBE_AFTER_MS = 250,
    LEAD_WAIT_MS = 50,
    STORAGE_WAIT_MICROSECONDS = 200,
};

static void print_log_line(void *bar, enum log_level level, const char *line)
{
    if (level == LOG_INFO)
        return;
    progress_bar_clear(bar);
    fprintf(stderr, "stepwell: %s\n", line);
}

bool source_open(struct source *source, const struct arguments *arguments, struct status *status)
{
    *source = (struct source){.arguments = arguments};
    progress_bar_start(&source->bar);
    if (arguments->storage)
        source->service = storage_service_open(arguments->storage,
                                               (struct log){print_log_line, &source->bar}, status);
    else if (credentials_load_caller(&source->credentials, &arguments->credentials, status))
        source->rpc = rpc_open(&source->credentials, status);
    if (!source->rpc)
        credentials_free(&source->credentials);
    if (!source->service)
        return source->rpc;
    uint64_t unused;
    storage_service_set_limits(
        source->service,
        (struct storage_service_limits){arguments->timeout_ms, UINT64_MAX, "--timeout"});
    return storage_service_probe(source->service, WIRE__STORAGE_REQUEST__KIND__KIND_CHECK, &unused,
                                 status);
}

static void end_call(struct source *source)
{
    link_close(source->link, NULL);
    link_close(source->probe, NULL);
    source->link = source->probe = NULL;
}

void source_close(struct source *source)
{
    progress_bar_clear(&source->bar);
    end_call(source);
    rpc_close(source->rpc);
    credentials_free(&source->credentials);
    storage_service_close(source->service);
}

static void on_frame(struct source *source)
{
    source->heard_ms = system_now_ms();
    source->probed_ms = 0;
}

static bool begin_call(struct source *source, struct link *link, struct status *status)
{
    end_call(source);
    source->link = link;
    return link || fail_memory(status);
}

bool call_lead(struct source *source, const struct rpc_method *method,
               const ProtobufCMessage *request, struct status *status)
{
    struct link *link = rpc_dial(source->rpc, source->arguments->address, method, false);
    if (!begin_call(source, link, status))
        return false;
    link_send(link, request, NULL);
    return true;
}

bool call_storage(struct source *source, const Wire__StorageRequest *request, struct status *status)
{
    if (!begin_call(source, storage_service_call(source->service), status))
        return false;
    frame_send(source->link, (struct round_id){0}, &request->base, NULL);
    return true;
}

/* ---- Waiting */

static void show_activity(struct source *source, const Wire__GetStatusResponse *cluster)
{
    const char *name = source->arguments->job;
    for (size_t i = 0; i < cluster->n_jobs; i++) {
        const Wire__JobStatus *job = cluster->jobs[i];
        if (job->activity[0] && (name ? strcmp(name, job->name) == 0 : cluster->n_jobs == 1))
            progress_bar_say(&source->bar, "job '%s': %s", job->name, job->activity);
    }
}

/* It names no job, since the call may be about one that the lead does not have. */
static void start_probe(struct source *source)
{
    static const Wire__GetStatusRequest request = WIRE__GET_STATUS_REQUEST__INIT;
    source->probe = rpc_dial(source->rpc, source->arguments->address, &METHOD_GET_STATUS, false);
    if (source->probe)
        link_send(source->probe, &request.base, NULL);
    source->probed_ms = system_now_ms();
}

/* Returns how long the lead has been silent. That counts from a probe, so that time for which this
 * program was stopped, or was writing, is not held against the lead. */
static uint64_t wait_for_lead(struct source *source)
{
    rpc_wait(source->rpc, LEAD_WAIT_MS);
    if (source->probe && source->probe->waiting) {
        show_activity(source, link_peek(source->probe));
        on_frame(source);
    }
    if (!source->probed_ms) {
        link_close(source->probe, NULL);
        source->probe = NULL;
        if (system_now_ms() - source->heard_ms >= PROBE_AFTER_MS)
            start_probe(source);
    }
    return source->probed_ms ? system_now_ms() - source->probed_ms : 0;
}

/* The archive has its own deadlines, since only it knows whether the storage is getting on. */
static void wait_for_storage(struct source *source)
{
    if (!storage_service_poll(source->service))
        usleep(STORAGE_WAIT_MICROSECONDS);
}

/* UNAVAILABLE is gRPC's word for a broken connection, but also the lead's for a lost shard or a
 * failed disk. */
static bool lead_answers(struct source *source)
{
    link_close(source->probe, NULL);
    start_probe(source);
    const struct link *probe = source->probe;
    while (probe && !probe->waiting && !probe->ended &&
           system_now_ms() - source->probed_ms < source->arguments->timeout_ms)
        rpc_wait(source->rpc, LEAD_WAIT_MS);
    return probe && probe->waiting;
}

static void explain_end(struct source *source, struct status *status)
{
    const char *address = source->arguments->address;
    const struct status *cause = &source->link->status;
    if (source->service)
        *status = *cause;
    else if (cause->code == CODE_UNAVAILABLE && !lead_answers(source))
        status_set(status, cause->code,
                   "cannot reach %s; start stepwell-server there, or give the lead's address in "
                   "--address or STEPWELL_ADDRESS (%s)",
                   address, cause->message);
    else
        status_set(status, cause->code, "%s: %s", address, cause->message);
}

bool call_next(struct source *source, struct message **answer, struct status *status)
{
    struct link *link = source->link;
    *answer = NULL;
    on_frame(source);
    progress_bar_tick(&source->bar);
    for (; !link->waiting && !link->ended; progress_bar_tick(&source->bar)) {
        if (source->service)
            wait_for_storage(source);
        else if (wait_for_lead(source) >= source->arguments->timeout_ms)
            return fail(
                status, CODE_DEADLINE,
                "%s did not answer within %g seconds; check the lead's log, or raise --timeout",
                source->arguments->address, (double)source->arguments->timeout_ms / 1000);
    }
    *answer = link_take(link);
    if (*answer || link->status.code == CODE_OK)
        return true;
    explain_end(source, status);
    return false;
}

struct message *call_expect(struct source *source, struct status *status)
{
    struct message *answer;
    if (call_next(source, &answer, status) && !answer)
        status_set(status, CODE_INTERNAL,
                   "%s ended its answer early; check that it is Stepwell's, and of this release",
                   source->rpc ? source->arguments->address
                               : storage_service_location(source->service));
    return answer;
}

struct message *ask(const struct arguments *arguments, const char *doing,
                    const struct rpc_method *method, const ProtobufCMessage *request,
                    struct status *status)
{
    struct source source;
    struct message *answer = NULL;
    if (source_open(&source, arguments, status) && call_lead(&source, method, request, status)) {
        progress_bar_say(&source.bar, "%s", doing);
        answer = call_expect(&source, status);
    }
    source_close(&source);
    return answer;
}
