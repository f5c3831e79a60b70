#include "server/core/shard/shard.h"

#include <stdlib.h>

#include "common/text.h"
#include "server/core/lobby.h"
#include "server/core/shard/part.h"

enum {
    /* The least that one which is retiring waits to reach the lead, and for any word from it. */
    UNREACHED_PATIENCE_MS = 2000,
    SILENCE_PATIENCE_MS = 15000,
    WATCH_MS = 100,
};

struct shard {
    struct site site;
    uint64_t process;
    bool following;
    bool answered; /* the lead has spoken on this link */
    struct status lost;
    enum {
        SERVING,
        RETIRING,
        RETIRED
    } phase;
    uint64_t stop_by_ms;
    uint64_t heard_ms;
    uint64_t watched_ms;
    uint64_t polled_ms;
    struct status unsaved;
    struct lobby lobby;
    LIST_HEAD(, part) parts;
    struct store *shelved; /* of jobs that are gone, until the network lets go of them */
};

struct shard *shard_new(const struct shard_setup *setup)
{
    struct shard *shard = calloc(1, sizeof *shard);
    struct batch *batch = batch_new(setup->device);
    if (!shard || !batch) {
        free(shard);
        free(batch);
        return NULL;
    }
    shard->site.setup = *setup;
    shard->site.batch = batch;
    shard->process = setup->entropy.next(setup->entropy.context);
    return shard;
}

static void shelve(struct shard *shard, struct store *store)
{
    store->next = shard->shelved;
    shard->shelved = store;
}

static void reap(struct shard *shard)
{
    for (struct store **place = &shard->shelved; *place;) {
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
    shelve(shard, part->store);
    part_free(part, reason);
    reap(shard);
}

void shard_stop(struct shard *shard)
{
    status_set(&shard->lost, CODE_UNAVAILABLE, "the shard was stopped");
    lobby_clear(&shard->lobby, &shard->lost);
    for (struct part *part = LIST_FIRST(&shard->parts), *next; part; part = next) {
        next = LIST_NEXT(part, entry);
        drop_part(shard, part, &shard->lost);
    }
    link_close(shard->site.lead, &shard->lost);
    shard->site.lead = NULL;
    shard->following = false;
}

static void ask_to_retire(const struct shard *shard)
{
    Wire__Retire retire = WIRE__RETIRE__INIT;
    if (shard->stop_by_ms > shard->polled_ms)
        retire.timeout_ms = shard->stop_by_ms - shard->polled_ms;
    if (shard->site.lead && shard->phase == RETIRING)
        frame_send(shard->site.lead, (struct stamp){0}, &retire.base, NULL);
}

void shard_retire(struct shard *shard, uint64_t now_ms)
{
    if (shard->phase != SERVING)
        return;
    shard->phase = RETIRING;
    shard->heard_ms = shard->polled_ms = now_ms;
    shard->stop_by_ms = now_ms + shard->site.setup.stop_ms;
    ask_to_retire(shard);
}

const struct status *shard_retired(const struct shard *shard)
{
    return shard->phase == RETIRED ? &shard->unsaved : NULL;
}

/* Only the lead knows what its parts are worth, so without it there is nothing to be saved. */
static void mind_retiring(struct shard *shard, uint64_t now_ms)
{
    bool reached = shard->following && shard->answered;
    bool hopeful = reached && shard->site.setup.storage.call;
    uint64_t patience_ms = hopeful                                 ? SILENCE_PATIENCE_MS
                           : reached || !LIST_EMPTY(&shard->parts) ? UNREACHED_PATIENCE_MS
                                                                   : 0;
    if (shard->phase != RETIRING || now_ms - shard->heard_ms < patience_ms)
        return;
    bool has_unsaved = !LIST_EMPTY(&shard->parts) && shard->site.setup.storage.call;
    if (has_unsaved && !shard->site.setup.final && now_ms < shard->stop_by_ms)
        return;
    if (has_unsaved)
        status_set(&shard->unsaved, CODE_UNAVAILABLE,
                   "the lead does not answer; unless it has saved the jobs, they will go back to "
                   "their checkpoints");
    shard->phase = RETIRED;
}

void shard_free(struct shard *shard)
{
    if (!shard)
        return;
    shard_stop(shard);
    reap(shard);
    free(shard->site.batch);
    free(shard);
}

void shard_follow(struct shard *shard, struct link *lead)
{
    link_close(shard->site.lead, NULL);
    shard->site.lead = lead;
    shard->following = true;
    shard->answered = false;
    uint64_t epochs[2 * MAX_JOBS];
    Wire__Enlist enlist = WIRE__ENLIST__INIT;
    enlist.epochs = epochs;
    const struct part *part;
    LIST_FOREACH (part, &shard->parts, entry)
        if (enlist.n_epochs < sizeof epochs / sizeof *epochs)
            epochs[enlist.n_epochs++] = part->epoch;
    enlist.process = shard->process;
    enlist.protocol = PROTOCOL_VERSION;
    enlist.shard = shard->site.setup.index;
    enlist.shards = shard->site.setup.shards;
    enlist.address = shard->site.setup.address;
    enlist.device = shard->site.setup.device->description;
    enlist.gpu = shard->site.setup.device->gpu;
    const struct storage *storage = &shard->site.setup.storage;
    enlist.has_storage = storage->call != NULL;
    enlist.storage_id = storage->id;
    enlist.storage_failure = storage->failure ? storage->failure : "";
    frame_send(lead, (struct stamp){0}, &enlist.base, NULL);
    ask_to_retire(shard);
}

const struct status *shard_lead_lost(const struct shard *shard)
{
    return shard->following ? NULL : &shard->lost;
}

bool shard_is_calling(const struct shard *shard)
{
    return shard->following && !shard->answered && shard->site.lead->backlog_bytes > 0;
}

struct shard_counts shard_count(const struct shard *shard)
{
    struct shard_counts counts = shard->site.counts;
    const struct part *part;
    LIST_FOREACH (part, &shard->parts, entry)
        counts.held_bytes += part->store->bytes;
    return counts;
}

size_t shard_doings(const struct shard *shard, struct doing *doings, size_t most)
{
    static const enum doing_phase phases[] = {
        [ROUND_GATHERING] = DOING_GATHERING,
        [ROUND_MEASURING] = DOING_MEASURING,
        [ROUND_VOTED] = DOING_VOTED,
        [ROUND_APPLYING] = DOING_APPLYING,
    };
    size_t count = 0;
    const struct part *part;
    LIST_FOREACH (part, &shard->parts, entry)
        if (count < most)
            doings[count++] =
                (struct doing){part->name, part->round.stamp, phases[part->round.phase]};
    return count;
}

static void count_time(struct shard *shard, uint64_t now_ms)
{
    bool applying = false;
    const struct part *part;
    LIST_FOREACH (part, &shard->parts, entry)
        applying |= part->round.phase == ROUND_APPLYING;
    shard->site.counts.applying_ms += applying ? now_ms - shard->polled_ms : 0;
    shard->polled_ms = now_ms;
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
    return seat->phase == SEAT_INVITED && ticket_equal(&seat->ticket, key);
}

void shard_offer_region(struct shard *shard, const struct handover *handover)
{
    struct seat *seat = find_seat(shard, awaits_region, &handover->ticket);
    if (seat)
        seat_offer_region(seat, shard->site.setup.index, handover);
    struct part *part;
    LIST_FOREACH (part, &shard->parts, entry)
        outlet_offer_window(&part->outlet, handover);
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
    link_skip(link);
    seat_invite(seat, link, site_invite(&shard->site, link));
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
    struct status status;
    if (frame->body_case == WIRE__FRAME__BODY_FETCH)
        return admit_courier(shard, link, frame);
    if (link_check_writer(link, &status)) {
        if (frame->body_case == WIRE__FRAME__BODY_ATTACH)
            return admit_trainer(shard, link, frame->attach);
        if (frame->body_case == WIRE__FRAME__BODY_FILL)
            return admit_courier(shard, link, frame);
        status_set_unexpected(&status, frame, "in place of Attach");
    }
    link_close(link, &status);
    return true;
}

static void create_part(struct shard *shard, const Wire__Frame *frame)
{
    const Wire__Create *create = frame->create;
    struct status status = {0};
    struct store *store = store_new(create, shard->site.setup.index, shard->site.setup.device,
                                    shard->site.setup.budget, &status);
    struct part *part =
        store ? part_new(create->job, frame->epoch, store, &shard->site, &status) : NULL;
    Wire__Error error = error_from_status(&status);
    Wire__Created created = WIRE__CREATED__INIT;
    if (part) {
        LIST_INSERT_HEAD(&shard->parts, part, entry);
        part->outlet.keeps_spare = create->saved_often;
        created.bytes = store->bytes;
    } else {
        log_line(&shard->site.setup.log, LOG_WARNING, "job '%s': %s", create->job, status.message);
        created.error = &error;
        if (store)
            shelve(shard, store);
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
    case WIRE__FRAME__BODY_HEARTBEAT:
        break;
    case WIRE__FRAME__BODY_RELEASE:
        shard->phase = RETIRED;
        if (frame->release->error)
            status_from_error(&shard->unsaved, frame->release->error);
        break;
    default:
        status_set_unexpected(&shard->lost, frame, "from the lead");
        shard->following = false;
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

static void watch_trainers(struct shard *shard, uint64_t now_ms)
{
    if (now_ms - shard->watched_ms < WATCH_MS)
        return;
    shard->watched_ms = now_ms;
    struct part *part;
    LIST_FOREACH (part, &shard->parts, entry)
        part_watch_trainers(part);
}

bool shard_poll(struct shard *shard, uint64_t now_ms)
{
    bool active = false;
    struct link *lead = shard->site.lead;
    for (; shard->following && lead->waiting; active = true) {
        shard->answered = true;
        shard->heard_ms = now_ms;
        hear_lead(shard, link_take(lead));
    }
    if (shard->following && link_drained(lead)) {
        shard->lost = lead->status;
        shard->following = false;
    }
    count_time(shard, now_ms);
    mind_retiring(shard, now_ms);
    watch_trainers(shard, now_ms);
    for (struct part *part = LIST_FIRST(&shard->parts), *next; part; part = next) {
        next = LIST_NEXT(part, entry);
        struct status status;
        if (!part_poll(part, &active, &status))
            abandon_part(shard, part, &status);
    }
    reap(shard);
    return lobby_poll(&shard->lobby, now_ms, admit, shard) || active;
}
