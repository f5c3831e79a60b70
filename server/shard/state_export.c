#include "server/shard/state_export.h"

#include <stdlib.h>
#include <string.h>

#include "common/shm/shm_ring.h"
#include "server/shard/transfer_progress.h"

enum {
    MAX_SPANS_PER_POLL = 16,
    /* For a smaller fetch, a ring's page faults would cost more than the ring saves. */
    MIN_BYTES_FOR_RING = 2 * SHM_RING_BYTES,
};

/* The spans of one snapshot on their way to one reader, or to this shard's file of a checkpoint. */
struct export_stream {
    LIST_ENTRY(export_stream) entry;
    struct link *link;
    struct message *request; /* the Fetch or the Save, which `iter` points into */
    uint64_t snapshot;       /* its ticket */
    const uint8_t *dtypes;   /* as in Fetch; NULL for float32 */
    struct span_iter iter;
    /* Any spans of the optimizer state follow those of `iter`. This iterator points into the share
     * with that id, so it is used only while that share is still the snapshot's. */
    struct span_iter state_iter;
    uint64_t share_id;
    bool wants_state;
    struct transfer_progress progress; /* has an id only in a save */

    /* A co-located reader may answer an ShmOffer with a ring, which then carries the elements. */
    bool shm_offered;
    struct ticket shm_ticket;
    struct shm_ring ring;
    uint64_t freed_slots; /* how many of the ring's used slots the reader has given back */

    struct span_read read;
};

static bool is_save(const struct export_stream *stream)
{
    return stream->progress.id != 0;
}

static bool has_sent_all(const struct export_stream *stream)
{
    return span_iter_is_over(&stream->iter) && span_iter_is_over(&stream->state_iter);
}

static void free_stream(struct export_stream *stream, const struct status *failure)
{
    LIST_REMOVE(stream, entry);
    link_close(stream->link, failure);
    message_free(stream->request);
    shm_ring_close(&stream->ring);
    free(stream);
}

/* Frees a stream, and tells the lead how it went if it is a save. `failure` is NULL for success. */
static void end_stream(struct state_export *export, struct export_stream *stream,
                       const struct status *failure)
{
    span_read_end(&stream->read, has_sent_all(stream), export->context->now_ms);
    if (is_save(stream)) {
        const Wire__Frame *answer = failure ? NULL : link_peek(stream->link);
        transfer_progress_finish(&stream->progress, export->context,
                                 param_store_held_bytes(export->params), failure,
                                 answer ? answer->receipt : NULL);
    }
    free_stream(stream, failure);
}

/* ---- The kept snapshot's copy, and the spare */

static void drop_spare(struct state_export *export)
{
    state_copy_release(export->spare);
    export->spare = NULL;
}

/* Gives up the kept snapshot's copy, which becomes the spare if one is wanted. */
static void drop_copy(struct state_export *export)
{
    state_copier_stop(&export->copier);
    if (export->keeps_spare && !export->spare) {
        export->spare = export->copy;
        export->spare_reclaimable = false;
    } else {
        state_copy_release(export->copy);
    }
    optimizer_store_keep(export->optimizer, false);
    message_free(export->order);
    export->copy = NULL;
    export->order = NULL;
}

void state_export_clear(struct state_export *export, const struct status *reason)
{
    for (struct export_stream *stream = LIST_FIRST(&export->streams), *next; stream;
         stream = next) {
        next = LIST_NEXT(stream, entry);
        free_stream(stream, reason);
    }
    drop_copy(export);
    drop_spare(export);
    cache_memory_release(&export->span_cache.cache, &export->context->caches);
    export->live = 0;
    export->kept = 0;
}

/* Returns a copy with room for `arrays`: the spare if that will do, and otherwise a new one. The
 * export has no spare afterwards. */
static struct state_copy *reuse_or_make_copy(struct state_export *export, const uint8_t *arrays,
                                             struct status *status)
{
    struct state_copy *spare = export->spare;
    export->spare = NULL;
    bool spare_is_free = spare && !state_copy_is_referenced(spare);
    if (spare_is_free && state_copy_reuse(spare, export->params, arrays))
        return spare;
    state_copy_release(spare);
    return state_copy_new(export->params, arrays, export->context->setup.host, status);
}

/* Keeps the spare as large as the param store, backed, and reclaimable. A lack of memory is no
 * error here: a save reports it later, if it turns out to need a copy. */
static void poll_spare(struct state_export *export, bool *active)
{
    const struct param_store *params = export->params;
    struct status ignored;
    if (export->keeps_spare && !export->copy && export->spare_for_bytes != params->bytes &&
        param_store_is_backed(params)) {
        uint8_t all_arrays[MAX_TENSORS];
        memset(all_arrays, ARRAYS_WEIGHTS | ARRAYS_MOMENTS, params->model.count);
        export->spare_for_bytes = params->bytes;
        export->spare = reuse_or_make_copy(export, all_arrays, &ignored);
        export->spare_reclaimable = false;
    }

    struct state_copy *spare = export->spare;
    if (!spare)
        return;
    if (!state_copy_is_backed(spare)) {
        *active = true;
        if (!state_copy_back_slice(spare, export->context->setup.host, &ignored))
            drop_spare(export);
    } else if (!export->spare_reclaimable && !state_copy_is_referenced(spare)) {
        system_mark_reclaimable(spare->memory, spare->bytes);
        export->spare_reclaimable = true;
    }
}

/* Takes a Snapshots that names a new kept snapshot, and begins to copy that out of the param store.
 * A failure is recorded for the snapshot's streams, and does not harm the job. */
static void begin_copy(struct state_export *export, struct message *order)
{
    const Wire__Snapshots *snapshots = message_frame(order)->snapshots;
    const uint8_t *arrays = snapshots->arrays.data;
    export->order = order;
    /* Only the snapshot that has been live until now is still in the param store to be copied. */
    if (snapshots->kept != export->live || snapshots->arrays.len != export->params->model.count) {
        status_set(&export->copy_failure, CODE_ABORTED, "the snapshot was not kept; try again");
        return;
    }
    export->copy = reuse_or_make_copy(export, arrays, &export->copy_failure);
    if (!export->copy)
        return;
    optimizer_store_keep(export->optimizer, snapshots->optimizer_state);
    state_copier_start(&export->copier, COPY_OUT_OF_STORE, export->params, export->copy, arrays);
}

void state_export_on_snapshots(struct state_export *export, struct message *order)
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

/* ---- Beginning a stream */

static const struct optimizer_share *share_of(const struct state_export *export, uint64_t snapshot)
{
    return snapshot == export->live ? export->optimizer->current : export->optimizer->kept;
}

/* Prepares a stream for the part of `arrays` that follows the model's. If the snapshot has no such
 * state, the stream fails when it is polled. */
static void add_optimizer_state(const struct state_export *export, struct export_stream *stream,
                                ProtobufCBinaryData arrays)
{
    size_t first = export->params->model.count;
    for (size_t i = first; i < arrays.len; i++)
        stream->wants_state |= arrays.data[i] != 0;
    const struct optimizer_share *share = share_of(export, stream->snapshot);
    if (!stream->wants_state || !share)
        return;
    struct span_iter iter = optimizer_store_iter(export->optimizer, share);
    if (iter.tensor_count != arrays.len - first)
        return;
    iter.arrays = arrays.data + first;
    stream->state_iter = iter;
    stream->share_id = share->id;
}

static void start_stream(struct export_stream *stream, uint64_t first, uint64_t count)
{
    stream->iter.first = stream->state_iter.first = first;
    stream->iter.count = stream->state_iter.count = count;
    span_iter_start(&stream->iter);
    span_iter_start(&stream->state_iter);
}

/* Adds a stream of the set `arrays`. The caller gives it its link and request, and starts it. */
static struct export_stream *add_stream(struct state_export *export, uint64_t snapshot,
                                        ProtobufCBinaryData arrays, ProtobufCBinaryData rules,
                                        struct status *status)
{
    if (arrays.len < export->params->model.count) {
        status_set(status, CODE_INVALID,
                   "the set of arrays has %zu bytes; send one for each of %zu tensors", arrays.len,
                   export->params->model.count);
        return NULL;
    }
    if (!rules_check(rules, arrays.len, status))
        return NULL;
    struct export_stream *stream = malloc(sizeof *stream);
    if (!stream) {
        status_set_memory(status);
        return NULL;
    }
    *stream = (struct export_stream){
        .snapshot = snapshot, .iter = param_store_iter(export->params, arrays.data, rules.data)};
    add_optimizer_state(export, stream, arrays);
    LIST_INSERT_HEAD(&export->streams, stream, entry);
    return stream;
}

static bool check_dtypes(const struct state_export *export, ProtobufCBinaryData dtypes,
                         struct status *status)
{
    bool ok = dtypes.len == 0 || dtypes.len == export->params->model.count;
    for (size_t i = 0; ok && i < dtypes.len; i++)
        ok = dtype_is_trainable((enum dtype)dtypes.data[i]);
    if (ok)
        return true;
    return fail(
        status, CODE_INVALID,
        "a Fetch must give float32, bfloat16 or float16 for each of %zu tensors, or no types",
        export->params->model.count);
}

void state_export_on_fetch(struct state_export *export, struct link *link)
{
    const Wire__Fetch *fetch = message_frame(link->waiting)->fetch;
    struct status refusal;
    struct export_stream *stream = NULL;
    if (check_dtypes(export, fetch->dtypes, &refusal))
        stream = add_stream(export, fetch->ticket, fetch->arrays, fetch->rules, &refusal);
    if (!stream) {
        link_close(link, &refusal);
        return;
    }
    stream->link = link;
    stream->request = link_take(link);
    stream->dtypes = fetch->dtypes.len > 0 ? fetch->dtypes.data : NULL;
    if (fetch->n_held > 0)
        span_read_begin(&stream->read, &export->span_cache, export->params, link, fetch,
                        export->context->now_ms);
    start_stream(stream, fetch->first, fetch->count);
    uint64_t bytes = span_iter_bytes(stream->iter) + span_iter_bytes(stream->state_iter);
    stream->shm_offered = fetch->ring && bytes >= MIN_BYTES_FOR_RING;
    if (stream->shm_offered)
        stream->shm_ticket = shard_context_send_shm_offer(export->context, link);
}

void state_export_on_ring(struct state_export *export, const struct fd_message *passed)
{
    /* If the ring cannot be mapped, the elements simply go on travelling in the messages. */
    struct status ignored;
    struct export_stream *stream;
    LIST_FOREACH (stream, &export->streams, entry) {
        if (!stream->shm_offered || stream->ring.shm ||
            !ticket_equal(&stream->shm_ticket, &passed->ticket))
            continue;
        stream->ring.shm = shm_adopt(passed->descriptor, SHM_RING_BYTES, &ignored);
        /* A reader on this machine has no use for differences. */
        span_read_end(&stream->read, false, export->context->now_ms);
    }
}

void state_export_on_save(struct state_export *export, struct message *order)
{
    const Wire__Save *save = message_frame(order)->save;
    Wire__Record *record = save->record;
    struct transfer_progress progress = {.id = save->id};
    struct status failure;
    ProtobufCBinaryData arrays = record ? record->arrays : (ProtobufCBinaryData){0};
    ProtobufCBinaryData rules = record ? record->rules : (ProtobufCBinaryData){0};
    struct export_stream *stream = add_stream(export, save->ticket, arrays, rules, &failure);
    if (!stream || !record) {
        transfer_progress_finish(&progress, export->context, param_store_held_bytes(export->params),
                                 &failure, NULL);
        message_free(order);
        return;
    }
    stream->request = order;
    stream->progress = progress;
    start_stream(stream, 0, 0);

    Wire__StorageRequest request =
        storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_WRITE, record->job, save->checkpoint);
    request.writer = record->lineage ? record->lineage->writer : 0;
    request.record = record;
    stream->link = shard_context_call_storage(export->context, &request, &failure);
    if (!stream->link)
        end_stream(export, stream, &failure);
}

/* ---- Sending spans */

/* Sets `*copy` to the copy of the stream's snapshot, or to NULL if that is still in the param
 * store. */
static bool find_snapshot(const struct state_export *export, const struct export_stream *stream,
                          struct state_copy **copy, struct status *status)
{
    if (!state_export_has_ticket(export, stream->snapshot))
        return fail(status, CODE_ABORTED, "the lead ended the snapshot; try again");
    if (stream->snapshot == export->live) {
        *copy = NULL;
        return true;
    }
    if (!export->copy) {
        *status = export->copy_failure;
        return false;
    }
    *copy = export->copy;
    return true;
}

/* Checks that the snapshot still has any optimizer state that the stream asks for. */
static bool check_share(const struct state_export *export, const struct export_stream *stream,
                        struct status *status)
{
    const struct optimizer_share *share = share_of(export, stream->snapshot);
    if (!stream->wants_state || (share && share->id == stream->share_id))
        return true;
    if (stream->share_id && span_iter_is_over(&stream->state_iter))
        return true;
    if (share || stream->snapshot == export->live)
        return fail(status, CODE_NOT_FOUND, "the snapshot has no such optimizer state");
    *status = export->optimizer->kept_failure;
    return false;
}

/* Returns the iterator that has the stream's next span. */
static struct span_iter *next_iter(struct export_stream *stream)
{
    return span_iter_is_over(&stream->iter) ? &stream->state_iter : &stream->iter;
}

/* Returns the type in which the stream's next span travels. */
static enum dtype next_dtype(struct export_stream *stream)
{
    const struct span_iter *iter = next_iter(stream);
    if (iter == &stream->iter && stream->dtypes)
        return span_iter_dtype(iter, (enum dtype)stream->dtypes[iter->next.tensor]);
    return span_iter_dtype(iter, DTYPE_F32);
}

/* Copies `count` elements into the ring's next slot, and sends a Span that says so. */
static bool send_through_ring(struct export_stream *stream, struct device *device,
                              struct operand source, uint64_t count, struct status *status)
{
    enum dtype dtype = next_dtype(stream);
    struct operand slot = {shm_ring_take_slot(&stream->ring), dtype, false};
    if (!device_copy(device, slot, source, count, status))
        return false;
    Wire__Span span = span_iter_to_wire(next_iter(stream));
    span.ring_bytes = count * dtype_bytes(dtype);
    frame_send(stream->link, (struct round_id){0}, &span.base, NULL);
    return true;
}

/* Copies `count` elements into a new buffer, and sends that as a Span's payload. With `held`, which
 * is the reader's checksum for the span, it sends their difference instead if it can. */
static bool send_in_buffer(struct state_export *export, struct export_stream *stream,
                           struct device *device, struct operand source, uint64_t count,
                           uint64_t held, uint64_t *sent_bytes, struct status *status)
{
    enum dtype dtype = next_dtype(stream);
    size_t bytes = count * dtype_bytes(dtype);
    struct counted_buffer *buffer = counted_buffer_new(bytes);
    if (!buffer)
        return fail_memory(status);
    struct operand sink = {buffer->bytes, dtype, false};
    if (!device_copy(device, sink, source, count, status)) {
        refcount_release(&buffer->refcount);
        return false;
    }
    Wire__Span span = span_iter_to_wire(next_iter(stream));
    struct counted_buffer *difference = NULL;
    size_t difference_bytes = 0;
    if (held)
        difference = span_read_exchange(&stream->read, &export->span_cache, export->context,
                                        (struct byte_range){buffer->bytes, bytes}, dtype, held,
                                        &difference_bytes);
    if (difference) {
        refcount_release(&buffer->refcount);
        buffer = difference;
        bytes = difference_bytes;
        span.difference = true;
    }
    frame_send_buffer(stream->link, (struct round_id){0}, &span.base, buffer, bytes);
    *sent_bytes = bytes;
    return true;
}

/* Sends the stream's next Span from `copy` or, if that is NULL, from the param store. */
static bool send_span(struct state_export *export, struct export_stream *stream,
                      struct state_copy *copy, struct status *status)
{
    struct span_iter *iter = next_iter(stream);
    bool is_state = iter == &stream->state_iter;
    struct operand source = {0};
    if (!is_state)
        source = state_copy_span(copy, export->params, &iter->next);
    else if (iter->next.array == 0)
        source = optimizer_share_span(share_of(export, stream->snapshot), iter);
    if (!source.data)
        return fail(status, CODE_NOT_FOUND, "the snapshot has no array %u of '%s'",
                    iter->next.array, iter->tensors[iter->next.tensor]->name);

    struct device *device = copy || is_state ? export->context->setup.host : export->params->device;
    enum dtype dtype = next_dtype(stream);
    size_t element_bytes = dtype_bytes(dtype);
    uint64_t count = span_iter_message_elements(iter);
    uint64_t held = span_read_next(&stream->read);
    if (iter->tensors[iter->next.tensor]->buffer)
        held = 0;
    uint64_t sent_bytes = count * element_bytes;
    bool ok = true;
    if (stream->ring.shm) {
        uint64_t slot_elements = SHM_RING_SLOT_BYTES / element_bytes;
        count = iter->next.count < slot_elements ? iter->next.count : slot_elements;
        sent_bytes = count * element_bytes;
        ok = send_through_ring(stream, device, source, count, status);
    } else if (copy && !is_state && !held && dtype == source.dtype) {
        /* A message may point into a copy. It must not point into the param store or a share,
         * which a step could overwrite before the network has read it. */
        struct iovec elements = {source.data, count * element_bytes};
        struct payload payload = {&elements, 1, elements.iov_len, &copy->refcount};
        span_iter_send(iter, stream->link, &payload);
    } else {
        ok = send_in_buffer(export, stream, device, source, count, held, &sent_bytes, status);
    }
    span_iter_advance(iter, count);
    if (is_save(stream))
        transfer_progress_add(&stream->progress, export->context, sent_bytes);
    else
        export->context->counts.read_bytes += sent_bytes;
    return ok;
}

static bool can_send(const struct export_stream *stream)
{
    return !has_sent_all(stream) && link_has_room(stream->link) &&
           stream->ring.used - stream->freed_slots < SHM_RING_SLOTS;
}

/* Returns whether the stream has succeeded. A save needs the storage's receipt. A reader's call
 * stays open until its last spans have left, however slowly it reads. */
static bool is_finished(const struct export_stream *stream)
{
    if (!has_sent_all(stream) || (stream->wants_state && !stream->share_id))
        return false;
    if (is_save(stream)) {
        const Wire__Frame *answer = link_peek(stream->link);
        return answer && answer->body_case == WIRE__FRAME__BODY_RECEIPT;
    }
    return !stream->read.timed && stream->link->backlog_bytes == 0 &&
           stream->freed_slots == stream->ring.used;
}

/* Sends an unfinished stream's next few spans. A failure ends only that stream. */
static bool poll_stream(struct state_export *export, struct export_stream *stream, bool *active,
                        struct status *status)
{
    if (stream->link->ended)
        return link_fail(stream->link, status);
    struct state_copy *copy;
    if (!find_snapshot(export, stream, &copy, status) || !check_share(export, stream, status)) {
        stream->progress.no_copy = status->code == CODE_EXHAUSTED;
        return false;
    }
    /* Each message from a reader with a ring is a RingSlotFreed. */
    while (stream->link->waiting && stream->freed_slots < stream->ring.used) {
        *active = true;
        stream->freed_slots++;
        link_skip(stream->link);
    }
    for (int i = 0; i < MAX_SPANS_PER_POLL && can_send(stream); i++) {
        *active = true;
        if (!send_span(export, stream, copy, status))
            return false;
    }
    return true;
}

bool state_export_poll(struct state_export *export, bool *active, struct status *status)
{
    /* The job waits while a copy is being made, so the copy goes before any stream. */
    if (state_export_is_busy(export)) {
        *active = true;
        if (state_copy_is_backed(export->copy))
            return state_copier_poll(&export->copier, export->context->batch, status);
        struct device *host = export->context->setup.host;
        if (!state_copy_back_slice(export->copy, host, &export->copy_failure))
            drop_copy(export);
        return true;
    }

    poll_spare(export, active);
    for (struct export_stream *stream = LIST_FIRST(&export->streams), *next; stream;
         stream = next) {
        next = LIST_NEXT(stream, entry);
        struct status failure;
        if (is_finished(stream)) {
            end_stream(export, stream, NULL);
            *active = true;
        } else if (!poll_stream(export, stream, active, &failure)) {
            end_stream(export, stream, &failure);
            *active = true;
        }
    }
    return true;
}
