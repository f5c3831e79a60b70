#include "server/events.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <event2/event.h>
#include <event2/http.h>
#include <netinet/in.h>
#include <sys/signalfd.h>

#include "common/base/address.h"
#include "server/metrics.h"

enum {
    MAX_DESCRIPTORS_PER_POLL = 64,
    MAX_HEADER_BYTES = 8192,
    SCRAPE_TIMEOUT_SECONDS = 10,
};

struct events {
    struct event_base *base;
    int signals; /* a signalfd */
    struct event *signal_event;
    int listener; /* the socket that takes shared memory */
    char socket[FD_PASSING_NAME_BYTES];
    struct event *listener_event;
    struct evhttp *http; /* NULL unless metrics are served */
    int owner_pid;

    /* The cores, which events_poll() sets for the callbacks. */
    struct shard *shard;
    struct lead *lead;

    const char *stop_signal; /* the name of the latest; NULL until one has come */
    bool interrupted_again;
};

/* ---- Signals */

static void exit_at_once(int number)
{
    (void)number;
    _exit(EXIT_SUCCESS);
}

static bool stops_on_hangup(void)
{
    struct sigaction action;
    return sigaction(SIGHUP, NULL, &action) == 0 && action.sa_handler != SIG_IGN;
}

void events_exit_on_signals(void)
{
    /* The default action would not do, because a container's first process has none. */
    signal(SIGINT, exit_at_once);
    signal(SIGTERM, exit_at_once);
    if (stops_on_hangup())
        signal(SIGHUP, exit_at_once);
}

/* Returns a descriptor from which the stop signals can be read, or -1. A handler would run on any
 * of gRPC's or CUDA's threads, and ThreadSanitizer delays a handler while its thread sleeps. */
static int open_signals(struct status *status)
{
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    if (stops_on_hangup())
        sigaddset(&stops, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &stops, NULL);
    int signals = signalfd(-1, &stops, SFD_NONBLOCK | SFD_CLOEXEC);
    if (signals < 0)
        status_set(status, CODE_EXHAUSTED,
                   "cannot listen for signals: %s; raise the limit on open files", strerror(errno));
    return signals;
}

static void on_signal(evutil_socket_t signals, short what, void *context)
{
    (void)what;
    struct events *events = context;
    struct signalfd_siginfo info;
    if (read(signals, &info, sizeof info) != sizeof info)
        return;
    events->interrupted_again = events->stop_signal && info.ssi_signo == SIGINT;
    static const char *const names[] = {
        [SIGHUP] = "SIGHUP", [SIGINT] = "SIGINT", [SIGTERM] = "SIGTERM"};
    events->stop_signal = names[info.ssi_signo];
}

/* ---- Shared memory from co-located peers */

static void on_descriptors(evutil_socket_t listener, short what, void *context)
{
    (void)what;
    struct events *events = context;
    for (int i = 0; i < MAX_DESCRIPTORS_PER_POLL; i++) {
        struct fd_message passed;
        if (!fd_passing_receive(listener, &passed))
            return;
        if (passed.descriptor >= 0) {
            shard_on_shm(events->shard, &passed);
            close(passed.descriptor);
        }
    }
}

/* ---- Opening and closing */

/* Has libevent call `callback` whenever the descriptor can be read. `*event` must be freed even if
 * this fails. */
static bool watch(struct events *events, int descriptor, event_callback_fn callback,
                  struct event **event, struct status *status)
{
    *event = event_new(events->base, descriptor, EV_READ | EV_PERSIST, callback, events);
    if (!*event || event_add(*event, NULL) != 0)
        return fail_memory(status);
    return true;
}

static bool open_sources(struct events *events, struct status *status)
{
    events->signals = open_signals(status);
    if (events->signals < 0)
        return false;
    events->listener = fd_passing_listen(events->socket, status);
    if (events->listener < 0)
        return false;
    events->base = event_base_new();
    if (!events->base)
        return fail_memory(status);
    if (!watch(events, events->signals, on_signal, &events->signal_event, status))
        return false;
    return watch(events, events->listener, on_descriptors, &events->listener_event, status);
}

struct events *events_open(int owner_pid, struct status *status)
{
    struct events *events = calloc(1, sizeof *events);
    if (!events) {
        status_set_memory(status);
        return NULL;
    }
    events->owner_pid = owner_pid;
    events->listener = -1;
    if (!open_sources(events, status)) {
        events_close(events);
        return NULL;
    }
    return events;
}

void events_close(struct events *events)
{
    if (!events)
        return;
    if (events->signal_event)
        event_free(events->signal_event);
    if (events->listener_event)
        event_free(events->listener_event);
    if (events->http)
        evhttp_free(events->http);
    if (events->base)
        event_base_free(events->base);
    if (events->signals >= 0)
        close(events->signals);
    if (events->listener >= 0)
        close(events->listener);
    free(events);
}

const char *events_socket(const struct events *events)
{
    return events->socket;
}

/* ---- Metrics */

static void on_scrape(struct evhttp_request *request, void *context)
{
    const struct events *events = context;
    if (!metrics_write(evhttp_request_get_output_buffer(request), events->shard, events->lead)) {
        evhttp_send_error(request, HTTP_INTERNAL, "Out of memory");
        return;
    }
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                      "text/plain; version=0.0.4; charset=utf-8");
    evhttp_send_reply(request, HTTP_OK, "OK", NULL);
}

int events_serve_metrics(struct events *events, const char *address, struct status *status)
{
    struct address parsed;
    if (!address_parse(address, &parsed, status))
        return 0;
    events->http = evhttp_new(events->base);
    if (!events->http || evhttp_set_cb(events->http, "/metrics", on_scrape, events) != 0)
        return fail_memory(status);
    evhttp_set_allowed_methods(events->http, EVHTTP_REQ_GET);
    evhttp_set_max_headers_size(events->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(events->http, 0);
    evhttp_set_timeout(events->http, SCRAPE_TIMEOUT_SECONDS);

    /* libevent takes an IPv6 address without its brackets. */
    parsed.host[strcspn(parsed.host, "]")] = '\0';
    const char *host = *parsed.host == '[' ? parsed.host + 1 : parsed.host;
    struct evhttp_bound_socket *bound =
        evhttp_bind_socket_with_handle(events->http, host, parsed.port);
    /* This type serves for IPv4 too, whose port lies at the same offset. */
    struct sockaddr_in6 own = {0};
    socklen_t length = sizeof own;
    if (!bound ||
        getsockname(evhttp_bound_socket_get_fd(bound), (struct sockaddr *)&own, &length) != 0)
        return fail(status, CODE_UNAVAILABLE,
                    "cannot serve metrics on %s: %s; choose another address with --metrics-listen",
                    address, strerror(errno));
    return ntohs(own.sin6_port);
}

/* ---- Polling */

const char *events_poll(struct events *events, struct shard *shard, struct lead *lead)
{
    events->shard = shard;
    events->lead = lead;
    event_base_loop(events->base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    return events_owner_has_ended(events) ? "the end of its owner" : events->stop_signal;
}

bool events_owner_has_ended(const struct events *events)
{
    return events->owner_pid && getppid() != events->owner_pid;
}

bool events_interrupted_again(const struct events *events)
{
    return events->interrupted_again;
}
