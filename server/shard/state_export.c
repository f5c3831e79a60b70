#include "server/shard/state_export.h"

#include <stdlib.h>
#include <string.h>

#include "common/shm/shm_ring.h"

enum {
    SPANS_AT_ONCE = 16,
    /* For less than this, a window is not worth its page faults. */
    SHM_RING_WORTH_BYTES = 2 * SHM_RING_BYTES,
};

/* One reader's call, or one checkpoint's file. */
struct export_stream {
    LIST_ENTRY(export_stream) entry;
    struct link *link;
    struct message *request; /* a Fetch or a Save, which the walk points into */
    uint64_t ticket;
    enum dtype dtype;
    struct span_iter iter;
    struct transfer_progress transfer_progress; /* with an id only for a Save */
    bool invited;
    struct ticket shm_offer;
    struct shm_ring ring;
    uint64_t freed_slots;
};

static void free_flow(struct export_stream *flow, const struct status *failure)
{
    LIST_REMOVE(flow, entry);
    link_close(flow->link, failure);
    message_free(flow->request);
    shm_ring_close(&flow->ring);
    free(flow);
}

static void end_flow(struct state_export *export, struct export_stream *flow,
                     const struct status *failure)
{
    if (flow->transfer_progress.id) {
        const Wire__Frame *answer = failure ? NULL : link_peek(flow->link);
        transfer_progress_finish(&flow->transfer_progress, export->context, export->params->bytes,
                                 failure, answer ? answer->receipt : NULL);
    }
    free_flow(flow, failure);
}

/* ---- Snapshots */

static void drop_copy(struct state_export *export)
{
    copying_stop(&export->copying);
    if (export->keeps_spare && !export->spare) {
        export->spare = export->copy;
        export->spare_offered = false;
    } else {
        state_copy_drop(export->copy);
    }
    message_free(export->order);
    export->copy = NULL;
    export->order = NULL;
}

void state_export_clear(struct state_export *export, const struct status *reason)
{
    for (struct export_stream *flow = LIST_FIRST(&export->flows), *next; flow; flow = next) {
        next = LIST_NEXT(flow, entry);
        free_flow(flow, reason);
    }
    drop_copy(export);
    state_copy_drop(export->spare);
    export->spare = NULL;
    export->live = export->kept = 0;
}

static struct state_copy *take_copy(struct state_export *export, const uint8_t *arrays,
                                    struct status *status)
{
    struct state_copy *spare = export->spare;
    export->spare = NULL;
    if (spare && !state_copy_is_lent(spare) && state_copy_reuse(spare, export->params, arrays))
        return spare;
    state_copy_drop(spare);
    return state_copy_new(export->params, arrays, export->context->setup.host, status);
}

/* With no memory for a spare, the first save learns whether there is any for a snapshot. */
static void poll_spare(struct state_export *export, bool *active)
{
    struct status shortage;
    if (export->keeps_spare && !export->copy && export->spare_for_bytes != export->params->bytes &&
        param_store_is_backed(export->params)) {
        uint8_t all[MAX_TENSORS];
        memset(all, ARRAYS_WEIGHTS | ARRAYS_MOMENTS, export->params->model.count);
        export->spare_for_bytes = export->params->bytes;
        export->spare = take_copy(export, all, &shortage);
        export->spare_offered = false;
    }
    if (!state_copy_is_backed(export->spare)) {
        *active = true;
        if (!state_copy_back_slice(export->spare, export->context->setup.host, &shortage)) {
            state_copy_drop(export->spare);
            export->spare = NULL;
        }
    } else if (export->spare && !export->spare_offered && !state_copy_is_lent(export->spare)) {
        system_offer_memory(export->spare->memory, export->spare->bytes);
        export->spare_offered = true;
    }
}

static void begin_copy(struct state_export *export, struct message *order)
{
    const Wire__Snapshots *snapshots = message_frame(order)->snapshots;
    const struct param_store *params = export->params;
    export->order = order;
    if (snapshots->kept == export->live && snapshots->arrays.len == params->model.count)
        export->copy = take_copy(export, snapshots->arrays.data, &export->no_copy);
    else
        status_set(&export->no_copy, CODE_ABORTED, "the snapshot was not kept; try again");
    if (!export->copy)
        return;
    export->copying = (struct copying){.params = params,
                                       .copy = export->copy,
                                       .iter = param_store_iter(params, snapshots->arrays.data)};
    span_iter_start(&export->copying.iter);
}

void state_export_set_snapshots(struct state_export *export, struct message *order)
{
    const Wire__Snapshots *snapshots = message_frame(order)->snapshots;
    if (snapshots->kept != export->kept) {
        drop_copy(export);
        if (snapshots->kept)
            begin_copy(export, order);
    }
    export->kept = snapshots->kept;
    export->live = snapshots->live;
    if (order != export->order)
        message_free(order);
}

/* ---- Beginning flows */

static struct export_stream *add_flow(struct state_export *export, uint64_t ticket,
                                      ProtobufCBinaryData arrays, struct status *status)
{
    if (arrays.len != export->params->model.count) {
        status_set(status, CODE_INVALID,
                   "the set of arrays has %zu bytes; send one for each of %zu tensors", arrays.len,
                   export->params->model.count);
        return NULL;
    }
    struct export_stream *flow = malloc(sizeof *flow);
    if (!flow) {
        status_set_memory(status);
        return NULL;
    }
    *flow = (struct export_stream){.ticket = ticket,
                                   .dtype = DTYPE_F32,
                                   .iter = param_store_iter(export->params, arrays.data)};
    LIST_INSERT_HEAD(&export->flows, flow, entry);
    return flow;
}

void state_export_fetch(struct state_export *export, struct link *link)
{
    const Wire__Fetch *fetch = message_frame(link->waiting)->fetch;
    struct status status;
    struct export_stream *flow = NULL;
    if (wire_dtypes_check((struct wire_dtypes){.weight = (enum dtype)fetch->dtype}, &status))
        flow = add_flow(export, fetch->ticket, fetch->arrays, &status);
    if (!flow) {
        link_close(link, &status);
        return;
    }
    flow->link = link;
    flow->request = link_take(link);
    flow->dtype = fetch->dtype ? (enum dtype)fetch->dtype : DTYPE_F32;
    flow->iter.first = fetch->first;
    flow->iter.count = fetch->count;
    span_iter_start(&flow->iter);
    flow->invited = fetch->ring && span_iter_bytes(flow->iter) >= SHM_RING_WORTH_BYTES;
    if (flow->invited)
        flow->shm_offer = shard_context_offer_shm(export->context, link);
}

/* If it is of no use, the spans go on in the stream. */
void state_export_offer_ring(struct state_export *export, const struct fd_passing *fd_passing)
{
    struct status ignored;
    struct export_stream *flow;
    LIST_FOREACH (flow, &export->flows, entry)
        if (flow->invited && !flow->ring.shm && ticket_equal(&flow->shm_offer, &fd_passing->ticket))
            flow->ring.shm = shm_adopt(fd_passing->descriptor, SHM_RING_BYTES, &ignored);
}

void state_export_save(struct state_export *export, struct message *order)
{
    const Wire__Save *save = message_frame(order)->save;
    struct transfer_progress transfer_progress = {.id = save->id};
    struct status status;
    struct export_stream *flow =
        add_flow(export, save->ticket,
                 save->record ? save->record->arrays : (ProtobufCBinaryData){0}, &status);
    if (!flow || !save->record) {
        transfer_progress_finish(&transfer_progress, export->context, export->params->bytes,
                                 &status, NULL);
        message_free(order);
        return;
    }
    flow->request = order;
    flow->transfer_progress = transfer_progress;
    span_iter_start(&flow->iter);
    Wire__StorageRequest request =
        request_of(WIRE__STORAGE_REQUEST__KIND__KIND_WRITE, save->record->job, save->checkpoint);
    request.writer = save->record->lineage ? save->record->lineage->writer : 0;
    request.record = save->record;
    flow->link = shard_context_run_request(export->context, &request, &status);
    if (!flow->link)
        end_flow(export, flow, &status);
}

/* ---- Sending */

/* `*image` is NULL if the flow's snapshot is still in the store. */
static bool find_snapshot(const struct state_export *export, const struct export_stream *flow,
                          struct state_copy **copy, struct status *status)
{
    *copy = NULL;
    if (!state_export_has_ticket(export, flow->ticket))
        return fail(status, CODE_ABORTED, "the lead ended the snapshot; try again");
    if (flow->ticket == export->live)
        return true;
    *copy = export->copy;
    if (!*copy)
        *status = export->no_copy;
    return *copy != NULL;
}

static bool send_in_ring(struct export_stream *flow, struct device *device, struct operand source,
                         uint64_t count, struct status *status)
{
    struct operand slot = {shm_ring_take_slot(&flow->ring),
                           span_iter_dtype(&flow->iter, flow->dtype), false};
    if (!device_copy(device, slot, source, count, status))
        return false;
    Wire__Span span = span_iter_span(&flow->iter);
    span.ring_bytes = count * dtype_bytes(slot.dtype);
    frame_send(flow->link, (struct round_id){0}, &span.base, NULL);
    return true;
}

static bool send_copy(struct export_stream *flow, struct device *device, struct operand source,
                      uint64_t count, struct status *status)
{
    enum dtype dtype = span_iter_dtype(&flow->iter, flow->dtype);
    struct counted_buffer *buffer = counted_buffer_new(count * dtype_bytes(dtype));
    if (!buffer)
        return fail_memory(status);
    bool ok =
        device_copy(device, (struct operand){buffer->bytes, dtype, false}, source, count, status);
    if (ok)
        span_iter_send_buffer(&flow->iter, flow->link, buffer, count * dtype_bytes(dtype));
    else
        refcount_release(&buffer->refcount);
    return ok;
}

/* An image is lent. The store is not, since a step might change it before the network has read it.
 */
static bool send_span(struct state_export *export, struct export_stream *flow,
                      struct state_copy *copy, struct status *status)
{
    struct span_iter *iter = &flow->iter;
    struct operand source = state_copy_span(copy, export->params, &iter->next);
    if (!source.data)
        return fail(status, CODE_NOT_FOUND, "the snapshot has no array %u of '%s'",
                    iter->next.array, iter->tensors[iter->next.tensor]->name);
    struct device *device = copy ? export->context->setup.host : export->params->device;
    size_t each = dtype_bytes(span_iter_dtype(iter, flow->dtype));
    uint64_t count = span_iter_portion(iter);
    bool ok = true;
    if (flow->ring.shm) {
        count = iter->next.count < SHM_RING_SLOT_BYTES / each ? iter->next.count
                                                              : SHM_RING_SLOT_BYTES / each;
        ok = send_in_ring(flow, device, source, count, status);
    } else if (copy && span_iter_dtype(iter, flow->dtype) == source.dtype) {
        struct iovec part = {source.data, count * each};
        span_iter_send(iter, flow->link,
                       &(struct payload){&part, 1, part.iov_len, &copy->refcount});
    } else {
        ok = send_copy(flow, device, source, count, status);
    }
    span_iter_advance(iter, count);
    if (flow->transfer_progress.id)
        transfer_progress_add(&flow->transfer_progress, export->context, count * each);
    return ok;
}

static bool has_room(const struct export_stream *flow)
{
    return link_has_room(flow->link) && flow->ring.used - flow->freed_slots < SHM_RING_SLOTS;
}

/* A reader's call stays open until its last spans have left, however slowly it reads. */
static bool is_finished(const struct export_stream *flow)
{
    if (!span_iter_is_over(&flow->iter))
        return false;
    const Wire__Frame *answer = link_peek(flow->link);
    return flow->transfer_progress.id
               ? answer && answer->body_case == WIRE__FRAME__BODY_RECEIPT
               : flow->link->backlog_bytes == 0 && flow->freed_slots == flow->ring.used;
}

static bool pump(struct state_export *export, struct export_stream *flow, bool *active,
                 struct status *status)
{
    struct state_copy *copy;
    if (flow->link->ended)
        return link_fail(flow->link, status);
    if (!find_snapshot(export, flow, &copy, status)) {
        flow->transfer_progress.no_copy = status->code == CODE_EXHAUSTED;
        return false;
    }
    for (; flow->link->waiting && flow->freed_slots < flow->ring.used; *active = true) {
        flow->freed_slots++;
        link_skip(flow->link);
    }
    for (int i = 0; i < SPANS_AT_ONCE && !span_iter_is_over(&flow->iter) && has_room(flow); i++) {
        *active = true;
        if (!send_span(export, flow, copy, status))
            return false;
    }
    return true;
}

bool state_export_poll(struct state_export *export, bool *active, struct status *status)
{
    if (state_export_is_busy(export)) {
        *active = true;
        if (state_copy_is_backed(export->copy))
            return copying_advance(&export->copying, export->context->batch, status);
        if (!state_copy_back_slice(export->copy, export->context->setup.host, &export->no_copy))
            drop_copy(export);
        return true;
    }
    poll_spare(export, active);
    for (struct export_stream *flow = LIST_FIRST(&export->flows), *next; flow; flow = next) {
        next = LIST_NEXT(flow, entry);
        struct status failure;
        bool finished = is_finished(flow);
        if (finished || !pump(export, flow, active, &failure)) {
            end_flow(export, flow, finished ? NULL : &failure);
            *active = true;
        }
    }
    return true;
}
