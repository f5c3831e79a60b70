#include "server/core/shard/outlet.h"

#include <stdlib.h>

enum {
    SPANS_AT_ONCE = 16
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
};

static void free_flow(struct outflow *flow, const struct status *failure)
{
    LIST_REMOVE(flow, entry);
    link_close(flow->link, failure);
    message_free(flow->request);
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
    image_drop(outlet->image);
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
    outlet->live = outlet->kept = 0;
}

static void begin_copy(struct outlet *outlet, struct message *order)
{
    const Wire__Snapshots *snapshots = message_frame(order)->snapshots;
    const struct store *store = outlet->store;
    outlet->order = order;
    if (snapshots->kept == outlet->live && snapshots->arrays.len == store->model.count)
        outlet->image =
            image_new(store, snapshots->arrays.data, outlet->site->setup.host, &outlet->no_image);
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
    enum dtype dtype = walk_dtype(walk, flow->dtype);
    uint64_t count = walk_portion(walk);
    struct iovec part = {source.data, count * dtype_bytes(dtype)};
    bool ok = true;
    if (image && dtype == source.dtype) {
        walk_send(walk, flow->link, &(struct payload){&part, 1, part.iov_len, &image->loan});
    } else {
        struct parcel *parcel = parcel_new(part.iov_len);
        if (!parcel)
            return fail_memory(status);
        part.iov_base = parcel->bytes;
        ok = device_copy(image ? outlet->site->setup.host : outlet->store->device,
                         (struct operand){parcel->bytes, dtype, false}, source, count, status);
        if (ok)
            walk_send(walk, flow->link, &(struct payload){&part, 1, part.iov_len, &parcel->loan});
        loan_drop(&parcel->loan);
    }
    walk_advance(walk, count);
    if (flow->headway.id)
        headway_add(&flow->headway, outlet->site, part.iov_len);
    return ok;
}

/* A reader's call stays open until its last spans have left, however slowly it reads. */
static bool is_finished(const struct outflow *flow)
{
    if (!walk_is_over(&flow->walk))
        return false;
    const Wire__Frame *answer = link_peek(flow->link);
    return flow->headway.id ? answer && answer->body_case == WIRE__FRAME__BODY_RECEIPT
                            : flow->link->backlog_bytes == 0;
}

static bool pump(struct outlet *outlet, struct outflow *flow, bool *active, struct status *status)
{
    struct image *image;
    if (flow->link->ended)
        return link_fail(flow->link, status);
    if (!find_snapshot(outlet, flow, &image, status))
        return false;
    for (int i = 0; i < SPANS_AT_ONCE && !walk_is_over(&flow->walk) && link_has_room(flow->link);
         i++) {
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
        return copying_advance(&outlet->copying, &outlet->site->batch, status);
    }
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
