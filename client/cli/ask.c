#include "client/cli/ask.h"

#include "common/system.h"

static void explain(const struct arguments *arguments, const struct link *link,
                    struct status *status)
{
    const struct status *cause = &link->status;
    if (!link->ended)
        status_set(status, CODE_DEADLINE,
                   "%s did not answer within %g seconds; check the lead's log, or raise --timeout",
                   arguments->address, (double)arguments->timeout_ms / 1000);
    else if (cause->code == CODE_UNAVAILABLE)
        status_set(status, cause->code,
                   "cannot reach %s; start stepwell-server there, or give the lead's address in "
                   "--address or STEPWELL_ADDRESS (%s)",
                   arguments->address, cause->message);
    else if (cause->code == CODE_OK)
        status_set(status, CODE_INTERNAL, "%s sent no answer; check that it is a Stepwell shard",
                   arguments->address);
    else
        status_set(status, cause->code, "%s: %s", arguments->address, cause->message);
}

static struct message *await_response(const struct arguments *arguments, struct rpc *rpc,
                                      struct link *link, struct status *status)
{
    uint64_t now_ms = system_now_ms();
    uint64_t deadline_ms = now_ms + arguments->timeout_ms;
    for (; !link->waiting && !link->ended && now_ms < deadline_ms; now_ms = system_now_ms())
        rpc_wait(rpc, deadline_ms - now_ms);
    if (!link->waiting)
        explain(arguments, link, status);
    return link_take(link);
}

struct message *ask(const struct arguments *arguments, const struct rpc_method *method,
                    const ProtobufCMessage *request, struct status *status)
{
    struct rpc *rpc = rpc_open(status);
    if (!rpc)
        return NULL;
    struct message *response = NULL;
    struct link *link = rpc_dial(rpc, arguments->address, method, false);
    if (link) {
        link_send(link, request, NULL);
        response = await_response(arguments, rpc, link, status);
        link_close(link, NULL);
    } else {
        status_set_memory(status);
    }
    rpc_close(rpc);
    return response;
}
