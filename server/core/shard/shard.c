#include "server/core/shard/shard.h"

#include <stdlib.h>

#include "common/text.h"
#include "server/core/lobby.h"
#include "server/core/shard/part.h"

struct shard {
    struct site site;
    struct status lost;
    struct lobby lobby;
    LIST_HEAD(, part) parts;
    struct store *retired; /* of jobs that are gone, until the network lets go of them */
};

struct shard *shard_new(const struct shard_setup *setup)
{
    struct shard *shard = calloc(1, sizeof *shard);
    if (shard) {
        shard->site.setup = *setup;
        shard->site.batch.device = setup->device;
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
    link_close(shard->site.lead, &shard->lost);
    shard->site.lead = NULL;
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
    shard->site.lead = lead;
    Wire__Enlist enlist = WIRE__ENLIST__INIT;
    enlist.protocol = PROTOCOL_VERSION;
    enlist.shard = shard->site.setup.index;
    enlist.shards = shard->site.setup.shards;
    enlist.address = shard->site.setup.address;
    enlist.device = shard->site.setup.device->description;
    enlist.gpu = shard->site.setup.device->gpu;
    frame_send(lead, (struct stamp){0}, &enlist.base, NULL);
}

const struct status *shard_lead_lost(const struct shard *shard)
{
    return shard->site.lead ? NULL : &shard->lost;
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

static bool has_id(const struct seat *seat, const void *id)
{
    return seat->id == *(const uint64_t *)id;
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
        seat_offer_region(seat, shard->site.setup.index, handover);
}

static bool admit_trainer(struct shard *shard, struct link *link, const Wire__Attach *attach)
{
    struct status status;
    struct seat *seat = find_seat(shard, has_id, &attach->seat);
    if (!seat)
        return false;
    if (seat->phase != SEAT_VACANT) {
        status_set(&status, CODE_EXISTS,
                   "rank %u is attached to shard %u already; each shard must advertise an address "
                   "of its own",
                   seat->rank, shard->site.setup.index);
        link_close(link, &status);
        return true;
    }
    const struct entropy *entropy = &shard->site.setup.entropy;
    struct ticket ticket;
    ticket.words[0] = entropy->next(entropy->context);
    ticket.words[1] = entropy->next(entropy->context);
    link_skip(link);
    seat_invite(seat, link, shard->site.setup.socket, ticket);
    return true;
}

static bool admit_courier(struct shard *shard, struct link *link, const Wire__Frame *frame)
{
    bool fetches = frame->body_case == WIRE__FRAME__BODY_FETCH;
    struct part *part;
    LIST_FOREACH (part, &shard->parts, entry) {
        if (fetches && outlet_has_ticket(&part->outlet, frame->fetch->ticket))
            outlet_fetch(&part->outlet, link);
        else if (!fetches && inlet_awaits(&part->inlet, frame->fill->ticket))
            inlet_fill(&part->inlet, link);
        else
            continue;
        return true;
    }
    return false;
}

/* A caller that is unknown is left waiting: it may have heard from the lead before this shard did.
 */
static bool admit(void *shard, struct link *link, int purpose)
{
    (void)purpose;
    const Wire__Frame *frame = link_peek(link);
    if (frame->body_case == WIRE__FRAME__BODY_ATTACH)
        return admit_trainer(shard, link, frame->attach);
    if (frame->body_case == WIRE__FRAME__BODY_FETCH || frame->body_case == WIRE__FRAME__BODY_FILL)
        return admit_courier(shard, link, frame);
    struct status status;
    status_set_unexpected(&status, frame, "in place of Attach");
    link_close(link, &status);
    return true;
}

static void create_part(struct shard *shard, const Wire__Frame *frame)
{
    const Wire__Create *create = frame->create;
    struct status status = {0};
    struct store *store =
        store_new(create, shard->site.setup.index, shard->site.setup.device, &status);
    struct part *part =
        store ? part_new(create->job, frame->epoch, store, &shard->site, &status) : NULL;
    Wire__Error error = error_from_status(&status);
    Wire__Created created = WIRE__CREATED__INIT;
    if (part) {
        LIST_INSERT_HEAD(&shard->parts, part, entry);
        created.bytes = store->bytes;
    } else {
        log_line(&shard->site.setup.log, LOG_WARNING, "job '%s': %s", create->job, status.message);
        created.error = &error;
        if (store)
            retire(shard, store);
    }
    frame_send(shard->site.lead, frame_stamp(frame), &created.base, NULL);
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
    case WIRE__FRAME__BODY_SNAPSHOTS:
    case WIRE__FRAME__BODY_SAVE:
    case WIRE__FRAME__BODY_LOAD:
    case WIRE__FRAME__BODY_ADOPT:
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
    log_line(&shard->site.setup.log, LOG_ERROR, "job '%s' is lost: %s", part->name,
             status->message);
    Wire__Error error = error_from_status(status);
    Wire__Complaint complaint = WIRE__COMPLAINT__INIT;
    complaint.error = &error;
    frame_send(shard->site.lead, (struct stamp){.epoch = part->epoch}, &complaint.base, NULL);
    drop_part(shard, part, status);
}

bool shard_poll(struct shard *shard, uint64_t now_ms)
{
    bool active = false;
    for (; shard->site.lead && shard->site.lead->waiting; active = true)
        hear_lead(shard, link_take(shard->site.lead));
    if (shard->site.lead && link_drained(shard->site.lead))
        lose_lead(shard, &shard->site.lead->status);
    for (struct part *part = LIST_FIRST(&shard->parts), *next; part; part = next) {
        next = LIST_NEXT(part, entry);
        struct status status;
        if (!part_poll(part, &active, &status))
            abandon_part(shard, part, &status);
    }
    reap(shard);
    return lobby_poll(&shard->lobby, now_ms, admit, shard) || active;
}
