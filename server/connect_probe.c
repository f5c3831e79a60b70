#include "server/connect_probe.h"

#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    FIRST_PAUSE_MS = 3000,
    LONGEST_PAUSE_MS = 600000,
};

/* Makes a harmless call to the lead in place of any earlier one, and schedules the next. */
static void start_call(struct connect_probe *probe, struct rpc *rpc, const char *lead,
                       uint64_t now_ms)
{
    static const Wire__GetStatusRequest request = WIRE__GET_STATUS_REQUEST__INIT;
    link_close(probe->link, NULL);
    probe->link = rpc_dial(rpc, lead, &METHOD_GET_STATUS, false);
    if (probe->link)
        link_send(probe->link, &request.base, NULL);
    if (probe->pause_ms < LONGEST_PAUSE_MS)
        probe->pause_ms *= 2;
    probe->due_ms = now_ms + probe->pause_ms;
}

void connect_probe_poll(struct connect_probe *probe, struct rpc *rpc, const char *lead,
                        const struct log *log, uint64_t now_ms)
{
    if (!probe->due_ms)
        *probe =
            (struct connect_probe){.due_ms = now_ms + FIRST_PAUSE_MS, .pause_ms = FIRST_PAUSE_MS};
    if (probe->link && probe->link->ended) {
        if (probe->link->status.code == CODE_UNAVAILABLE)
            log_line(log, LOG_WARNING,
                     "still cannot reach the lead at %s; if it is up, check --lead, the network "
                     "and the --tls flags (%s)",
                     lead, probe->link->status.message);
        link_close(probe->link, NULL);
        probe->link = NULL;
    }
    if (now_ms >= probe->due_ms)
        start_call(probe, rpc, lead, now_ms);
}

void connect_probe_stop(struct connect_probe *probe)
{
    link_close(probe->link, NULL);
    *probe = (struct connect_probe){0};
}
