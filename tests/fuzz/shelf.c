#include "tests/fuzz/shelf.h"

#include "storage/errand.h"

/* This file stands in for storage/archive.c. */
struct call {
    struct errand errand;
    struct link *link;
    void (*wait)(void);
};

struct message *errand_receive(struct errand *errand, struct status *status)
{
    struct call *call = (struct call *)errand;
    if (!call->link->waiting && call->wait)
        call->wait();
    status_set(status, CODE_CANCELLED, "it was cancelled");
    return link_take(call->link);
}

bool errand_answer(struct errand *errand, const ProtobufCMessage *body,
                   const struct payload *payload, struct status *status)
{
    struct link *link = ((struct call *)errand)->link;
    frame_send(link, (struct stamp){0}, body, payload);
    return !link->ended || fail(status, CODE_CANCELLED, "it was cancelled");
}

void shelf_serve(struct link *link, void (*wait)(void))
{
    static const struct storage_config config = {.location = "/shelf",
                                                 .retention = {.trial_best = 1, .trial_latest = 2}};
    static struct watch watch;
    struct message *order = link_take(link);
    ensure(order && message_frame(order)->body_case == WIRE__FRAME__BODY_ERRAND);
    struct call call = {
        {.order = message_frame(order)->errand, .store = {&memory_store, &config, &watch}},
        link,
        wait};
    struct status status;
    link_close(link, errand_run(&call.errand, &status) ? NULL : &status);
    message_free(order);
}
