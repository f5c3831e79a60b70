/* A checkpoint storage in memory, which answers StorageRequests as training.proto says, in its own
 * time. It checks each checkpoint against the reference when it is committed. The product's own
 * rules choose what to delete and what to resume from, by the lead's lineages, and the reference
 * checks those too. */
#include <inttypes.h>
#include <string.h>

#include "common/model/record.h"
#include "common/model/span_iter.h"
#include "common/wire/methods.h"
#include "storage/retention.h"
#include "tests/simulator/cast.h"
#include "tests/simulator/network.h"

#define KIND(name) WIRE__STORAGE_REQUEST__KIND__KIND_##name

enum {
    MAX_CHECKPOINTS = 512,
    MAX_REQUESTS = 64,
};

struct checkpoint {
    struct message *record; /* NULL unless it is committed */
    size_t state;           /* the reference's */
    uint32_t files;         /* a bit for each shard */
    bool damaged;
    bool deleted;
    bool is_stale; /* a stale lead saved it */
    struct state contents;
};

struct storage_request {
    struct link *link;
    struct message *opening; /* NULL until it has come */
    uint64_t due_ms;
    bool doomed;
    bool in_outage;
    struct span_iter iter;
};

static struct {
    struct process process;
    uint64_t last_id;
    uint64_t retired_id;
    uint32_t until_failure; /* in errands; 0 for never */
    uint64_t outage_ms;     /* until then every errand fails */
    uint64_t stale_source;  /* the checkpoint whose state a stale lead has; or 0 */
    uint64_t thaw_ms;
    size_t request_count;
    struct storage_request requests[MAX_REQUESTS]; /* oldest first */
} vault;

static struct checkpoint checkpoints[MAX_CHECKPOINTS + 1]; /* by id */

size_t vault_state(uint64_t checkpoint)
{
    bool committed =
        checkpoint > 0 && checkpoint <= vault.last_id && checkpoints[checkpoint].record;
    return committed ? checkpoints[checkpoint].state : NO_STATE;
}

static bool is_there(uint64_t id)
{
    return id <= vault.last_id && checkpoints[id].record && !checkpoints[id].deleted;
}

static bool is_usable(uint64_t id)
{
    return is_there(id) && !checkpoints[id].damaged && id > vault.retired_id;
}

uint64_t vault_newest(void)
{
    uint64_t id = vault.last_id;
    while (id > 0 && !is_usable(id))
        id--;
    return id;
}

static struct summaries summarise(void)
{
    static struct summary summaries[MAX_CHECKPOINTS];
    size_t count = 0;
    for (uint64_t id = 1; id <= vault.last_id; id++) {
        if (!is_there(id))
            continue;
        const Wire__Record *record = message_record(checkpoints[id].record);
        summaries[count++] =
            (struct summary){.name = {id, record->lineage->writer},
                             .lineage = record->lineage,
                             .step = record->step,
                             .health = record->skipping ? HEALTH_SKIPPING : HEALTH_SOUND,
                             .retired = id <= vault.retired_id,
                             .job = JOB,
                             .experiment = "",
                             .trial = ""};
    }
    return (struct summaries){summaries, count};
}

/* ---- Checks */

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
        struct checkpoint *victim = &checkpoints[all.items[i].name.id];
        bool superseded = false;
        for (size_t k = 0; k < all.count; k++)
            superseded |=
                !deletable[k] &&
                reference_descends(checkpoints[all.items[k].name.id].state, victim->state);
        require(superseded, "retention deleted checkpoint %" PRIu64 ", from which no other goes on",
                all.items[i].name.id);
        victim->deleted = true;
        note(SEEN_PRUNED);
    }
}

/* Until some lead's end or a restore has left a branch, the right one is the newest that the job's
 * own leads have saved. A stale lead's will do only if it is no further back. */
void vault_check_choice(uint64_t checkpoint)
{
    const uint64_t *events = world.events;
    uint64_t newest = vault.last_id;
    while (newest > 0 && (!is_usable(newest) || checkpoints[newest].is_stale))
        newest--;
    const struct checkpoint *chosen = &checkpoints[checkpoint];
    if (checkpoint == newest || newest == 0 || events[FAULT_RESTORE_CHECKPOINT])
        return;
    bool is_as_far = chosen->contents.step >= checkpoints[newest].contents.step;
    bool is_of_lost_lead =
        checkpoint < newest && (events[FAULT_KILL_LEAD] || world.short_of_memory ||
                                events[FAULT_STOP] || events[FAULT_STOP_ALL]);
    require(is_as_far || is_of_lost_lead || (checkpoint > newest && !chosen->is_stale) ||
                events[FAULT_DAMAGE],
            "the job went back to checkpoint %" PRIu64 ", though %" PRIu64 " is further on",
            checkpoint, newest);
}

/* ---- The errands */

static const Wire__StorageRequest *order_of(const struct storage_request *request)
{
    return message_frame(request->opening)->storage_request;
}

static void announce(const struct storage_request *request, uint64_t id)
{
    Wire__Checkpoint checkpoint = WIRE__CHECKPOINT__INIT;
    checkpoint.job = JOB;
    checkpoint.id = id;
    checkpoint.location = "the vault";
    checkpoint.retired = id <= vault.retired_id;
    checkpoint.step = checkpoints[id].contents.step;
    frame_send(request->link, (struct round_id){0}, &checkpoint.base, NULL);
}

static uint64_t claim_id(void)
{
    require(vault.last_id < MAX_CHECKPOINTS, "no progress in %d saves", MAX_CHECKPOINTS);
    vault.last_id += vault.last_id < MAX_CHECKPOINTS;
    struct checkpoint *checkpoint = &checkpoints[vault.last_id];
    memset(checkpoint, 0, offsetof(struct checkpoint, contents));
    state_clear(&checkpoint->contents);
    return vault.last_id;
}

static float *span_in(struct checkpoint *checkpoint, const struct span *span)
{
    return state_array(&checkpoint->contents, span->tensor, span->array) + span->first;
}

static bool write_file(struct storage_request *request, struct checkpoint *checkpoint)
{
    struct span_iter *iter = &request->iter;
    const struct message *message = request->link->waiting;
    struct status status;
    if (message) {
        uint64_t count = span_iter_check(iter, message, DTYPE_F32, &status);
        require(count > 0, "a shard wrote the wrong span: %s", status.message);
        payload_copy(&(struct payload_reader){.payload = &message->payload},
                     span_in(checkpoint, &iter->next), count * sizeof(float));
        span_iter_advance(iter, count);
        link_skip(request->link);
    }
    if (!span_iter_is_over(iter))
        return false;
    checkpoint->files |= 1U << order_of(request)->shard;
    frame_send(request->link, (struct round_id){0}, &((Wire__Receipt)WIRE__RECEIPT__INIT).base,
               NULL);
    return true;
}

static void commit(const struct storage_request *request, struct checkpoint *checkpoint)
{
    const Wire__Record *record = order_of(request)->record;
    struct state *contents = &checkpoint->contents;
    contents->step = record->step;
    memcpy(contents->steps, record->steps, sizeof contents->steps);
    memcpy(contents->arrays, record->arrays.data, sizeof contents->arrays);
    checkpoint->state = reference_find(contents, 0);
    require(checkpoint->files + 1 == 1U << world.setting.shards && checkpoint->state != NO_STATE,
            "a checkpoint of step %" PRIu64 " is of no one state", record->step);
    if (checkpoint->state != NO_STATE) {
        checkpoint->record = message_clone(&record->base);
        Wire__Lineage *lineage = message_record(checkpoint->record)->lineage;
        lineage->restore = earlier(lineage->restore, order_of(request)->checkpoint);
        prune(order_of(request)->checkpoint);
    }
    note(SEEN_CHECKPOINT);
    if (record->parked)
        note(SEEN_PARKED);
}

/* It goes on from the checkpoint, under its writer. */
static void lineage_after(struct lineage *lineage, uint64_t id)
{
    const Wire__Lineage *saved = message_record(checkpoints[id].record)->lineage;
    lineage_copy(lineage, saved);
    lineage_set_parent(lineage, id, saved->writer);
}

static void save_for_stale_lead(void)
{
    static struct lineage lineage;
    const struct checkpoint *source = &checkpoints[vault.stale_source];
    lineage_after(&lineage, vault.stale_source);
    lineage.wire.writer = draw_word() | 1;
    Wire__Record record = *message_record(source->record);
    record.lineage = &lineage.wire;
    for (uint32_t saves = 1 + draw(3); saves > 0; saves--) {
        uint64_t id = claim_id();
        trace("stale lead", "saves step %" PRIu64 " as checkpoint %" PRIu64, record.step, id);
        state_copy(&checkpoints[id].contents, &source->contents);
        checkpoints[id].state = source->state;
        checkpoints[id].is_stale = true;
        checkpoints[id].record = message_clone(&record.base);
        lineage_set_parent(&lineage, id, lineage.wire.writer);
        prune(id);
    }
    vault.stale_source = 0;
}

static uint64_t choose(const Wire__StorageRequest *order)
{
    struct summaries all = summarise();
    struct resume resume = {.own = order->lineage};
    if (order->after)
        resume.after = (struct checkpoint_name){order->after->id, order->after->writer};
    const struct summary *chosen = history_choose(all, resume);
    if (chosen && history_find_other_branch(all, chosen))
        note(SEEN_BRANCHES);
    return chosen ? chosen->name.id : 0;
}

static void open_checkpoint(const struct storage_request *request, struct status *status)
{
    static struct lineage lineage;
    const Wire__StorageRequest *order = order_of(request);
    uint64_t id = order->checkpoint ? order->checkpoint : choose(order);
    if (!is_there(id)) {
        status_set(status, CODE_NOT_FOUND, "the vault has no such checkpoint");
        return;
    }
    lineage_after(&lineage, id);
    Wire__Record record = *message_record(checkpoints[id].record);
    record.lineage = &lineage.wire;
    record.source = lineage.wire.ancestors[0];
    announce(request, id);
    frame_send(request->link, (struct round_id){0}, &record.base, NULL);
}

/* As with a checksum, damage shows only after the spans have been sent. */
static void read_file(struct storage_request *request, struct checkpoint *checkpoint,
                      struct status *status)
{
    for (struct span_iter *iter = &request->iter; !span_iter_is_over(iter);) {
        size_t bytes = iter->next.count * sizeof(float);
        struct counted_buffer *buffer = counted_buffer_new(bytes);
        memcpy(buffer->bytes, span_in(checkpoint, &iter->next), bytes);
        if (checkpoint->damaged && order_of(request)->shard == 0)
            buffer->bytes[2] ^= 1;
        span_iter_send_buffer(iter, request->link, buffer, bytes);
        span_iter_advance(iter, iter->next.count);
    }
    if (checkpoint->damaged && order_of(request)->shard == 0)
        status_set(status, CODE_DATA_LOSS, "a file in the vault is damaged");
}

/* Returns false if there is more to do. */
static bool carry_out(struct storage_request *request, struct status *status)
{
    const Wire__StorageRequest *order = order_of(request);
    struct checkpoint *checkpoint = &checkpoints[order->checkpoint];
    switch (order->kind) {
    case KIND(BEGIN):
        announce(request, claim_id());
        break;
    case KIND(WRITE):
        return write_file(request, checkpoint);
    case KIND(COMMIT):
        commit(request, checkpoint);
        if (!request->doomed)
            announce(request, order->checkpoint);
        break;
    case KIND(OPEN):
        open_checkpoint(request, status);
        break;
    case KIND(READ):
        if (is_there(order->checkpoint))
            read_file(request, checkpoint, status);
        else
            status_set(status, CODE_NOT_FOUND, "the vault has no such checkpoint");
        break;
    case KIND(RETIRE):
        vault.retired_id = vault.last_id;
        vault.stale_source = 0;
        break;
    default:
        checkpoint->files = 0;
    }
    return true;
}

/* ---- Polling */

static void take_order(struct storage_request *request)
{
    request->opening = link_take(request->link);
    request->due_ms = world.now_ms + draw(one_in(8) ? 200 : 6);
    request->doomed = vault.until_failure > 0 && --vault.until_failure == 0;
    request->in_outage = world.now_ms < vault.outage_ms;
    request->doomed |= request->in_outage;
    const Wire__StorageRequest *order = order_of(request);
    if (order->kind == KIND(WRITE) || order->kind == KIND(READ)) {
        request->iter = iter_of(order->record);
        request->iter.one_shard = true;
        request->iter.shard = order->shard;
        span_iter_start(&request->iter);
    }
}

/* Returns whether it is over. A commit that is cancelled, or that fails, may get through. */
static bool poll_request(struct storage_request *request, bool its_turn, struct status *status)
{
    if (!request->opening && request->link->waiting)
        take_order(request);
    bool cancelled = request->link->ended;
    if (!request->opening || (!cancelled && (!its_turn || world.now_ms < request->due_ms)))
        return cancelled;
    if (!cancelled && !request->doomed)
        return carry_out(request, status);
    if (its_turn && order_of(request)->kind == KIND(COMMIT) && one_in(2))
        carry_out(request, status);
    status_set(status, request->in_outage || one_in(2) ? CODE_UNAVAILABLE : CODE_EXHAUSTED,
               "the vault failed");
    return true;
}

/* As in storage/storage_service.c, an errand waits for the changes to the catalogue before it. */
static bool changes_catalogue(const struct storage_request *request)
{
    Wire__StorageRequest__Kind kind =
        request->opening ? order_of(request)->kind : KIND(UNSPECIFIED);
    return kind != KIND(WRITE) && kind != KIND(OPEN) && kind != KIND(READ);
}

static uint64_t poll_vault(struct process *process)
{
    (void)process;
    uint64_t due_ms = NEVER;
    bool their_turn = true;
    size_t kept = 0;
    world.staging = true;
    for (size_t i = 0; i < vault.request_count; i++) {
        struct storage_request *request = &vault.requests[i];
        struct status status;
        status.code = CODE_OK;
        if (poll_request(request, their_turn, &status)) {
            link_close(request->link, status.code ? &status : NULL);
            message_free(request->opening);
            continue;
        }
        if (request->opening && request->due_ms > world.now_ms)
            due_ms = earlier(due_ms, request->due_ms);
        their_turn &= !changes_catalogue(request);
        vault.requests[kept++] = *request;
    }
    vault.request_count = kept;
    if (vault.stale_source && world.now_ms >= vault.thaw_ms)
        save_for_stale_lead();
    if (vault.stale_source)
        due_ms = earlier(due_ms, vault.thaw_ms);
    world.staging = false;
    return due_ms;
}

static void accept_request(struct process *process, struct link *link,
                           const struct rpc_method *method)
{
    (void)process;
    (void)method;
    require(vault.request_count < MAX_REQUESTS, "%d errands are open at once", MAX_REQUESTS);
    if (vault.request_count < MAX_REQUESTS)
        vault.requests[vault.request_count++] = (struct storage_request){.link = link};
    else
        link_close(link, NULL);
}

static struct link *call_vault(void *user)
{
    return network_join(user, &vault.process, &METHOD_EXCHANGE);
}

struct storage vault_storage(struct process *user)
{
    return (struct storage){.call = world.setting.storage ? call_vault : NULL, .context = user};
}

void vault_begin(void)
{
    vault.process = (struct process){.poll = poll_vault, .accept = accept_request};
    vault.last_id = vault.retired_id = vault.until_failure = 0;
    vault.outage_ms = vault.stale_source = 0;
    world_add(&vault.process, "vault", 0);
}

void vault_end(void)
{
    while (vault.request_count > 0) {
        struct storage_request *request = &vault.requests[--vault.request_count];
        link_close(request->link, NULL);
        message_free(request->opening);
    }
    for (uint64_t id = 1; id <= vault.last_id; id++)
        message_free(checkpoints[id].record);
}

void vault_fail_soon(void)
{
    vault.until_failure = 1 + draw(5);
}

void vault_fail_until(uint64_t until_ms)
{
    vault.outage_ms = later(vault.outage_ms, until_ms);
}

bool vault_add_stale_lead(void)
{
    if (vault.stale_source)
        return false;
    vault.stale_source = vault_newest();
    vault.thaw_ms = world.now_ms + draw(one_in(2) ? 100 : 2000);
    process_wake(&vault.process);
    return vault.stale_source > 0;
}

bool vault_damage_newest(void)
{
    uint64_t id = vault_newest();
    checkpoints[id].damaged = id > 0;
    return id > 0;
}
