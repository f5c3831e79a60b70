#include "tests/simulator/fake_storage.h"

#include <inttypes.h>
#include <string.h>

#include "common/model/record.h"
#include "common/model/span_iter.h"
#include "common/wire/methods.h"
#include "storage/retention.h"
#include "tests/simulator/checkpoints.h"
#include "tests/simulator/network.h"
#include "tests/simulator/reference.h"
#include "tests/simulator/samples.h"

#define KIND(name) WIRE__STORAGE_REQUEST__KIND__KIND_##name

enum {
    MAX_REQUESTS = 64
};

/* A storage request that has been accepted and not yet answered in full. */
struct open_request {
    struct link *link;
    struct message *first_message; /* the StorageRequest; NULL until it has arrived */
    uint64_t due_ms;
    bool is_to_fail;
    bool in_outage;
    struct span_iter iter; /* over the spans to write or to read */
};

static struct {
    struct process process;
    uint32_t until_failure; /* counted in requests; 0 for never */
    uint64_t outage_ms;     /* every request fails until then */
    uint64_t stale_source;  /* the checkpoint whose state a stale lead has; or 0 */
    uint64_t thaw_ms;       /* when that lead saves */
    size_t request_count;
    struct open_request requests[MAX_REQUESTS]; /* oldest first */
} fake;

/* Returns summaries of the stored checkpoints, which are valid until the next call. */
static struct summaries summarise(void)
{
    static struct summary summaries[MAX_CHECKPOINTS];
    size_t count = 0;
    for (uint64_t id = 1; id <= checkpoints.last_id; id++) {
        if (!checkpoints_has(id))
            continue;
        const Wire__Record *record = message_record(checkpoints.by_id[id].record);
        summaries[count++] =
            (struct summary){.name = {id, record->lineage->writer},
                             .lineage = record->lineage,
                             .step = record->step,
                             .health = record->skipping ? HEALTH_SKIPPING : HEALTH_SOUND,
                             .retired = id <= checkpoints.retired_id,
                             .job = JOB,
                             .experiment = "",
                             .trial = ""};
    }
    return (struct summaries){summaries, count};
}

/* ---- Retention */

/* Deletes what the product's retention chooses after checkpoint `id` is saved, and requires that a
 * kept checkpoint goes on from each deleted one. */
static void prune(uint64_t id)
{
    struct summaries all = summarise();
    const struct summary *saved = all.items;
    while (saved->name.id != id)
        saved++;
    bool deletable[MAX_CHECKPOINTS];
    if (!retention_decide((struct retention){.trial_latest = 2}, all, saved, deletable))
        return;
    for (size_t i = 0; i < all.count; i++) {
        if (!deletable[i])
            continue;
        struct saved_checkpoint *victim = &checkpoints.by_id[all.items[i].name.id];
        bool superseded = false;
        for (size_t k = 0; k < all.count; k++)
            superseded |=
                !deletable[k] &&
                reference_descends(checkpoints.by_id[all.items[k].name.id].state, victim->state);
        require(superseded, "retention deleted checkpoint %" PRIu64 ", from which no other goes on",
                all.items[i].name.id);
        victim->deleted = true;
        count_event(SEEN_PRUNED);
    }
}

/* ---- Serving requests */

static const Wire__StorageRequest *body_of(const struct open_request *request)
{
    return message_frame(request->first_message)->storage_request;
}

static void send_checkpoint(const struct open_request *request, uint64_t id)
{
    Wire__Checkpoint checkpoint = WIRE__CHECKPOINT__INIT;
    checkpoint.job = JOB;
    checkpoint.id = id;
    checkpoint.location = "the storage";
    checkpoint.retired = id <= checkpoints.retired_id;
    checkpoint.step = checkpoints.by_id[id].contents.step;
    frame_send(request->link, (struct round_id){0}, &checkpoint.base, NULL);
}

static float *span_in(struct saved_checkpoint *checkpoint, const struct span *span)
{
    return state_array(&checkpoint->contents, span->tensor, span->array) + span->first;
}

static uint64_t first_byte_of(const struct span_iter *iter)
{
    return iter->next.first * dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
}

/* Takes the next span of a shard's file. Returns whether the file is complete. */
static bool write_file(struct open_request *request, struct saved_checkpoint *checkpoint)
{
    struct span_iter *iter = &request->iter;
    const struct message *message = request->link->waiting;
    struct status status;
    if (message) {
        uint64_t count = span_iter_check(iter, message, DTYPE_F32, &status);
        require(count > 0, "a shard wrote the wrong span: %s", status.message);
        if (iter->next.tensor < TENSORS)
            payload_copy(&(struct payload_reader){.payload = &message->payload},
                         span_in(checkpoint, &iter->next), count * sizeof(float));
        else
            checkpoint->contents.optimizer_digest += digest_of_payload(
                iter->tensors[iter->next.tensor]->name, first_byte_of(iter), &message->payload);
        span_iter_advance(iter, count);
        link_skip(request->link);
    }
    if (!span_iter_is_over(iter))
        return false;
    checkpoint->files |= 1U << body_of(request)->shard;
    frame_send(request->link, (struct round_id){0}, &((Wire__Receipt)WIRE__RECEIPT__INIT).base,
               NULL);
    return true;
}

static void commit(const struct open_request *request, struct saved_checkpoint *checkpoint)
{
    const Wire__Record *record = body_of(request)->record;
    struct model_state *contents = &checkpoint->contents;
    contents->step = record->step;
    contents->samples = samples_of_cursor(record->cursor);
    memcpy(contents->steps, record->steps, sizeof contents->steps);
    memcpy(contents->arrays, record->arrays.data, sizeof contents->arrays);
    for (size_t i = TENSORS; i < record->n_tensors; i++)
        contents->optimizer_digest += digest_of_description(record->tensors[i]);
    checkpoint->state = reference_find(contents, 0);
    require(checkpoint->files + 1 == 1U << world.scenario.shards && checkpoint->state != NO_STATE,
            "a checkpoint of step %" PRIu64 " is of no one state", record->step);
    if (checkpoint->state != NO_STATE) {
        checkpoint->record = message_clone(&record->base);
        Wire__Lineage *lineage = message_record(checkpoint->record)->lineage;
        lineage->restore = earlier(lineage->restore, body_of(request)->checkpoint);
        prune(body_of(request)->checkpoint);
    }
    count_event(SEEN_CHECKPOINT);
    if (record->parked)
        count_event(SEEN_PARKED);
}

/* Sets `lineage` to that of a state which goes on from checkpoint `id`, under the same writer. */
static void lineage_after(struct lineage *lineage, uint64_t id)
{
    const Wire__Lineage *saved = message_record(checkpoints.by_id[id].record)->lineage;
    lineage_copy(lineage, saved);
    lineage_set_parent(lineage, id, saved->writer);
}

static void save_for_stale_lead(void)
{
    static struct lineage lineage;
    const struct saved_checkpoint *source = &checkpoints.by_id[fake.stale_source];
    lineage_after(&lineage, fake.stale_source);
    lineage.wire.writer = draw_word() | 1;
    Wire__Record record = *message_record(source->record);
    record.lineage = &lineage.wire;
    for (uint32_t saves = 1 + draw(3); saves > 0; saves--) {
        uint64_t id = checkpoints_add();
        trace("stale lead", "saves step %" PRIu64 " as checkpoint %" PRIu64, record.step, id);
        state_copy(&checkpoints.by_id[id].contents, &source->contents);
        checkpoints.by_id[id].state = source->state;
        checkpoints.by_id[id].is_stale = true;
        checkpoints.by_id[id].record = message_clone(&record.base);
        lineage_set_parent(&lineage, id, lineage.wire.writer);
        prune(id);
    }
    fake.stale_source = 0;
}

/* Returns the checkpoint that the product's rules resume from, or 0. */
static uint64_t choose(const Wire__StorageRequest *body)
{
    struct summaries all = summarise();
    struct resume resume = {.own = body->lineage};
    if (body->after)
        resume.after = (struct checkpoint_name){body->after->id, body->after->writer};
    else
        checkpoints.listed_id = checkpoints.last_id;
    const struct summary *chosen = history_choose(all, resume);
    if (chosen && history_find_other_branch(all, chosen))
        count_event(SEEN_BRANCHES);
    return chosen ? chosen->name.id : 0;
}

static void open_checkpoint(const struct open_request *request, struct status *status)
{
    static struct lineage lineage;
    const Wire__StorageRequest *body = body_of(request);
    uint64_t id = body->checkpoint ? body->checkpoint : choose(body);
    if (!checkpoints_has(id)) {
        status_set(status, CODE_NOT_FOUND, "the storage has no such checkpoint");
        return;
    }
    lineage_after(&lineage, id);
    Wire__Record record = *message_record(checkpoints.by_id[id].record);
    record.lineage = &lineage.wire;
    record.source = lineage.wire.ancestors[0];
    send_checkpoint(request, id);
    frame_send(request->link, (struct round_id){0}, &record.base, NULL);
}

/* As with a checksum, damage shows only after the spans have been sent. */
static void read_file(struct open_request *request, struct saved_checkpoint *checkpoint,
                      struct status *status)
{
    /* The optimizer state is kept only as its digest, so it is made again. */
    static struct sim_optimizer_state optimizer;
    sim_optimizer_state_make(&optimizer, reference_state(checkpoint->state)->optimizer_nonce);
    for (struct span_iter *iter = &request->iter; !span_iter_is_over(iter);) {
        size_t bytes = iter->next.count * dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
        struct counted_buffer *buffer = counted_buffer_new(bytes);
        if (iter->next.tensor < TENSORS)
            memcpy(buffer->bytes, span_in(checkpoint, &iter->next), bytes);
        else
            memcpy(buffer->bytes,
                   (char *)optimizer.words[iter->next.tensor - TENSORS] + first_byte_of(iter),
                   bytes);
        if (checkpoint->damaged && body_of(request)->shard == 0)
            buffer->bytes[bytes / 2] ^= 1;
        span_iter_send_buffer(iter, request->link, buffer, bytes);
        span_iter_advance(iter, iter->next.count);
    }
    if (checkpoint->damaged && body_of(request)->shard == 0)
        status_set(status, CODE_DATA_LOSS, "a file in the storage is damaged");
}

/* Does the request's work. Returns false if there is more to do. */
static bool carry_out(struct open_request *request, struct status *status)
{
    const Wire__StorageRequest *body = body_of(request);
    struct saved_checkpoint *checkpoint = &checkpoints.by_id[body->checkpoint];
    switch (body->kind) {
    case KIND(BEGIN):
        send_checkpoint(request, checkpoints_add());
        break;
    case KIND(WRITE):
        return write_file(request, checkpoint);
    case KIND(COMMIT):
        commit(request, checkpoint);
        if (!request->is_to_fail)
            send_checkpoint(request, body->checkpoint);
        break;
    case KIND(OPEN):
        open_checkpoint(request, status);
        break;
    case KIND(READ):
        if (checkpoints_has(body->checkpoint))
            read_file(request, checkpoint, status);
        else
            status_set(status, CODE_NOT_FOUND, "the storage has no such checkpoint");
        break;
    case KIND(RETIRE):
        checkpoints.retired_id = checkpoints.last_id;
        fake.stale_source = 0;
        break;
    default:
        checkpoint->files = 0;
    }
    return true;
}

/* ---- Polling */

static void take_first_message(struct open_request *request)
{
    request->first_message = link_take(request->link);
    request->due_ms = world.now_ms + draw(one_in(8) ? 200 : 6);
    if (fake.until_failure > 0) {
        fake.until_failure--;
        request->is_to_fail = fake.until_failure == 0;
    }
    request->in_outage = world.now_ms < fake.outage_ms;
    request->is_to_fail |= request->in_outage;
    const Wire__StorageRequest *body = body_of(request);
    if (body->kind == KIND(WRITE) || body->kind == KIND(READ)) {
        request->iter = span_iter_from_record(body->record);
        request->iter.one_shard = true;
        request->iter.shard = body->shard;
        span_iter_start(&request->iter);
    }
}

/* Returns whether the request is over. A commit that is cancelled, or that reports a failure, may
 * still take effect. */
static bool poll_request(struct open_request *request, bool may_run, struct status *status)
{
    if (!request->first_message && request->link->waiting)
        take_first_message(request);
    bool cancelled = request->link->ended;
    if (!request->first_message || (!cancelled && (!may_run || world.now_ms < request->due_ms)))
        return cancelled;
    if (!cancelled && !request->is_to_fail)
        return carry_out(request, status);
    if (may_run && body_of(request)->kind == KIND(COMMIT) && one_in(2))
        carry_out(request, status);
    status_set(status, request->in_outage || one_in(2) ? CODE_UNAVAILABLE : CODE_EXHAUSTED,
               "the storage failed");
    return true;
}

/* As in storage/storage_service.c, a request waits for earlier ones that change the catalogue. */
static bool changes_catalogue(const struct open_request *request)
{
    Wire__StorageRequest__Kind kind =
        request->first_message ? body_of(request)->kind : KIND(UNSPECIFIED);
    return kind != KIND(WRITE) && kind != KIND(OPEN) && kind != KIND(READ);
}

static uint64_t poll_storage(struct process *process)
{
    (void)process;
    uint64_t due_ms = NEVER;
    bool may_run = true;
    size_t kept = 0;
    world.in_harness = true;
    for (size_t i = 0; i < fake.request_count; i++) {
        struct open_request *request = &fake.requests[i];
        struct status status;
        status.code = CODE_OK;
        if (poll_request(request, may_run, &status)) {
            link_close(request->link, status.code ? &status : NULL);
            message_free(request->first_message);
            continue;
        }
        if (request->first_message && request->due_ms > world.now_ms)
            due_ms = earlier(due_ms, request->due_ms);
        may_run &= !changes_catalogue(request);
        fake.requests[kept++] = *request;
    }
    fake.request_count = kept;
    if (fake.stale_source && world.now_ms >= fake.thaw_ms)
        save_for_stale_lead();
    if (fake.stale_source)
        due_ms = earlier(due_ms, fake.thaw_ms);
    world.in_harness = false;
    return due_ms;
}

static void accept_request(struct process *process, struct link *link,
                           const struct rpc_method *method)
{
    (void)process;
    (void)method;
    require(fake.request_count < MAX_REQUESTS, "%d storage requests are open at once",
            MAX_REQUESTS);
    if (fake.request_count < MAX_REQUESTS)
        fake.requests[fake.request_count++] = (struct open_request){.link = link};
    else
        link_close(link, NULL);
}

static struct link *call_storage(void *user)
{
    return network_connect_locally(user, &fake.process, &METHOD_EXCHANGE);
}

struct storage fake_storage_for(struct process *user)
{
    return (struct storage){.call = world.scenario.storage ? call_storage : NULL, .context = user};
}

void fake_storage_begin(void)
{
    fake.process = (struct process){.poll = poll_storage, .accept = accept_request};
    fake.until_failure = 0;
    fake.outage_ms = fake.stale_source = 0;
    world_add_process(&fake.process, "storage", 0);
}

void fake_storage_end(void)
{
    while (fake.request_count > 0) {
        struct open_request *request = &fake.requests[--fake.request_count];
        link_close(request->link, NULL);
        message_free(request->first_message);
    }
    checkpoints_clear();
}

void fake_storage_fail_soon(void)
{
    fake.until_failure = 1 + draw(5);
}

void fake_storage_fail_until(uint64_t until_ms)
{
    fake.outage_ms = later(fake.outage_ms, until_ms);
}

bool fake_storage_add_stale_lead(void)
{
    if (fake.stale_source)
        return false;
    fake.stale_source = checkpoints_newest();
    fake.thaw_ms = world.now_ms + draw(one_in(2) ? 100 : 2000);
    process_wake(&fake.process);
    return fake.stale_source > 0;
}
