/* gRPC's channels, server and completion queue, and the settings that they need. */
#include "common/rpc.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif
#include <grpc/grpc_security.h>

#include "common/limits.h"
#include "common/rpc_call.h"
#include "common/system.h"
#include "common/text.h"

enum {
    /* What a stream that nobody reads can take in. It covers 100 Gbit/s at 300 µs round trip. */
    WINDOW_BYTES = 4 << 20,
    /* gRPC buffers an oversized message whole before it refuses it, unless a quota stops it. */
    QUOTA_BASE_BYTES = 192 << 20,
    QUOTA_CALL_BYTES = 2 * WINDOW_BYTES,
    KEEPALIVE_MS = 10000,
    KEEPALIVE_TIMEOUT_MS = 20000,
    SWEEP_MS = 1000,
    FAREWELL_MS = 500,
    MAX_EVENTS_AT_ONCE = 256,
};

struct rpc {
    grpc_completion_queue *queue;
    struct call_list calls;
    uint64_t swept_ms;

    grpc_server *server;
    bool serving;
    bool trusts_silence;
    grpc_resource_quota *quota;
    size_t quota_calls;
    const struct rpc_route *routes;
    size_t route_count;
    struct completion on_request;
    grpc_call *request;
    grpc_call_details request_details;
    grpc_metadata_array request_headers;
};

static const struct {
    const char *key;
    int value;
} SETTINGS[] = {
    {"grpc.max_receive_message_length", MAX_MESSAGE_BYTES},
    /* A fixed window is what holds back the trainers whose turn it is not. */
    {"grpc.http2.bdp_probe", 0},
    {"grpc.http2.lookahead_bytes", WINDOW_BYTES},
    {"grpc.http2.max_frame_size", WINDOW_BYTES},
    /* Retries would hold on to lent memory. */
    {"grpc.enable_retries", 0},
    /* Control must not queue behind gradients in one socket. */
    {"grpc.use_local_subchannel_pool", 1},
    /* A port in use is an error, and a proxy meant for the internet is not for this. */
    {"grpc.so_reuseport", 0},
    {"grpc.enable_http_proxy", 0},
    /* Only keepalive frees a send to a frozen peer. */
    {"grpc.keepalive_timeout_ms", KEEPALIVE_TIMEOUT_MS},
    {"grpc.http2.ping_timeout_ms", KEEPALIVE_TIMEOUT_MS},
    {"grpc.http2.max_pings_without_data", 0},
    {"grpc.http2.max_ping_strikes", 0},
    /* Processes start in any order, and should find each other soon after. */
    {"grpc.initial_reconnect_backoff_ms", 100},
    {"grpc.max_reconnect_backoff_ms", 1000},
    {"grpc.min_reconnect_backoff_ms", 5000}, /* in truth, the time allowed for connecting */
    {"grpc.dns_min_time_between_resolutions_ms", 500},
    {"grpc.service_config_disable_resolution", 1},
};

#define SETTING_COUNT (sizeof SETTINGS / sizeof SETTINGS[0] + 1)

static grpc_channel_args settings(const struct rpc *rpc, grpc_arg arguments[static SETTING_COUNT])
{
    arguments[0] = (grpc_arg){GRPC_ARG_INTEGER, "grpc.keepalive_time_ms",
                              .value.integer = rpc->trusts_silence ? INT_MAX : KEEPALIVE_MS};
    for (size_t i = 0; i + 1 < SETTING_COUNT; i++)
        arguments[i + 1] = (grpc_arg){GRPC_ARG_INTEGER, (char *)SETTINGS[i].key,
                                      .value.integer = SETTINGS[i].value};
    return (grpc_channel_args){SETTING_COUNT, arguments};
}

struct rpc *rpc_open(struct status *status)
{
    static _Atomic pid_t first_user;
    pid_t user = 0;
    if (!atomic_compare_exchange_strong(&first_user, &user, getpid()) && user != getpid()) {
        status_set(status, CODE_UNSUPPORTED,
                   "this process was forked from one that had used Stepwell, and gRPC does not "
                   "survive a fork; fork first, or start trainers with \"spawn\"");
        return NULL;
    }
    struct rpc *rpc = calloc(1, sizeof *rpc);
    if (!rpc) {
        status_set_memory(status);
        return NULL;
    }
    /* Never undone: shutting gRPC down races with its own threads at exit, and gains nothing. */
    grpc_init();
    rpc->queue = grpc_completion_queue_create_for_next(NULL);
    return rpc;
}

static void request_call(struct rpc *rpc)
{
    grpc_call_details_init(&rpc->request_details);
    grpc_metadata_array_init(&rpc->request_headers);
    grpc_server_request_call(rpc->server, &rpc->request, &rpc->request_details,
                             &rpc->request_headers, rpc->queue, rpc->queue, &rpc->on_request);
}

static void route_call(struct rpc *rpc)
{
    grpc_slice path = rpc->request_details.method;
    for (size_t i = 0; i < rpc->route_count; i++) {
        const struct rpc_route *route = &rpc->routes[i];
        if (grpc_slice_str_cmp(path, route->method->path) != 0)
            continue;
        struct link *link = call_accept(&rpc->calls, rpc->request, route->method);
        if (link)
            route->accept(route->context, link);
        return;
    }
    char message[256];
    text_format(message, sizeof message,
                "there is no method %.*s; reflection lists those that exist",
                (int)GRPC_SLICE_LENGTH(path), (const char *)GRPC_SLICE_START_PTR(path));
    grpc_call_cancel_with_status(rpc->request, GRPC_STATUS_UNIMPLEMENTED, message, NULL);
    grpc_call_unref(rpc->request);
}

static void fit_quota(struct rpc *rpc, size_t calls)
{
    rpc->quota_calls = calls;
    grpc_resource_quota_resize(rpc->quota, QUOTA_BASE_BYTES + calls * QUOTA_CALL_BYTES);
}

static void on_request(void *context, bool ok)
{
    struct rpc *rpc = context;
    if (ok && rpc->serving) {
        fit_quota(rpc, rpc->quota_calls + 1);
        route_call(rpc);
    } else if (ok) {
        grpc_call_unref(rpc->request);
    }
    grpc_call_details_destroy(&rpc->request_details);
    grpc_metadata_array_destroy(&rpc->request_headers);
    if (rpc->serving)
        request_call(rpc);
}

void rpc_trust_silence(struct rpc *rpc)
{
    rpc->trusts_silence = true;
}

int rpc_listen(struct rpc *rpc, const char *address, const struct rpc_route *routes, size_t count,
               struct status *status)
{
    rpc->quota = grpc_resource_quota_create("stepwell");
    fit_quota(rpc, 0);
    grpc_arg list[SETTING_COUNT + 1];
    grpc_channel_args arguments = settings(rpc, list);
    list[arguments.num_args++] =
        (grpc_arg){GRPC_ARG_POINTER, "grpc.resource_quota",
                   .value.pointer = {rpc->quota, grpc_resource_quota_arg_vtable()}};
    rpc->server = grpc_server_create(&arguments, NULL);
    grpc_server_register_completion_queue(rpc->server, rpc->queue, NULL);

    grpc_server_credentials *credentials = grpc_insecure_server_credentials_create();
    int port = grpc_server_add_http2_port(rpc->server, address, credentials);
    grpc_server_credentials_release(credentials);
    if (port == 0) {
        status_set(status, CODE_UNAVAILABLE,
                   "cannot listen on %s: the port is in use, or the host is not this machine; stop "
                   "what is using it, or choose another address with --listen",
                   address);
        return 0;
    }
    rpc->routes = routes;
    rpc->route_count = count;
    rpc->on_request = (struct completion){on_request, rpc};
    rpc->serving = true;
    grpc_server_start(rpc->server);
    request_call(rpc);
    return port;
}

struct link *rpc_dial(struct rpc *rpc, const char *address, const struct rpc_method *method,
                      bool patient)
{
    /* With no scheme, a host named "unix" or "xds" would be taken for one. */
    char target[sizeof "dns:///" + MAX_ADDRESS_BYTES];
    text_format(target, sizeof target, "dns:///%s", address);
    grpc_arg list[SETTING_COUNT];
    grpc_channel_args arguments = settings(rpc, list);
    grpc_channel_credentials *credentials = grpc_insecure_credentials_create();
    grpc_channel *channel = grpc_channel_create(target, credentials, &arguments);
    grpc_channel_credentials_release(credentials);
    grpc_call *handle = grpc_channel_create_call(channel, NULL, GRPC_PROPAGATE_DEFAULTS, rpc->queue,
                                                 grpc_slice_from_static_string(method->path), NULL,
                                                 gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    return call_dial(&rpc->calls, channel, handle, method, address, patient);
}

static grpc_completion_type run_event(struct rpc *rpc, gpr_timespec deadline)
{
    grpc_event event = grpc_completion_queue_next(rpc->queue, deadline, NULL);
    if (event.type == GRPC_OP_COMPLETE) {
        const struct completion *completion = event.tag;
        completion->run(completion->context, event.success);
    }
    return event.type;
}

void rpc_wait(struct rpc *rpc, uint64_t timeout_ms)
{
    gpr_timespec past = gpr_inf_past(GPR_CLOCK_MONOTONIC);
    gpr_timespec deadline = past;
    if (timeout_ms > 0)
        deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                gpr_time_from_millis((int64_t)timeout_ms, GPR_TIMESPAN));
    for (int i = 0; i < MAX_EVENTS_AT_ONCE && run_event(rpc, deadline) == GRPC_OP_COMPLETE; i++)
        deadline = past;

    uint64_t now_ms = system_now_ms();
    if (now_ms - rpc->swept_ms >= SWEEP_MS) {
        rpc->swept_ms = now_ms;
        size_t calls = call_sweep(&rpc->calls, now_ms);
        if (rpc->quota && calls != rpc->quota_calls)
            fit_quota(rpc, calls);
    }
}

static void on_stopped(void *context, bool ok)
{
    (void)ok;
    *(bool *)context = true;
}

void rpc_close(struct rpc *rpc)
{
    if (!rpc)
        return;
    rpc->serving = false;
    uint64_t end_ms = system_now_ms() + FAREWELL_MS;
    while (!LIST_EMPTY(&rpc->calls) && system_now_ms() < end_ms)
        rpc_wait(rpc, 10);
    call_cancel_all(&rpc->calls);

    bool stopped = !rpc->server;
    struct completion stopping = {on_stopped, &stopped};
    if (rpc->server) {
        grpc_server_shutdown_and_notify(rpc->server, rpc->queue, &stopping);
        grpc_server_cancel_all_calls(rpc->server);
    }
    end_ms = system_now_ms() + FAREWELL_MS;
    while (!(stopped && LIST_EMPTY(&rpc->calls)) && system_now_ms() < end_ms)
        rpc_wait(rpc, 10);
    /* A send to a frozen peer outlasts its cancellation. Leaking the queue beats waiting for it:
     * nothing polls it again, so none of its completions will run. */
    if (!stopped || !LIST_EMPTY(&rpc->calls))
        return;

    if (rpc->server) {
        grpc_server_destroy(rpc->server);
        grpc_resource_quota_unref(rpc->quota);
    }
    grpc_completion_queue_shutdown(rpc->queue);
    while (run_event(rpc, gpr_inf_future(GPR_CLOCK_MONOTONIC)) != GRPC_QUEUE_SHUTDOWN)
        continue;
    grpc_completion_queue_destroy(rpc->queue);
    free(rpc);
}
