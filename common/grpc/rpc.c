/* gRPC's channels, server and completion queue, and the settings that they need. */
#include "common/grpc/rpc.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif
#include <grpc/grpc_security.h>
#include <grpc/support/alloc.h>

#include "common/base/address.h"
#include "common/base/limits.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "common/grpc/rpc_call.h"

enum {
    /* The flow-control window, which is how much a stream that nobody reads can take in: at first,
     * and once gRPC has grown it. */
    WINDOW_BYTES = 4 << 20,
    GROWN_WINDOW_BYTES = 32 << 20,
    /* gRPC buffers an oversized message whole before it refuses it, unless a memory quota stops it.
     * The quota has room for this many of the largest messages, and this many windows for each
     * call. */
    QUOTA_MESSAGES = 6,
    QUOTA_CALL_WINDOWS = 2,
    KEPT_HEAP_BYTES = 32 << 20,
    KEEPALIVE_INTERVAL_MS = 10000,
    KEEPALIVE_TIMEOUT_MS = 20000,
    /* No limit counts a connection that has no call, so such a connection is closed after this
     * time. */
    IDLE_CONNECTION_TIMEOUT_MS = 60000,
    MAX_PENDING_CALLS = 8 * (MAX_TRAINERS + MAX_SHARDS),
    SWEEP_INTERVAL_MS = 1000,
    CLOSE_TIMEOUT_MS = 500,
    MAX_EVENTS_AT_ONCE = 256,
};

struct rpc {
    const struct credentials *credentials;
    grpc_completion_queue *queue;
    struct call_list calls;
    uint64_t swept_ms;

    /* A call that goes nowhere, for rpc_wake(). Both are NULL until that is first used. */
    grpc_channel *wake_channel;
    grpc_call *wake_call;

    grpc_server *server;
    bool serving;
    struct rpc_listener listener;
    bool window_grows;
    grpc_resource_quota *quota;
    size_t quota_calls;
    /* gRPC fills these in when the next call arrives, and then completes `on_request`. */
    struct completion on_request;
    grpc_call *request;
    grpc_call_details request_details;
    grpc_metadata_array request_headers;
};

static const struct {
    const char *key;
    int value;
} SETTINGS[] = {
    /* The window is what holds back a trainer whose push the shard is not reading yet. */
    {"grpc.http2.lookahead_bytes", WINDOW_BYTES},
    {"grpc.http2.max_frame_size", WINDOW_BYTES},
    /* Retries would keep references to the senders' memory. */
    {"grpc.enable_retries", 0},
    /* Each call gets its own connection, so control messages never queue behind gradients. */
    {"grpc.use_local_subchannel_pool", 1},
    /* A port that is in use must be an error, and a proxy meant for the internet must not be
     * used. */
    {"grpc.so_reuseport", 0},
    {"grpc.enable_http_proxy", 0},
    /* Only keepalive frees a send to a frozen peer. */
    {"grpc.keepalive_timeout_ms", KEEPALIVE_TIMEOUT_MS},
    {"grpc.http2.max_pings_without_data", 0},
    {"grpc.http2.max_ping_strikes", 0},
    /* A newer gRPC cancels calls at random once 1,000 wait to be accepted, as they may when a lead
     * comes back. This limit is above what the largest cluster makes at once. */
    {"grpc.server.max_pending_requests", MAX_PENDING_CALLS},
    {"grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS},
    /* Processes start in any order, and should find each other soon after. */
    {"grpc.initial_reconnect_backoff_ms", 100},
    {"grpc.max_reconnect_backoff_ms", 1000},
    {"grpc.min_reconnect_backoff_ms", 5000}, /* despite its name, the connect timeout */
    {"grpc.dns_min_time_between_resolutions_ms", 500},
    {"grpc.service_config_disable_resolution", 1},
};

#define SETTING_COUNT (sizeof SETTINGS / sizeof SETTINGS[0])

struct channel_arguments {
    size_t count;
    grpc_arg list[SETTING_COUNT + 6];
};

static void add_integer(struct channel_arguments *arguments, const char *key, int value)
{
    arguments->list[arguments->count++] =
        (grpc_arg){GRPC_ARG_INTEGER, (char *)key, .value.integer = value};
}

/* Returns whether gRPC should probe the connection and grow its windows. Without that, gRPC keeps
 * the connection's window at 64 KiB beyond the message that is being read, whatever the stream's
 * window is. Each message then takes a round trip, which only loopback can afford. On loopback the
 * probes would mistake the scheduler's delays for distance, and waste memory. */
static bool needs_growing_window(const char *address)
{
    struct address parsed;
    struct status ignored;
    return address_parse(address, &parsed, &ignored) && !address_is_loopback(&parsed);
}

static struct channel_arguments make_arguments(const struct rpc *rpc, uint32_t message_mib,
                                               bool window_grows)
{
    struct channel_arguments arguments = {0};
    for (size_t i = 0; i < SETTING_COUNT; i++)
        add_integer(&arguments, SETTINGS[i].key, SETTINGS[i].value);
    add_integer(&arguments, "grpc.http2.bdp_probe", window_grows);
    bool no_keepalive = rpc->listener.no_keepalive;
    add_integer(&arguments, "grpc.keepalive_time_ms",
                no_keepalive ? INT_MAX : KEEPALIVE_INTERVAL_MS);
    /* A newer gRPC has this timeout in place of keepalive's, and pings for other reasons too. */
    add_integer(&arguments, "grpc.http2.ping_timeout_ms",
                no_keepalive ? INT_MAX : KEEPALIVE_TIMEOUT_MS);
    add_integer(&arguments, "grpc.max_receive_message_length", (int)message_mib << 20);
    return arguments;
}

/* gRPC takes its read buffers from malloc(). glibc gives the end of the heap back to the system
 * whenever 128 KiB of it is free, so every few messages would fault their pages in again. Freeing
 * one large block makes glibc keep twice that much from then on. Unlike mallopt(), this overrules
 * no choice of the host program's. */
static void have_malloc_keep_buffers(void)
{
    void *volatile block = malloc(KEPT_HEAP_BYTES / 2);
    free(block);
}

struct rpc *rpc_open(const struct credentials *credentials, struct status *status)
{
    static const struct credentials none;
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
    /* gRPC is never shut down: that races with its own threads at exit, and gains nothing. */
    grpc_init();
    have_malloc_keep_buffers();
    rpc->credentials = credentials ? credentials : &none;
    rpc->queue = grpc_completion_queue_create_for_next(NULL);
    return rpc;
}

/* Asks gRPC for the next incoming call. */
static void request_call(struct rpc *rpc)
{
    grpc_call_details_init(&rpc->request_details);
    grpc_metadata_array_init(&rpc->request_headers);
    grpc_server_request_call(rpc->server, &rpc->request, &rpc->request_details,
                             &rpc->request_headers, rpc->queue, rpc->queue, &rpc->on_request);
}

/* Returns a call's bearer token, or an empty token if it has none of a possible length. */
static struct token token_of(const grpc_metadata_array *headers)
{
    struct token token = {""};
    for (size_t i = 0; i < headers->count; i++) {
        const char *value = (const char *)GRPC_SLICE_START_PTR(headers->metadata[i].value);
        size_t bytes = GRPC_SLICE_LENGTH(headers->metadata[i].value) - strlen(BEARER);
        if (grpc_slice_str_cmp(headers->metadata[i].key, "authorization") == 0 &&
            bytes <= MAX_TOKEN_BYTES && strncasecmp(value, BEARER, strlen(BEARER)) == 0) {
            memcpy(token.text, value + strlen(BEARER), bytes);
            break;
        }
    }
    return token;
}

static const struct rpc_route *find_route(const struct rpc *rpc, struct status *status)
{
    grpc_slice path = rpc->request_details.method;
    for (size_t i = 0; i < rpc->listener.route_count; i++)
        if (grpc_slice_str_cmp(path, rpc->listener.routes[i].method->path) == 0)
            return &rpc->listener.routes[i];
    status_set(status, CODE_UNSUPPORTED,
               "there is no method %.*s; reflection lists those that exist",
               (int)GRPC_SLICE_LENGTH(path), (const char *)GRPC_SLICE_START_PTR(path));
    return NULL;
}

static bool check_limits(const struct rpc *rpc, struct status *status)
{
    const struct rpc_listener *listener = &rpc->listener;
    char *peer = grpc_call_get_peer(rpc->request);
    struct call_counts counts = call_count(&rpc->calls, peer);
    gpr_free(peer);
    if (counts.from_peer >= listener->max_streams)
        return fail(
            status, CODE_EXHAUSTED,
            "this connection has its limit of %u calls at once; end some, or raise --max-streams",
            listener->max_streams);
    if (counts.from_peer == 0 && counts.connections >= listener->max_connections)
        return fail(
            status, CODE_EXHAUSTED,
            "the shard has its limit of %u connections; try again, or raise --max-connections",
            listener->max_connections);
    return true;
}

/* Returns the route for the incoming call, or NULL if the call must be refused. */
static const struct rpc_route *admit_call(const struct rpc *rpc, bool *read_only,
                                          struct status *status)
{
    const struct rpc_listener *listener = &rpc->listener;
    struct token token = token_of(&rpc->request_headers);
    const struct rpc_route *route = find_route(rpc, status);
    if (!route)
        return NULL;
    if (listener->admit &&
        !listener->admit(listener->context, route->method, &token, read_only, status))
        return NULL;
    if (!check_limits(rpc, status))
        return NULL;
    return route;
}

static void route_call(struct rpc *rpc)
{
    struct status status;
    bool read_only = false;
    const struct rpc_route *route = admit_call(rpc, &read_only, &status);
    if (!route) {
        grpc_call_cancel_with_status(rpc->request, (grpc_status_code)status.code, status.message,
                                     NULL);
        grpc_call_unref(rpc->request);
        return;
    }
    struct link *link = call_accept(&rpc->calls, rpc->request, route->method);
    if (link) {
        link->read_only = read_only;
        route->accept(route->context, link);
    }
}

static void fit_quota(struct rpc *rpc, size_t calls)
{
    rpc->quota_calls = calls;
    size_t message_bytes = (size_t)rpc->listener.max_message_mib << 20;
    size_t window_bytes = rpc->window_grows ? GROWN_WINDOW_BYTES : WINDOW_BYTES;
    grpc_resource_quota_resize(rpc->quota, QUOTA_MESSAGES * message_bytes +
                                               calls * QUOTA_CALL_WINDOWS * window_bytes);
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

static grpc_server_credentials *server_credentials(const struct rpc *rpc)
{
    const struct credentials *own = rpc->credentials;
    if (!own->certificate)
        return grpc_insecure_server_credentials_create();
    bool mutual = rpc->listener.mutual;
    return grpc_ssl_server_credentials_create_ex(
        mutual ? own->ca : NULL, &(grpc_ssl_pem_key_cert_pair){own->key, own->certificate}, 1,
        mutual ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
               : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
        NULL);
}

int rpc_listen(struct rpc *rpc, const struct rpc_listener *listener, struct status *status)
{
    rpc->listener = *listener;
    rpc->window_grows = needs_growing_window(listener->address);
    rpc->quota = grpc_resource_quota_create("stepwell");
    fit_quota(rpc, 0);
    struct channel_arguments arguments =
        make_arguments(rpc, listener->max_message_mib, rpc->window_grows);
    add_integer(&arguments, "grpc.max_connection_idle_ms", IDLE_CONNECTION_TIMEOUT_MS);
    arguments.list[arguments.count++] =
        (grpc_arg){GRPC_ARG_POINTER, "grpc.resource_quota",
                   .value.pointer = {rpc->quota, grpc_resource_quota_arg_vtable()}};
    rpc->server = grpc_server_create(&(grpc_channel_args){arguments.count, arguments.list}, NULL);
    grpc_server_register_completion_queue(rpc->server, rpc->queue, NULL);
    grpc_server_credentials *credentials = server_credentials(rpc);
    int port = grpc_server_add_http2_port(rpc->server, listener->address, credentials);
    grpc_server_credentials_release(credentials);
    if (port == 0) {
        status_set(status, CODE_UNAVAILABLE,
                   "cannot listen on %s: the port is in use, or the host is not this machine; stop "
                   "what is using it, or choose another address with --listen%s",
                   listener->address,
                   rpc->credentials->certificate
                       ? " (or else --tls-cert is damaged, or --tls-key is not the key of it)"
                       : "");
        return 0;
    }
    rpc->on_request = (struct completion){on_request, rpc};
    rpc->serving = true;
    grpc_server_start(rpc->server);
    request_call(rpc);
    return port;
}

static grpc_channel_credentials *channel_credentials(const struct credentials *own)
{
    if (!own->ca)
        return grpc_insecure_credentials_create();
    grpc_ssl_pem_key_cert_pair pair = {own->key, own->certificate};
    return grpc_ssl_credentials_create(own->ca, own->key ? &pair : NULL, NULL, NULL);
}

struct link *rpc_dial(struct rpc *rpc, const char *address, const struct rpc_method *method,
                      bool wait_for_ready)
{
    /* Without "dns:///", gRPC would take a host named "unix" or "xds" for a scheme. */
    char target[sizeof "dns:///" + MAX_ADDRESS_BYTES];
    text_format(target, sizeof target, "dns:///%s", address);
    /* A server's own calls keep small windows: a lead that relays state leaves all the shards'
     * streams but one unread, and each would fill its window. */
    bool window_grows = !rpc->server && needs_growing_window(address);
    struct channel_arguments arguments = make_arguments(rpc, MAX_MESSAGE_MIB, window_grows);
    if (rpc->credentials->server_name)
        arguments.list[arguments.count++] =
            (grpc_arg){GRPC_ARG_STRING, GRPC_SSL_TARGET_NAME_OVERRIDE_ARG,
                       .value.string = rpc->credentials->server_name};
    grpc_channel_credentials *credentials = channel_credentials(rpc->credentials);
    grpc_channel *channel = grpc_channel_create(
        target, credentials, &(grpc_channel_args){arguments.count, arguments.list});
    grpc_channel_credentials_release(credentials);
    grpc_call *handle = grpc_channel_create_call(channel, NULL, GRPC_PROPAGATE_DEFAULTS, rpc->queue,
                                                 grpc_slice_from_static_string(method->path), NULL,
                                                 gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    return call_dial(&rpc->calls, channel, handle, method, address, &rpc->credentials->token,
                     wait_for_ready);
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
    /* Wait for the first event only, and then take those that are ready. */
    for (int i = 0; i < MAX_EVENTS_AT_ONCE; i++) {
        if (run_event(rpc, deadline) != GRPC_OP_COMPLETE)
            break;
        deadline = past;
    }

    uint64_t now_ms = system_now_ms();
    if (now_ms - rpc->swept_ms >= SWEEP_INTERVAL_MS) {
        rpc->swept_ms = now_ms;
        size_t calls = call_sweep(&rpc->calls, now_ms);
        if (rpc->quota && calls != rpc->quota_calls)
            fit_quota(rpc, calls);
    }
}

static void on_wake(void *context, bool ok)
{
    (void)context, (void)ok;
}

/* gRPC's C API has no alarm, but an empty batch on any call completes at once. */
void rpc_wake(struct rpc *rpc)
{
    static const struct completion woken = {on_wake, NULL};
    if (!rpc->wake_call) {
        rpc->wake_channel = grpc_lame_client_channel_create("", GRPC_STATUS_UNAVAILABLE, "");
        rpc->wake_call = grpc_channel_create_call(rpc->wake_channel, NULL, GRPC_PROPAGATE_DEFAULTS,
                                                  rpc->queue, grpc_slice_from_static_string("/"),
                                                  NULL, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    }
    grpc_call_start_batch(rpc->wake_call, NULL, 0, (void *)&woken, NULL);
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
    if (rpc->wake_call) {
        grpc_call_unref(rpc->wake_call);
        grpc_channel_destroy(rpc->wake_channel);
    }
    uint64_t end_ms = system_now_ms() + CLOSE_TIMEOUT_MS;
    while (!LIST_EMPTY(&rpc->calls) && system_now_ms() < end_ms)
        rpc_wait(rpc, 10);
    call_cancel_all(&rpc->calls);

    bool stopped = !rpc->server;
    struct completion stopping = {on_stopped, &stopped};
    if (rpc->server) {
        grpc_server_shutdown_and_notify(rpc->server, rpc->queue, &stopping);
        grpc_server_cancel_all_calls(rpc->server);
    }
    end_ms = system_now_ms() + CLOSE_TIMEOUT_MS;
    while (!(stopped && LIST_EMPTY(&rpc->calls)) && system_now_ms() < end_ms)
        rpc_wait(rpc, 10);
    /* A send to a frozen peer does not complete even when it is cancelled. Leaking the queue is
     * better than waiting for that. It is safe because nothing polls the queue again, so none of
     * its completions will run. */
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
