#include "server/core/shard/outlet.h"

#include <stdlib.h>
#include <string.h>

#include "common/window.h"

enum {
    SPANS_AT_ONCE = 16,
    /* For less than this, a window is not worth its page faults. */
    WINDOW_WORTH_BYTES = 2 * WINDOW_BYTES,
};

/* One reader's call, or one checkpoint's file. */
struct outflow {
    LIST_ENTRY(outflow) entry;
    struct link *link;
    struct message *request; /* a Fetch or a Save, which the walk points into */
    uint64_t ticket;
    enum dtype dtype;
    struct walk walk;
    struct headway headway; /* with an id only for a Save */
    bool invited;
    struct ticket invitation;
    struct window window;
    uint64_t freed_slots;
};

static void free_flow(struct outflow *flow, const struct status *failure)
{
    LIST_REMOVE(flow, entry);
    link_close(flow->link, failure);
    message_free(flow->request);
    window_close(&flow->window);
    free(flow);
}

static void end_flow(struct outlet *outlet, struct outflow *flow, const struct status *failure)
{
    if (flow->headway.id) {
        const Wire__Frame *answer = failure ? NULL : link_peek(flow->link);
        headway_finish(&flow->headway, outlet->site, outlet->store->bytes, failure,
                       answer ? answer->receipt : NULL);
    }
    free_flow(flow, failure);
}

/* ---- Snapshots */

static void drop_image(struct outlet *outlet)
{
    copying_stop(&outlet->copying);
    if (outlet->keeps_spare && !outlet->spare) {
        outlet->spare = outlet->image;
        outlet->spare_offered = false;
    } else {
        image_drop(outlet->image);
    }
    message_free(outlet->order);
    outlet->image = NULL;
    outlet->order = NULL;
}

void outlet_clear(struct outlet *outlet, const struct status *reason)
{
    for (struct outflow *flow = LIST_FIRST(&outlet->flows), *next; flow; flow = next) {
        next = LIST_NEXT(flow, entry);
        free_flow(flow, reason);
    }
    drop_image(outlet);
    image_drop(outlet->spare);
    outlet->spare = NULL;
    outlet->live = outlet->kept = 0;
}

static struct image *take_image(struct outlet *outlet, const uint8_t *arrays, struct status *status)
{
    struct image *spare = outlet->spare;
    outlet->spare = NULL;
    if (spare && !image_is_lent(spare) && image_reuse(spare, outlet->store, arrays))
        return spare;
    image_drop(spare);
    return image_new(outlet->store, arrays, outlet->site->setup.host, status);
}

/* With no memory for a spare, the first save learns whether there is any for a snapshot. */
static void mind_spare(struct outlet *outlet, bool *active)
{
    struct status shortage;
    if (outlet->keeps_spare && !outlet->image && outlet->spare_for_bytes != outlet->store->bytes &&
        store_is_backed(outlet->store)) {
        uint8_t all[MAX_TENSORS];
        memset(all, ARRAYS_WEIGHTS | ARRAYS_MOMENTS, outlet->store->model.count);
        outlet->spare_for_bytes = outlet->store->bytes;
        outlet->spare = take_image(outlet, all, &shortage);
        outlet->spare_offered = false;
    }
    if (!image_is_backed(outlet->spare)) {
        *active = true;
        if (!image_back_slice(outlet->spare, outlet->site->setup.host, &shortage)) {
            image_drop(outlet->spare);
            outlet->spare = NULL;
        }
    } else if (outlet->spare && !outlet->spare_offered && !image_is_lent(outlet->spare)) {
        system_offer_memory(outlet->spare->memory, outlet->spare->bytes);
        outlet->spare_offered = true;
    }
}

static void begin_copy(struct outlet *outlet, struct message *order)
{
    const Wire__Snapshots *snapshots = message_frame(order)->snapshots;
    const struct store *store = outlet->store;
    outlet->order = order;
    if (snapshots->kept == outlet->live && snapshots->arrays.len == store->model.count)
        outlet->image = take_image(outlet, snapshots->arrays.data, &outlet->no_image);
    else
        status_set(&outlet->no_image, CODE_ABORTED, "the snapshot was not kept; try again");
    if (!outlet->image)
        return;
    outlet->copying = (struct copying){
        .store = store, .image = outlet->image, .walk = store_walk(store, snapshots->arrays.data)};
    walk_start(&outlet->copying.walk);
}

void outlet_set_snapshots(struct outlet *outlet, struct message *order)
{
    const Wire__Snapshots *snapshots = message_frame(order)->snapshots;
    if (snapshots->kept != outlet->kept) {
        drop_image(outlet);
        if (snapshots->kept)
            begin_copy(outlet, order);
    }
    outlet->kept = snapshots->kept;
    outlet->live = snapshots->live;
    if (order != outlet->order)
        message_free(order);
}

/* ---- Beginning flows */

static struct outflow *add_flow(struct outlet *outlet, uint64_t ticket, ProtobufCBinaryData arrays,
                                struct status *status)
{
    if (arrays.len != outlet->store->model.count) {
        status_set(status, CODE_INVALID,
                   "the set of arrays has %zu bytes; send one for each of %zu tensors", arrays.len,
                   outlet->store->model.count);
        return NULL;
    }
    struct outflow *flow = malloc(sizeof *flow);
    if (!flow) {
        status_set_memory(status);
        return NULL;
    }
    *flow = (struct outflow){
        .ticket = ticket, .dtype = DTYPE_F32, .walk = store_walk(outlet->store, arrays.data)};
    LIST_INSERT_HEAD(&outlet->flows, flow, entry);
    return flow;
}

void outlet_fetch(struct outlet *outlet, struct link *link)
{
    const Wire__Fetch *fetch = message_frame(link->waiting)->fetch;
    struct status status;
    struct outflow *flow = NULL;
    if (wire_dtypes_check((struct wire_dtypes){.weight = (enum dtype)fetch->dtype}, &status))
        flow = add_flow(outlet, fetch->ticket, fetch->arrays, &status);
    if (!flow) {
        link_close(link, &status);
        return;
    }
    flow->link = link;
    flow->request = link_take(link);
    flow->dtype = fetch->dtype ? (enum dtype)fetch->dtype : DTYPE_F32;
    flow->walk.first = fetch->first;
    flow->walk.count = fetch->count;
    walk_start(&flow->walk);
    flow->invited = fetch->window && walk_bytes(flow->walk) >= WINDOW_WORTH_BYTES;
    if (flow->invited)
        flow->invitation = site_invite(outlet->site, link);
}

/* If it is of no use, the spans go on in the stream. */
void outlet_offer_window(struct outlet *outlet, const struct handover *handover)
{
    struct status ignored;
    struct outflow *flow;
    LIST_FOREACH (flow, &outlet->flows, entry)
        if (flow->invited && !flow->window.backing &&
            ticket_equal(&flow->invitation, &handover->ticket))
            flow->window.backing = backing_adopt(handover->descriptor, WINDOW_BYTES, &ignored);
}

void outlet_save(struct outlet *outlet, struct message *order)
{
    const Wire__Save *save = message_frame(order)->save;
    struct headway headway = {.id = save->id};
    struct status status;
    struct outflow *flow =
        add_flow(outlet, save->ticket,
                 save->record ? save->record->arrays : (ProtobufCBinaryData){0}, &status);
    if (!flow || !save->record) {
        headway_finish(&headway, outlet->site, outlet->store->bytes, &status, NULL);
        message_free(order);
        return;
    }
    flow->request = order;
    flow->headway = headway;
    walk_start(&flow->walk);
    Wire__Errand errand =
        errand_of(WIRE__ERRAND__KIND__KIND_WRITE, save->record->job, save->checkpoint);
    errand.writer = save->record->lineage ? save->record->lineage->writer : 0;
    errand.record = save->record;
    flow->link = site_run_errand(outlet->site, &errand, &status);
    if (!flow->link)
        end_flow(outlet, flow, &status);
}

/* ---- Sending */

/* `*image` is NULL if the flow's snapshot is still in the store. */
static bool find_snapshot(const struct outlet *outlet, const struct outflow *flow,
                          struct image **image, struct status *status)
{
    *image = NULL;
    if (!outlet_has_ticket(outlet, flow->ticket))
        return fail(status, CODE_ABORTED, "the lead ended the snapshot; try again");
    if (flow->ticket == outlet->live)
        return true;
    *image = outlet->image;
    if (!*image)
        *status = outlet->no_image;
    return *image != NULL;
}

static bool send_in_window(struct outflow *flow, struct device *device, struct operand source,
                           uint64_t count, struct status *status)
{
    struct operand slot = {window_take_slot(&flow->window), walk_dtype(&flow->walk, flow->dtype),
                           false};
    if (!device_copy(device, slot, source, count, status))
        return false;
    Wire__Span span = walk_span(&flow->walk);
    span.window_bytes = count * dtype_bytes(slot.dtype);
    frame_send(flow->link, (struct stamp){0}, &span.base, NULL);
    return true;
}

static bool send_copy(struct outflow *flow, struct device *device, struct operand source,
                      uint64_t count, struct status *status)
{
    enum dtype dtype = walk_dtype(&flow->walk, flow->dtype);
    struct parcel *parcel = parcel_new(count * dtype_bytes(dtype));
    if (!parcel)
        return fail_memory(status);
    bool ok =
        device_copy(device, (struct operand){parcel->bytes, dtype, false}, source, count, status);
    if (ok)
        walk_send_parcel(&flow->walk, flow->link, parcel, count * dtype_bytes(dtype));
    else
        loan_drop(&parcel->loan);
    return ok;
}

/* An image is lent. The store is not, since a step might change it before the network has read it.
 */
static bool send_span(struct outlet *outlet, struct outflow *flow, struct image *image,
                      struct status *status)
{
    struct walk *walk = &flow->walk;
    struct operand source = image_span(image, outlet->store, &walk->next);
    if (!source.data)
        return fail(status, CODE_NOT_FOUND, "the snapshot has no array %u of '%s'",
                    walk->next.array, walk->tensors[walk->next.tensor]->name);
    struct device *device = image ? outlet->site->setup.host : outlet->store->device;
    size_t each = dtype_bytes(walk_dtype(walk, flow->dtype));
    uint64_t count = walk_portion(walk);
    bool ok = true;
    if (flow->window.backing) {
        count = walk->next.count < WINDOW_SLOT_BYTES / each ? walk->next.count
                                                            : WINDOW_SLOT_BYTES / each;
        ok = send_in_window(flow, device, source, count, status);
    } else if (image && walk_dtype(walk, flow->dtype) == source.dtype) {
        struct iovec part = {source.data, count * each};
        walk_send(walk, flow->link, &(struct payload){&part, 1, part.iov_len, &image->loan});
    } else {
        ok = send_copy(flow, device, source, count, status);
    }
    walk_advance(walk, count);
    if (flow->headway.id)
        headway_add(&flow->headway, outlet->site, count * each);
    return ok;
}

static bool has_room(const struct outflow *flow)
{
    return link_has_room(flow->link) && flow->window.used - flow->freed_slots < WINDOW_SLOTS;
}

/* A reader's call stays open until its last spans have left, however slowly it reads. */
static bool is_finished(const struct outflow *flow)
{
    if (!walk_is_over(&flow->walk))
        return false;
    const Wire__Frame *answer = link_peek(flow->link);
    return flow->headway.id
               ? answer && answer->body_case == WIRE__FRAME__BODY_RECEIPT
               : flow->link->backlog_bytes == 0 && flow->freed_slots == flow->window.used;
}

static bool pump(struct outlet *outlet, struct outflow *flow, bool *active, struct status *status)
{
    struct image *image;
    if (flow->link->ended)
        return link_fail(flow->link, status);
    if (!find_snapshot(outlet, flow, &image, status)) {
        flow->headway.no_copy = status->code == CODE_EXHAUSTED;
        return false;
    }
    for (; flow->link->waiting && flow->freed_slots < flow->window.used; *active = true) {
        flow->freed_slots++;
        link_skip(flow->link);
    }
    for (int i = 0; i < SPANS_AT_ONCE && !walk_is_over(&flow->walk) && has_room(flow); i++) {
        *active = true;
        if (!send_span(outlet, flow, image, status))
            return false;
    }
    return true;
}

bool outlet_poll(struct outlet *outlet, bool *active, struct status *status)
{
    if (outlet_is_busy(outlet)) {
        *active = true;
        if (image_is_backed(outlet->image))
            return copying_advance(&outlet->copying, outlet->site->batch, status);
        if (!image_back_slice(outlet->image, outlet->site->setup.host, &outlet->no_image))
            drop_image(outlet);
        return true;
    }
    mind_spare(outlet, active);
    for (struct outflow *flow = LIST_FIRST(&outlet->flows), *next; flow; flow = next) {
        next = LIST_NEXT(flow, entry);
        struct status failure;
        bool finished = is_finished(flow);
        if (finished || !pump(outlet, flow, active, &failure)) {
            end_flow(outlet, flow, finished ? NULL : &failure);
            *active = true;
        }
    }
    return true;
}
