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
    MAX_REGIONS_AT_ONCE = 64,
    MAX_HEADER_BYTES = 8192,
    SCRAPE_TIMEOUT_SECONDS = 10,
};

struct events {
    struct event_base *base;
    struct event *sources[2];
    int signals;
    int listener;
    char socket[FD_PASSING_NAME_BYTES];
    int owner_pid;
    struct evhttp *http;
    struct shard *shard;
    struct lead *lead;
    const char *stop;
    bool insists;
};

static void exit_at_once(int number)
{
    (void)number;
    _exit(EXIT_SUCCESS);
}

static bool heeds_hangup(void)
{
    struct sigaction action;
    return sigaction(SIGHUP, NULL, &action) == 0 && action.sa_handler != SIG_IGN;
}

/* The default action would not do: a container's first process has none. */
void events_exit_on_signals(void)
{
    signal(SIGINT, exit_at_once);
    signal(SIGTERM, exit_at_once);
    if (heeds_hangup())
        signal(SIGHUP, exit_at_once);
}

/* Signals are read, not handled. A handler would run on any thread of gRPC's or CUDA's, and
 * ThreadSanitizer holds one back for as long as that thread sleeps. */
static int open_signals(struct status *status)
{
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    if (heeds_hangup())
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
    events->insists = events->stop && info.ssi_signo == SIGINT;
    static const char *const names[] = {
        [SIGHUP] = "SIGHUP", [SIGINT] = "SIGINT", [SIGTERM] = "SIGTERM"};
    events->stop = names[info.ssi_signo];
}

static void on_regions(evutil_socket_t listener, short what, void *context)
{
    (void)what;
    struct events *events = context;
    struct fd_passing fd_passing;
    for (int i = 0; i < MAX_REGIONS_AT_ONCE && fd_passing_receive(listener, &fd_passing); i++) {
        if (fd_passing.descriptor >= 0) {
            shard_offer_region(events->shard, &fd_passing);
            close(fd_passing.descriptor);
        }
    }
}

static bool watch(struct events *events, struct status *status)
{
    events->base = event_base_new();
    if (!events->base)
        return fail_memory(status);
    events->sources[0] =
        event_new(events->base, events->signals, EV_READ | EV_PERSIST, on_signal, events);
    events->sources[1] =
        event_new(events->base, events->listener, EV_READ | EV_PERSIST, on_regions, events);
    for (size_t i = 0; i < sizeof events->sources / sizeof(struct event *); i++)
        if (!events->sources[i] || event_add(events->sources[i], NULL) != 0)
            return fail_memory(status);
    return true;
}

struct events *events_open(int owner_pid, struct status *status)
{
    struct events *events = calloc(1, sizeof *events);
    if (!events) {
        status_set_memory(status);
        return NULL;
    }
    events->owner_pid = owner_pid;
    events->signals = open_signals(status);
    events->listener = events->signals < 0 ? -1 : fd_passing_listen(events->socket, status);
    if (events->listener >= 0 && watch(events, status))
        return events;
    events_close(events);
    return NULL;
}

void events_close(struct events *events)
{
    if (!events)
        return;
    for (size_t i = 0; i < sizeof events->sources / sizeof(struct event *); i++)
        if (events->sources[i])
            event_free(events->sources[i]);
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
    struct address place;
    if (!address_parse(address, &place, status))
        return 0;
    events->http = evhttp_new(events->base);
    if (!events->http || evhttp_set_cb(events->http, "/metrics", on_scrape, events) != 0)
        return fail_memory(status);
    evhttp_set_allowed_methods(events->http, EVHTTP_REQ_GET);
    evhttp_set_max_headers_size(events->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(events->http, 0);
    evhttp_set_timeout(events->http, SCRAPE_TIMEOUT_SECONDS);
    place.host[strcspn(place.host, "]")] = '\0';
    struct evhttp_bound_socket *bound =
        evhttp_bind_socket_with_handle(events->http, place.host + (*place.host == '['), place.port);
    struct sockaddr_in6 own = {0}; /* its port lies where an IPv4 address's does */
    socklen_t length = sizeof own;
    if (!bound ||
        getsockname(evhttp_bound_socket_get_fd(bound), (struct sockaddr *)&own, &length) != 0)
        return fail(status, CODE_UNAVAILABLE,
                    "cannot serve metrics on %s: %s; choose another address with --metrics-listen",
                    address, strerror(errno));
    return ntohs(own.sin6_port);
}

const char *events_socket(const struct events *events)
{
    return events->socket;
}

const char *events_poll(struct events *events, struct shard *shard, struct lead *lead)
{
    events->shard = shard;
    events->lead = lead;
    event_base_loop(events->base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    return events_is_orphan(events) ? "the end of its owner" : events->stop;
}

bool events_is_orphan(const struct events *events)
{
    return events->owner_pid && getppid() != events->owner_pid;
}

bool events_insist(const struct events *events)
{
    return events->insists;
}
