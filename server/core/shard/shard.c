#include "server/core/shard/shard.h"

#include <stdlib.h>

#include "common/text.h"
#include "server/core/lobby.h"
#include "server/core/shard/part.h"

struct shard {
    struct shard_setup setup;
    struct link *lead;
    struct status lost;
    struct lobby lobby;
    LIST_HEAD(, part) parts;
    struct store *retired; /* of jobs that are gone, until the network lets go of them */
    struct batch batch;
};

struct shard *shard_new(const struct shard_setup *setup)
{
    struct shard *shard = calloc(1, sizeof *shard);
    if (shard) {
        shard->setup = *setup;
        shard->batch.device = setup->device;
    }
    return shard;
}

static void retire(struct shard *shard, struct store *store)
{
    store->next = shard->retired;
    shard->retired = store;
}

static void reap(struct shard *shard)
{
    for (struct store **place = &shard->retired; *place;) {
        struct store *store = *place;
        if (store_is_lent(store)) {
            place = &store->next;
        } else {
            *place = store->next;
            store_free(store);
        }
    }
}

static void drop_part(struct shard *shard, struct part *part, const struct status *reason)
{
    LIST_REMOVE(part, entry);
    retire(shard, part->store);
    part_free(part, reason);
    reap(shard);
}

/* The lead keeps what makes the parts a job, so they go with it. */
static void lose_lead(struct shard *shard, const struct status *reason)
{
    shard->lost = *reason;
    link_close(shard->lead, &shard->lost);
    shard->lead = NULL;
    for (struct part *part = LIST_FIRST(&shard->parts), *next; part; part = next) {
        next = LIST_NEXT(part, entry);
        drop_part(shard, part, &shard->lost);
    }
}

void shard_stop(struct shard *shard)
{
    struct status stopping;
    status_set(&stopping, CODE_UNAVAILABLE, "the shard was stopped");
    lobby_clear(&shard->lobby, &stopping);
    lose_lead(shard, &stopping);
}

void shard_free(struct shard *shard)
{
    if (!shard)
        return;
    shard_stop(shard);
    reap(shard);
    free(shard);
}

void shard_follow(struct shard *shard, struct link *lead)
{
    shard->lead = lead;
    Wire__Enlist enlist = WIRE__ENLIST__INIT;
    enlist.protocol = PROTOCOL_VERSION;
    enlist.shard = shard->setup.index;
    enlist.shards = shard->setup.shards;
    enlist.address = shard->setup.address;
    enlist.device = shard->setup.device->description;
    enlist.gpu = shard->setup.device->gpu;
    frame_send(lead, (struct stamp){0}, &enlist.base, NULL);
}

const struct status *shard_lead_lost(const struct shard *shard)
{
    return shard->lead ? NULL : &shard->lost;
}

void shard_accept(struct shard *shard, struct link *link)
{
    lobby_add(&shard->lobby, link, 0);
}

static struct seat *find_seat(const struct shard *shard,
                              bool (*matches)(const struct seat *seat, const void *key),
                              const void *key)
{
    const struct part *part;
    LIST_FOREACH (part, &shard->parts, entry)
        for (size_t i = 0; i < part->seat_count; i++)
            if (matches(part->seats[i], key))
                return part->seats[i];
    return NULL;
}

static bool is_member(const struct seat *seat, const void *member)
{
    return seat->member == *(const uint64_t *)member;
}

static bool awaits_region(const struct seat *seat, const void *key)
{
    const uint64_t *words = ((const struct ticket *)key)->words;
    return seat->phase == SEAT_INVITED &&
           ((seat->ticket.words[0] ^ words[0]) | (seat->ticket.words[1] ^ words[1])) == 0;
}

void shard_offer_region(struct shard *shard, const struct handover *handover)
{
    struct seat *seat = find_seat(shard, awaits_region, &handover->ticket);
    if (seat)
        seat_offer_region(seat, shard->setup.index, handover);
}

static bool admit(void *context, struct link *link, int purpose)
{
    (void)purpose;
    struct shard *shard = context;
    const Wire__Frame *frame = link_peek(link);
    struct status status;
    if (frame->body_case != WIRE__FRAME__BODY_ATTACH) {
        status_set_unexpected(&status, frame, "in place of Attach");
        link_close(link, &status);
        return true;
    }
    struct seat *seat = find_seat(shard, is_member, &frame->attach->member);
    if (!seat)
        return false; /* the trainer may have heard from the lead before this shard did */
    if (seat->phase != SEAT_VACANT) {
        status_set(&status, CODE_EXISTS,
                   "rank %u is attached to shard %u already; each shard must advertise an address "
                   "of its own",
                   seat->rank, shard->setup.index);
        link_close(link, &status);
        return true;
    }
    const struct entropy *entropy = &shard->setup.entropy;
    struct ticket ticket;
    ticket.words[0] = entropy->next(entropy->context);
    ticket.words[1] = entropy->next(entropy->context);
    link_skip(link);
    seat_invite(seat, link, shard->setup.socket, ticket);
    return true;
}

static void create_part(struct shard *shard, const Wire__Frame *frame)
{
    const Wire__Create *create = frame->create;
    struct status status = {0};
    struct store *store = store_new(create, shard->setup.index, shard->setup.device, &status);
    struct part *part =
        store ? part_new(create->job, frame->epoch, store, &shard->batch, &status) : NULL;
    Wire__Error error = error_from_status(&status);
    Wire__Created created = WIRE__CREATED__INIT;
    if (part) {
        LIST_INSERT_HEAD(&shard->parts, part, entry);
        created.bytes = store->bytes;
    } else {
        log_line(&shard->setup.log, LOG_WARNING, "job '%s': %s", create->job, status.message);
        created.error = &error;
        if (store)
            retire(shard, store);
    }
    frame_send(shard->lead, frame_stamp(frame), &created.base, NULL);
}

static struct part *find_part(const struct shard *shard, uint64_t epoch)
{
    struct part *part;
    LIST_FOREACH (part, &shard->parts, entry)
        if (part->epoch == epoch)
            return part;
    return NULL;
}

static void hear_lead(struct shard *shard, struct message *message)
{
    const Wire__Frame *frame = message_frame(message);
    struct part *part = find_part(shard, frame->epoch);
    struct status status;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_OPEN:
    case WIRE__FRAME__BODY_PLAN:
    case WIRE__FRAME__BODY_DECISION:
    case WIRE__FRAME__BODY_READ:
        if (!part)
            break;
        part_add_order(part, message);
        return;
    case WIRE__FRAME__BODY_CREATE:
        if (!part)
            create_part(shard, frame);
        break;
    case WIRE__FRAME__BODY_DROP:
        status_set(&status, CODE_ABORTED, "the job is gone");
        if (part)
            drop_part(shard, part, &status);
        break;
    default:
        status_set_unexpected(&status, frame, "from the lead");
        lose_lead(shard, &status);
    }
    message_free(message);
}

static void abandon_part(struct shard *shard, struct part *part, const struct status *status)
{
    log_line(&shard->setup.log, LOG_ERROR, "job '%s' is lost: %s", part->name, status->message);
    Wire__Error error = error_from_status(status);
    Wire__Complaint complaint = WIRE__COMPLAINT__INIT;
    complaint.error = &error;
    frame_send(shard->lead, (struct stamp){.epoch = part->epoch}, &complaint.base, NULL);
    drop_part(shard, part, status);
}

bool shard_poll(struct shard *shard, uint64_t now_ms)
{
    bool active = false;
    for (; shard->lead && shard->lead->waiting; active = true)
        hear_lead(shard, link_take(shard->lead));
    if (shard->lead && link_drained(shard->lead))
        lose_lead(shard, &shard->lead->status);
    for (struct part *part = LIST_FIRST(&shard->parts), *next; part; part = next) {
        next = LIST_NEXT(part, entry);
        struct status status;
        if (!part_poll(part, shard->lead, &shard->setup.log, &active, &status))
            abandon_part(shard, part, &status);
    }
    reap(shard);
    return lobby_poll(&shard->lobby, now_ms, admit, shard) || active;
}
