#include "common/courier.h"

#include <stdlib.h>
#include <string.h>

#include "common/methods.h"
#include "common/text.h"

bool courier_open(struct courier *courier, const struct dialler *dialler,
                  const char *const *addresses, const ProtobufCMessage *opening,
                  struct status *status)
{
    walk_start(&courier->walk);
    courier->addresses = addresses;
    courier->links = calloc(courier->walk.map->shards, sizeof(struct link *));
    courier->windows = calloc(courier->walk.map->shards, sizeof *courier->windows);
    if (!courier->links || !courier->windows)
        return fail_memory(status);
    courier->link_count = courier->walk.map->shards;
    for (struct walk walk = courier->walk; !walk_is_over(&walk);
         walk_advance(&walk, walk.next.count)) {
        struct link **link = &courier->links[walk.next.shard];
        if (*link)
            continue;
        *link = dialler_call(dialler, addresses[walk.next.shard], &METHOD_EXCHANGE);
        if (!*link)
            return fail_memory(status);
        frame_send(*link, (struct stamp){0}, opening, NULL);
    }
    return true;
}

void courier_close(struct courier *courier)
{
    for (uint32_t shard = 0; shard < courier->link_count; shard++) {
        link_close(courier->links[shard], NULL);
        window_close(&courier->windows[shard]);
    }
    free(courier->links);
    free(courier->windows);
    *courier = (struct courier){0};
}

/* With a shard that is elsewhere, or on any other trouble, the spans go on in the stream. */
static void offer_window(struct window *window, const Wire__Invitation *invitation,
                         handover_function *hand_over)
{
    struct status ignored;
    struct handover handover = {.descriptor = -1};
    if (window->backing || invitation->ticket.len != sizeof handover.ticket)
        return;
    memcpy(&handover.ticket, invitation->ticket.data, sizeof handover.ticket);
    if (hand_over(invitation->socket, &handover, &ignored))
        window->backing = backing_create(WINDOW_BYTES, &ignored);
    if (!window->backing)
        return;
    handover.descriptor = window->backing->descriptor;
    hand_over(invitation->socket, &handover, &ignored);
}

bool courier_mind_window(struct courier *courier, handover_function *hand_over,
                         struct status *status)
{
    struct window *window = &courier->windows[courier->walk.next.shard];
    struct message *message = courier_link(courier)->waiting;
    const Wire__Frame *frame = message_frame(message);
    if (frame->body_case == WIRE__FRAME__BODY_INVITATION) {
        offer_window(window, frame->invitation, hand_over);
        link_skip(courier_link(courier));
        return true;
    }
    uint64_t bytes = frame->body_case == WIRE__FRAME__BODY_SPAN ? frame->span->window_bytes : 0;
    if (bytes == 0)
        return true;
    if (!window->backing || bytes > WINDOW_SLOT_BYTES || message->payload.bytes > 0)
        return fail_unexpected(status, frame, "for a window that is not there, or is smaller");
    struct iovec *part = message_allocate(message, sizeof *part);
    if (!part)
        return fail_memory(status);
    *part = (struct iovec){window_take_slot(window), bytes};
    message->payload = (struct payload){part, 1, bytes, NULL};
    return true;
}

void courier_advance(struct courier *courier, uint64_t count)
{
    struct link *link = courier_link(courier);
    if (message_frame(link->waiting)->span->window_bytes > 0)
        frame_send(link, (struct stamp){0}, &((Wire__Heartbeat)WIRE__HEARTBEAT__INIT).base, NULL);
    link_skip(link);
    walk_advance(&courier->walk, count);
}

void courier_name_next(const struct courier *courier, char *text, size_t size)
{
    uint32_t shard = courier->walk.next.shard;
    text_format(text, size, "shard %u (%s)", shard, courier->addresses[shard]);
}

bool courier_check(const struct courier *courier, struct status *status)
{
    if (!link_drained(courier_link(courier)))
        return true;
    char shard[600];
    courier_name_next(courier, shard, sizeof shard);
    link_fail(courier_link(courier), status);
    return fail(status, status->code, "%s: %s", shard, status->message);
}

bool courier_check_connections(const struct courier *courier, struct status *status)
{
    for (uint32_t shard = 0; shard < courier->link_count; shard++) {
        const struct link *link = courier->links[shard];
        enum code code = link && link->ended ? link->status.code : CODE_OK;
        if (code == CODE_UNAVAILABLE || code == CODE_CANCELLED || code == CODE_EXHAUSTED)
            return fail(status, code, "shard %u (%s): %s", shard, courier->addresses[shard],
                        link->status.message);
    }
    return true;
}
