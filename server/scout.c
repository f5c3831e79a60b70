#include "server/scout.h"

#include "common/methods.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    FIRST_PAUSE_MS = 3000,
    LONGEST_PAUSE_MS = 600000,
};

static void send_out(struct scout *scout, struct rpc *rpc, const char *lead, uint64_t now_ms)
{
    static const Wire__GetStatusRequest request = WIRE__GET_STATUS_REQUEST__INIT;
    link_close(scout->link, NULL);
    scout->link = rpc_dial(rpc, lead, &METHOD_GET_STATUS, false);
    if (scout->link)
        link_send(scout->link, &request.base, NULL);
    scout->pause_ms *= scout->pause_ms < LONGEST_PAUSE_MS ? 2 : 1;
    scout->due_ms = now_ms + scout->pause_ms;
}

void scout_poll(struct scout *scout, struct rpc *rpc, const char *lead, const struct log *log,
                uint64_t now_ms)
{
    if (!scout->due_ms)
        *scout = (struct scout){.due_ms = now_ms + FIRST_PAUSE_MS, .pause_ms = FIRST_PAUSE_MS};
    if (scout->link && scout->link->ended) {
        if (scout->link->status.code == CODE_UNAVAILABLE)
            log_line(log, LOG_WARNING,
                     "still cannot reach the lead at %s; if it is up, check --lead, the network "
                     "and the --tls flags (%s)",
                     lead, scout->link->status.message);
        link_close(scout->link, NULL);
        scout->link = NULL;
    }
    if (now_ms >= scout->due_ms)
        send_out(scout, rpc, lead, now_ms);
}

void scout_recall(struct scout *scout)
{
    link_close(scout->link, NULL);
    *scout = (struct scout){0};
}
