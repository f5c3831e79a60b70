#include "server/core/shard/site.h"

enum {
    REPORT_EVERY_BYTES = 16 << 20
};

struct ticket site_invite(const struct site *site, struct link *link)
{
    struct ticket ticket = ticket_draw(&site->setup.entropy);
    Wire__Invitation invitation = WIRE__INVITATION__INIT;
    invitation.socket = site->setup.socket;
    invitation.ticket = (ProtobufCBinaryData){sizeof ticket, (uint8_t *)&ticket};
    frame_send(link, (struct stamp){0}, &invitation.base, NULL);
    return ticket;
}

static void report(const struct headway *headway, const struct site *site, Wire__Headway *body)
{
    body->id = headway->id;
    body->bytes = headway->bytes;
    if (site->lead)
        frame_send(site->lead, (struct stamp){0}, &body->base, NULL);
}

void headway_add(struct headway *headway, const struct site *site, uint64_t bytes)
{
    headway->bytes += bytes;
    if (headway->bytes - headway->reported_bytes < REPORT_EVERY_BYTES)
        return;
    headway->reported_bytes = headway->bytes;
    report(headway, site, &(Wire__Headway)WIRE__HEADWAY__INIT);
}

void headway_finish(const struct headway *headway, const struct site *site, uint64_t held_bytes,
                    const struct status *failure, Wire__Receipt *receipt)
{
    Wire__Error error;
    Wire__Headway body = WIRE__HEADWAY__INIT;
    body.finished = true;
    body.held_bytes = held_bytes;
    body.receipt = receipt;
    body.no_copy = headway->no_copy;
    if (failure) {
        error = error_from_status(failure);
        body.error = &error;
    }
    report(headway, site, &body);
}

struct link *site_run_errand(const struct site *site, Wire__Errand *errand, struct status *status)
{
    errand->shard = site->setup.index;
    return storage_run(&site->setup.storage, errand, status);
}
