#include "tests/fuzz/inline_storage.h"

#include "storage/storage_request.h"

struct inline_request {
    struct storage_request request;
    struct link *link;
    void (*wait)(void);
};

/* This function and the next stand in for those of storage/request_channel.c. */
struct message *storage_request_receive(struct storage_request *request, struct status *status)
{
    struct inline_request *call = (struct inline_request *)request;
    if (!call->link->waiting && call->wait)
        call->wait();
    status_set(status, CODE_CANCELLED, "it was cancelled");
    return link_take(call->link);
}

bool storage_request_answer(struct storage_request *request, const ProtobufCMessage *body,
                            const struct payload *payload, struct status *status)
{
    struct link *link = ((struct inline_request *)request)->link;
    frame_send(link, (struct round_id){0}, body, payload);
    if (link->ended)
        return fail(status, CODE_CANCELLED, "it was cancelled");
    return true;
}

void inline_storage_serve(struct link *link, void (*wait)(void))
{
    static const struct storage_config config = {.location = "/memory",
                                                 .retention = {.trial_best = 1, .trial_latest = 2}};
    static struct blob_watch watch;
    struct message *first = link_take(link);
    ensure(first && message_frame(first)->body_case == WIRE__FRAME__BODY_STORAGE_REQUEST);
    struct inline_request call = {
        {.args = message_frame(first)->storage_request, .blobs = {&memory_store, &config, &watch}},
        link,
        wait};
    struct status status;
    bool ok = storage_request_run(&call.request, &status);
    link_close(link, ok ? NULL : &status);
    message_free(first);
}
