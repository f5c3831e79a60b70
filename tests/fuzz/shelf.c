#include "tests/fuzz/shelf.h"

#include "storage/storage_request.h"

/* This file stands in for storage/storage_service.c. */
struct call {
    struct storage_request request;
    struct link *link;
    void (*wait)(void);
};

struct message *storage_request_receive(struct storage_request *request, struct status *status)
{
    struct call *call = (struct call *)request;
    if (!call->link->waiting && call->wait)
        call->wait();
    status_set(status, CODE_CANCELLED, "it was cancelled");
    return link_take(call->link);
}

bool storage_request_answer(struct storage_request *request, const ProtobufCMessage *body,
                            const struct payload *payload, struct status *status)
{
    struct link *link = ((struct call *)request)->link;
    frame_send(link, (struct round_id){0}, body, payload);
    return !link->ended || fail(status, CODE_CANCELLED, "it was cancelled");
}

void shelf_serve(struct link *link, void (*wait)(void))
{
    static const struct storage_config config = {.location = "/shelf",
                                                 .retention = {.trial_best = 1, .trial_latest = 2}};
    static struct watch watch;
    struct message *order = link_take(link);
    ensure(order && message_frame(order)->body_case == WIRE__FRAME__BODY_STORAGE_REQUEST);
    struct call call = {
        {.order = message_frame(order)->storage_request, .blobs = {&memory_store, &config, &watch}},
        link,
        wait};
    struct status status;
    link_close(link, storage_request_run(&call.request, &status) ? NULL : &status);
    message_free(order);
}
