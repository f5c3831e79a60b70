#include "client/cli/endpoint.h"

#include <string.h>
#include <unistd.h>

#include "common/base/system.h"
#include "common/wire/frame.h"
#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"
#include "storage/storage_service.h"

enum {
    PROBE_AFTER_MS = 250,
    LEAD_POLL_MS = 50,
    STORAGE_POLL_MICROSECONDS = 200,
};

static void print_log_line(void *bar, enum log_level level, const char *line)
{
    if (level == LOG_INFO)
        return;
    progress_bar_clear(bar);
    fprintf(stderr, "stepwell: %s\n", line);
}

static bool open_storage(struct cli_endpoint *endpoint, struct status *status)
{
    const struct arguments *arguments = endpoint->arguments;
    endpoint->service = storage_service_open(arguments->storage,
                                             (struct log){print_log_line, &endpoint->bar}, status);
    if (!endpoint->service)
        return false;
    storage_service_set_limits(
        endpoint->service,
        (struct storage_service_limits){arguments->timeout_ms, UINT64_MAX, "--timeout"});
    uint64_t unused;
    return storage_service_probe(endpoint->service, WIRE__STORAGE_REQUEST__KIND__KIND_CHECK,
                                 &unused, status);
}

bool endpoint_open(struct cli_endpoint *endpoint, const struct arguments *arguments,
                   struct status *status)
{
    *endpoint = (struct cli_endpoint){.arguments = arguments};
    progress_bar_start(&endpoint->bar);
    if (arguments->storage)
        return open_storage(endpoint, status);
    if (credentials_load_caller(&endpoint->credentials, &arguments->credentials, status))
        endpoint->rpc = rpc_open(&endpoint->credentials, status);
    if (!endpoint->rpc) {
        credentials_free(&endpoint->credentials);
        return false;
    }
    return true;
}

static void end_call(struct cli_endpoint *endpoint)
{
    link_close(endpoint->link, NULL);
    link_close(endpoint->probe, NULL);
    endpoint->link = endpoint->probe = NULL;
}

void endpoint_close(struct cli_endpoint *endpoint)
{
    progress_bar_clear(&endpoint->bar);
    end_call(endpoint);
    rpc_close(endpoint->rpc);
    credentials_free(&endpoint->credentials);
    storage_service_close(endpoint->service);
}

static void reset_silence(struct cli_endpoint *endpoint)
{
    endpoint->heard_ms = system_now_ms();
    endpoint->probed_ms = 0;
}

static bool begin_call(struct cli_endpoint *endpoint, struct link *link, struct status *status)
{
    end_call(endpoint);
    endpoint->link = link;
    if (!link)
        return fail_memory(status);
    return true;
}

bool call_lead(struct cli_endpoint *endpoint, const struct rpc_method *method,
               const ProtobufCMessage *request, struct status *status)
{
    struct link *link = rpc_dial(endpoint->rpc, endpoint->arguments->address, method, false);
    if (!begin_call(endpoint, link, status))
        return false;
    link_send(link, request, NULL);
    return true;
}

bool call_storage(struct cli_endpoint *endpoint, const Wire__StorageRequest *request,
                  struct status *status)
{
    if (!begin_call(endpoint, storage_service_call(endpoint->service), status))
        return false;
    frame_send(endpoint->link, (struct round_id){0}, &request->base, NULL);
    return true;
}

/* ---- Waiting */

static void show_activity(struct cli_endpoint *endpoint, const Wire__GetStatusResponse *cluster)
{
    const char *name = endpoint->arguments->job;
    for (size_t i = 0; i < cluster->n_jobs; i++) {
        const Wire__JobStatus *job = cluster->jobs[i];
        if (job->activity[0] && (name ? strcmp(name, job->name) == 0 : cluster->n_jobs == 1))
            progress_bar_say(&endpoint->bar, "job '%s': %s", job->name, job->activity);
    }
}

/* Asks the lead for its status. The request names no job, since the command's call may be about a
 * job that the lead does not have. */
static void start_probe(struct cli_endpoint *endpoint)
{
    static const Wire__GetStatusRequest request = WIRE__GET_STATUS_REQUEST__INIT;
    endpoint->probe =
        rpc_dial(endpoint->rpc, endpoint->arguments->address, &METHOD_GET_STATUS, false);
    if (endpoint->probe)
        link_send(endpoint->probe, &request.base, NULL);
    endpoint->probed_ms = system_now_ms();
}

/* Waits briefly for the lead, and returns how long it has been silent. Silence counts from the
 * start of a probe, so that time in which this program was stopped, or was writing, is not held
 * against the lead. */
static uint64_t wait_for_lead(struct cli_endpoint *endpoint)
{
    rpc_wait(endpoint->rpc, LEAD_POLL_MS);
    if (endpoint->probe && endpoint->probe->waiting) {
        show_activity(endpoint, link_peek(endpoint->probe));
        reset_silence(endpoint);
    }
    if (!endpoint->probed_ms) {
        link_close(endpoint->probe, NULL);
        endpoint->probe = NULL;
        if (system_now_ms() - endpoint->heard_ms >= PROBE_AFTER_MS)
            start_probe(endpoint);
    }
    return endpoint->probed_ms ? system_now_ms() - endpoint->probed_ms : 0;
}

/* Waits briefly for the storage. The storage service applies the timeout itself, since only it
 * knows whether the storage is making progress. */
static void wait_for_storage(struct cli_endpoint *endpoint)
{
    if (!storage_service_poll(endpoint->service))
        usleep(STORAGE_POLL_MICROSECONDS);
}

/* Returns whether the lead answers a new probe. That tells the two causes of UNAVAILABLE apart:
 * gRPC uses the code for a broken connection, and the lead for a lost shard or a failed disk. */
static bool lead_answers(struct cli_endpoint *endpoint)
{
    link_close(endpoint->probe, NULL);
    start_probe(endpoint);
    const struct link *probe = endpoint->probe;
    while (probe && !probe->waiting && !probe->ended &&
           system_now_ms() - endpoint->probed_ms < endpoint->arguments->timeout_ms)
        rpc_wait(endpoint->rpc, LEAD_POLL_MS);
    return probe && probe->waiting;
}

static void explain_end(struct cli_endpoint *endpoint, struct status *status)
{
    const char *address = endpoint->arguments->address;
    const struct status *cause = &endpoint->link->status;
    if (endpoint->service)
        *status = *cause;
    else if (cause->code == CODE_UNAVAILABLE && !lead_answers(endpoint))
        status_set(status, cause->code,
                   "cannot reach %s; start stepwell-server there, or give the lead's address in "
                   "--address or STEPWELL_ADDRESS (%s)",
                   address, cause->message);
    else
        status_set(status, cause->code, "%s: %s", address, cause->message);
}

bool call_next(struct cli_endpoint *endpoint, struct message **answer, struct status *status)
{
    struct link *link = endpoint->link;
    *answer = NULL;
    reset_silence(endpoint);
    progress_bar_tick(&endpoint->bar);
    while (!link->waiting && !link->ended) {
        if (endpoint->service) {
            wait_for_storage(endpoint);
        } else {
            uint64_t silent_ms = wait_for_lead(endpoint);
            if (silent_ms >= endpoint->arguments->timeout_ms)
                return fail(
                    status, CODE_DEADLINE,
                    "%s did not answer within %g seconds; check the lead's log, or raise --timeout",
                    endpoint->arguments->address, (double)endpoint->arguments->timeout_ms / 1000);
        }
        progress_bar_tick(&endpoint->bar);
    }
    *answer = link_take(link);
    if (*answer || link->status.code == CODE_OK)
        return true;
    explain_end(endpoint, status);
    return false;
}

struct message *call_expect(struct cli_endpoint *endpoint, struct status *status)
{
    struct message *answer;
    if (!call_next(endpoint, &answer, status))
        return NULL;
    if (!answer)
        status_set(status, CODE_INTERNAL,
                   "%s ended its answer early; check that it is Stepwell's, and of this release",
                   endpoint->rpc ? endpoint->arguments->address
                                 : storage_service_location(endpoint->service));
    return answer;
}

struct message *call_lead_once(const struct arguments *arguments, const char *activity,
                               const struct rpc_method *method, const ProtobufCMessage *request,
                               struct status *status)
{
    struct cli_endpoint endpoint;
    struct message *answer = NULL;
    bool ok = endpoint_open(&endpoint, arguments, status);
    if (ok)
        ok = call_lead(&endpoint, method, request, status);
    if (ok) {
        progress_bar_say(&endpoint.bar, "%s", activity);
        answer = call_expect(&endpoint, status);
    }
    endpoint_close(&endpoint);
    return answer;
}
