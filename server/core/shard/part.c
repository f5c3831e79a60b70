#include "server/core/shard/part.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/text.h"

struct part *part_new(const char *name, uint64_t epoch, struct store *store, struct site *site,
                      struct status *status)
{
    struct part *part = calloc(1, sizeof *part);
    if (!part) {
        status_set_memory(status);
        return NULL;
    }
    text_format(part->name, sizeof part->name, "%s", name);
    part->epoch = epoch;
    part->site = site;
    part->store = store;
    part->outlet = (struct outlet){.site = site, .store = store};
    part->inlet = (struct inlet){.site = site, .store = store};
    part->orders_end = &part->orders;
    if (round_init(&part->round, store, site->batch, status))
        return part;
    part_free(part, status);
    return NULL;
}

static void free_seats(struct seat **seats, size_t count, const struct status *reason)
{
    for (size_t i = 0; i < count; i++)
        seat_free(seats[i], reason);
    free(seats);
}

static struct message *take_order(struct part *part)
{
    struct message *order = part->orders;
    part->orders = order->next;
    if (!part->orders)
        part->orders_end = &part->orders;
    return order;
}

void part_free(struct part *part, const struct status *reason)
{
    struct status ignored;
    device_wait(part->store->device, part->round.mark, &ignored);
    while (part->orders)
        message_free(take_order(part));
    free_seats(part->seats, part->seat_count, reason);
    outlet_clear(&part->outlet, reason);
    inlet_clear(&part->inlet, reason);
    round_free(&part->round);
    free(part);
}

void part_add_order(struct part *part, struct message *order)
{
    if (message_frame(order)->body_case == WIRE__FRAME__BODY_ADOPT)
        part->epoch = message_frame(order)->adopt->epoch;
    order->next = NULL;
    *part->orders_end = order;
    part->orders_end = &order->next;
}

/* Moves the member's seat out of the part, or makes one. */
static struct seat *claim_seat(struct part *part, const Wire__Member *member, struct status *status)
{
    for (size_t i = 0; i < part->seat_count; i++) {
        struct seat *seat = part->seats[i];
        if (seat && seat->id == member->seat) {
            part->seats[i] = NULL;
            return seat;
        }
    }
    return seat_new(member, part->store, status);
}

static bool open_round(struct part *part, struct stamp stamp, const Wire__Open *open,
                       struct status *status)
{
    size_t count = open->n_members;
    if (count > MAX_TRAINERS)
        return fail(status, CODE_INVALID, "the lead opened a round with too many members");
    /* The device may still be reading regions and setting flags for the round that this replaces.
     */
    if (!device_wait(part->store->device, part->round.mark, status))
        return false;
    struct seat **seats = calloc(count + 1, sizeof(struct seat *));
    bool ok = seats || fail_memory(status);
    for (size_t i = 0; ok && i < count; i++) {
        seats[i] = claim_seat(part, open->members[i], status);
        ok = seats[i] != NULL;
        if (ok) {
            seats[i]->sitting_out = open->members[i]->sitting_out;
            seats[i]->absent = open->store && open->members[i]->rank != open->storing_rank;
        }
    }
    struct status gone;
    status_set(&gone, CODE_ABORTED, "this trainer is no longer a member of the job");
    free_seats(part->seats, part->seat_count, &gone);
    part->seats = seats;
    part->seat_count = seats ? count : 0;
    return ok && round_seat(&part->round, stamp, seats, count, status);
}

/* A Plan or a Decision. */
static bool obey_in_round(struct round *round, struct message *order, struct status *status)
{
    const Wire__Frame *frame = message_frame(order);
    if (frame->body_case == WIRE__FRAME__BODY_DECISION &&
        stamp_compare(frame_stamp(frame), round->stamp) < 0)
        return true; /* a reminder */
    if (!stamp_equal(frame_stamp(frame), round->stamp))
        return fail_unexpected(status, frame, "for a round that is not open");
    if (frame->body_case == WIRE__FRAME__BODY_DECISION)
        return decision_check_final(frame, status) && round_decide(round, frame->decision, status);
    return round_set_plan(round, order, status);
}

static bool obey(struct part *part, struct message *order, struct status *status)
{
    const Wire__Frame *frame = message_frame(order);
    bool ok;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_SNAPSHOTS:
        outlet_set_snapshots(&part->outlet, order);
        return true;
    case WIRE__FRAME__BODY_SAVE:
        outlet_save(&part->outlet, order);
        return true;
    case WIRE__FRAME__BODY_LOAD:
        inlet_load(&part->inlet, part->name, order);
        return true;
    case WIRE__FRAME__BODY_ADOPT:
        ok = open_round(part, (struct stamp){.epoch = frame->adopt->epoch},
                        &(Wire__Open)WIRE__OPEN__INIT, status) &&
             inlet_adopt(&part->inlet, status);
        break;
    case WIRE__FRAME__BODY_OPEN:
        ok = open_round(part, frame_stamp(frame), frame->open, status);
        break;
    default:
        ok = obey_in_round(&part->round, order, status);
    }
    if (order != part->round.plan)
        message_free(order);
    return ok;
}

static enum push_outcome add_push(struct part *part, size_t index, struct status *status)
{
    const struct seat *seat = part->seats[index];
    size_t first = part->round.contributions[index].buckets;
    enum push_outcome outcome = round_add_push(&part->round, index, seat->link->waiting, status);
    struct cargo cargo = round_cargo(&part->round, index);
    part->site->counts.received_bytes[seat_transport(seat)] +=
        cargo_bytes(&cargo, first, part->round.contributions[index].buckets);
    return outcome;
}

static bool feed(struct part *part, size_t index, bool *active, struct status *status)
{
    struct seat *seat = part->seats[index];
    uint64_t *sent = &part->site->counts.sent_bytes[seat_transport(seat)];
    size_t first = seat->feed.next;
    bool ok = seat_feed(seat, part->round.batch, round_published(&part->round), active, status);
    struct cargo cargo = seat_cargo(seat);
    *sent += cargo_bytes(&cargo, first, seat->feed.next);
    return ok && bet_feed(&part->round, index, active, sent, status);
}

/* A trainer's frame can outrun the lead's word of the round, but by one step at most. */
static enum push_outcome hear_request(struct part *part, size_t index, struct status *status)
{
    struct seat *seat = part->seats[index];
    struct round *round = &part->round;
    const Wire__Frame *frame = link_peek(seat->link);
    if (frame->step > round->stamp.step + 1) {
        status_set(status, CODE_OUT_OF_RANGE,
                   "step %" PRIu64 " is out of range: the job is at step %" PRIu64
                   "; send the step that the lead names",
                   frame->step, round->stamp.step);
        return PUSH_REFUSED;
    }
    if (seat_is_owed(seat) || frame->step > round->stamp.step)
        return PUSH_EARLY;
    int order = stamp_compare(frame_stamp(frame), round->stamp);
    if (frame->body_case == WIRE__FRAME__BODY_PUSH) {
        if (order != 0)
            return order < 0 ? PUSH_TAKEN : PUSH_EARLY;
        if (!seat->region && round_is_sending_mean(round))
            return PUSH_EARLY;
        return add_push(part, index, status);
    }
    /* A pull waits for any decision that the trainer knows of. The step cannot move while it is
     * fed, since the next needs this member's push. */
    if (order > 0 || round->phase == ROUND_APPLYING)
        return PUSH_EARLY;
    if (frame->epoch == round->stamp.epoch && frame->step == round->stamp.step)
        seat_owe(seat, (struct feed){.stamp = frame_stamp(frame)}, 0);
    return PUSH_TAKEN;
}

static enum push_outcome hear(struct part *part, size_t index, struct status *status)
{
    struct seat *seat = part->seats[index];
    const Wire__Frame *frame = link_peek(seat->link);
    bool invited = seat->phase == SEAT_INVITED;
    if (invited && frame->body_case == WIRE__FRAME__BODY_PATH)
        return seat_choose_path(seat, frame->path, status) ? PUSH_TAKEN : PUSH_REFUSED;
    if (!invited &&
        (frame->body_case == WIRE__FRAME__BODY_PUSH || frame->body_case == WIRE__FRAME__BODY_PULL))
        return hear_request(part, index, status);
    status_set_unexpected(status, frame, invited ? "in place of Path" : "in place of Push or Pull");
    return PUSH_REFUSED;
}

/* Cuts a member off, and has the lead put it out of the job. */
static void complain(struct part *part, struct seat *seat, const struct status *status)
{
    log_line(&part->site->setup.log, LOG_WARNING, "job '%s': rank %u: %s", part->name, seat->rank,
             status->message);
    Wire__Error error = error_from_status(status);
    Wire__Complaint complaint = WIRE__COMPLAINT__INIT;
    complaint.seat = seat->id;
    complaint.error = &error;
    frame_send(part->site->lead, (struct stamp){.epoch = part->epoch}, &complaint.base, NULL);
    seat_hang_up(seat, status);
}

/* It takes two looks, so that one that is simply leaving has said so to the lead first. */
void part_watch_trainers(struct part *part)
{
    for (size_t i = 0; i < part->seat_count; i++) {
        struct seat *seat = part->seats[i];
        bool orphaned =
            seat->link && seat->region && backing_is_orphaned(region_backing(seat->region));
        struct status death;
        if (orphaned && seat->orphaned) {
            status_set(&death, CODE_UNAVAILABLE, "its process has ended");
            complain(part, seat, &death);
        }
        seat->orphaned = orphaned;
    }
}

static bool serve_seat(struct part *part, size_t index, bool *active, struct status *status)
{
    struct seat *seat = part->seats[index];
    struct link *link = seat->link;
    if (link->ended && link->status.code != CODE_CANCELLED && link->status.code != CODE_OK) {
        *status = link->status;
        return false;
    }
    /* The lead learns of a trainer's death for itself, and says more about it than this could. */
    if (link->ended || link_drained(link)) {
        seat_hang_up(seat, NULL);
        return true;
    }
    enum push_outcome outcome = link->waiting ? hear(part, index, status) : PUSH_EARLY;
    if (outcome == PUSH_TAKEN)
        link_skip(link);
    *active |= outcome == PUSH_TAKEN || outcome == PUSH_BEGUN;
    return outcome != PUSH_REFUSED && feed(part, index, active, status);
}

static bool is_busy(const struct part *part)
{
    return round_is_busy(&part->round) || outlet_is_busy(&part->outlet) ||
           part->inlet.phase == INLET_ADOPTING;
}

bool part_poll(struct part *part, bool *active, struct status *status)
{
    while (part->orders && !is_busy(part)) {
        *active = true;
        if (!obey(part, take_order(part), status))
            return false;
    }
    for (size_t i = 0; i < part->seat_count; i++) {
        struct status fault;
        if (part->seats[i]->link && !serve_seat(part, i, active, &fault))
            complain(part, part->seats[i], &fault);
    }
    return round_advance(&part->round, part->site->lead, active, status) &&
           outlet_poll(&part->outlet, active, status) && inlet_poll(&part->inlet, active, status);
}
