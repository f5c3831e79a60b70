#include "server/events.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include <event2/event.h>

enum {
    MAX_REGIONS_AT_ONCE = 64
};

struct events {
    struct event_base *base;
    struct event *sources[3];
    int listener;
    char socket[HANDOVER_NAME_BYTES];
    int owner_pid;
    struct shard *shard;
    const char *stop;
    bool insists;
};

static void on_signal(evutil_socket_t number, short what, void *context)
{
    (void)what;
    struct events *events = context;
    events->insists = events->stop && number == SIGINT;
    events->stop = number == SIGINT ? "SIGINT" : "SIGTERM";
}

static void on_regions(evutil_socket_t listener, short what, void *context)
{
    (void)what;
    struct events *events = context;
    struct handover handover;
    for (int i = 0; i < MAX_REGIONS_AT_ONCE && handover_receive(listener, &handover); i++) {
        if (handover.descriptor >= 0) {
            shard_offer_region(events->shard, &handover);
            close(handover.descriptor);
        }
    }
}

static bool watch(struct events *events, struct status *status)
{
    events->base = event_base_new();
    if (!events->base)
        return fail_memory(status);
    events->sources[0] = evsignal_new(events->base, SIGINT, on_signal, events);
    events->sources[1] = evsignal_new(events->base, SIGTERM, on_signal, events);
    events->sources[2] =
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
    events->listener = handover_listen(events->socket, status);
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
    if (events->base)
        event_base_free(events->base);
    if (events->listener >= 0)
        close(events->listener);
    free(events);
}

const char *events_socket(const struct events *events)
{
    return events->socket;
}

const char *events_poll(struct events *events, struct shard *shard)
{
    events->shard = shard;
    event_base_loop(events->base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    if (events->owner_pid && getppid() != events->owner_pid)
        return "the end of its owner";
    return events->stop;
}

bool events_insist(const struct events *events)
{
    return events->insists;
}
