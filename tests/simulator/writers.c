#include "tests/simulator/writers.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "common/model/map.h"
#include "common/model/span_iter.h"
#include "storage/storage_request.h"
#include "tests/simulator/coroutines.h"
#include "tests/storage/memory_store.h"

#define JOB "job"
#define KIND(name) WIRE__STORAGE_REQUEST__KIND__KIND_##name
#define require(condition, ...)      \
    ((condition) || *model.violation \
         ? (void)0                   \
         : text_format(model.violation, sizeof model.violation, __VA_ARGS__))

enum {
    LEADS = MAX_COROUTINES - 1,
    ACTIONS = 10, /* that each user takes */
    MAX_STATES = 256,
};

/* A state of some job. State 0 stands for no job. A state's index is its first weight. */
struct writer_state {
    size_t parent;
    size_t root;
    uint64_t step;
    enum health health;
};

/* An attempt to save, from when it has its id. */
struct writer_save {
    struct checkpoint_name name;
    size_t state;
    bool durable;  /* its lead has been told so */
    bool released; /* a user has deleted it, or a checkpoint that goes on from it */
};

static struct {
    struct writer_state states[MAX_STATES];
    size_t state_count;
    struct writer_save saves[MAX_STATES];
    size_t save_count;
    uint64_t last_random;
    uint32_t outage; /* operations that are still to fail */
    bool has_restored;
    bool faults_over;
    struct storage_config config;
    char violation[STATUS_MESSAGE_BYTES];
} model;

struct writers_seen writers_seen;

/* A user of the storage: a lead, or the operator. */
struct storage_user {
    struct storage_request request; /* first, so that callbacks can find the rest */
    struct blob_watch watch;
    bool is_dead;
    size_t state; /* 0 while it has no job */
    struct lineage lineage;
    uint64_t last_id;
    struct link input; /* these two links queue what is sent on them */
    struct link output;
    struct status status;
};

static bool one_in(uint32_t odds)
{
    return !model.faults_over && coroutines_draw(odds) == 0;
}

/* ---- The model */

static size_t add_state(size_t parent, uint64_t step, enum health health)
{
    size_t index = model.state_count++;
    model.states[index] =
        (struct writer_state){parent, parent ? model.states[parent].root : index, step, health};
    return index;
}

static bool descends(size_t later, size_t earlier)
{
    while (later > earlier)
        later = model.states[later].parent;
    return later == earlier;
}

static bool is_stored(const struct writer_save *save)
{
    const char *const files[] = {MANIFEST_FILE, INDEX_FILE, "shard-0.safetensors"};
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        if (!memory_store_get(layout_join(layout_checkpoint(JOB, save->name).text, files[i]).text)
                 .iov_base)
            return false;
    return true;
}

/* Returns a stored checkpoint that has the save's work in it, or NULL. That is one of the same
 * state or of a later one, which is no less healthy. */
static const struct writer_save *find_successor(const struct writer_save *save)
{
    for (const struct writer_save *other = model.saves + model.save_count; other-- > model.saves;)
        if (descends(other->state, save->state) &&
            model.states[other->state].health >= model.states[save->state].health &&
            is_stored(other))
            return other;
    return NULL;
}

static void check_nothing_is_lost(void)
{
    for (const struct writer_save *save = model.saves; save < model.saves + model.save_count;
         save++)
        require(!save->durable || save->released || find_successor(save),
                "checkpoint %" PRIu64 " is lost: no stored one that is as healthy goes on from it",
                save->name.id);
}

/* ---- The storage, with its faults */

static struct storage_user *user_of(const struct blob_store *blobs)
{
    return (struct storage_user *)((char *)blobs - offsetof(struct storage_request, blobs));
}

/* Lets other users run, and then may kill this one or meet an outage. Returns false if so. Each
 * operation on the storage calls this first. */
static bool survives_faults(const struct blob_store *blobs, struct status *status)
{
    struct storage_user *lead = user_of(blobs);
    if (!lead->is_dead)
        coroutines_yield(one_in(12) ? coroutines_draw(120) : 0);
    lead->is_dead |= one_in(300);
    if (lead->is_dead)
        return fail(status, CODE_CANCELLED, "the lead was killed");
    if (model.outage == 0 || model.faults_over)
        return true;
    model.outage--;
    return fail(status, CODE_UNAVAILABLE, "the storage is away");
}

static bool list(const struct blob_store *blobs, const char *folder, bool deep,
                 struct listing *listing, struct status *status)
{
    if (!survives_faults(blobs, status))
        return false;
    return memory_store.list(blobs, folder, deep, listing, status);
}

static bool remove_files(const struct blob_store *blobs, const char *folder,
                         const char *const *names, size_t count, struct status *status)
{
    for (size_t i = 0; i < count; i++) {
        if (!survives_faults(blobs, status))
            return false;
        memory_store.remove(blobs, folder, &names[i], 1, status);
        check_nothing_is_lost();
    }
    return true;
}

static _Thread_local const struct blob_store *writing;

static struct blob_stream *create(const struct blob_store *blobs, const char *path, uint64_t bytes,
                                  struct status *status)
{
    writing = blobs;
    return memory_store.create(blobs, path, bytes, status);
}

/* A file may appear although its writer is told of a failure. */
static bool finish(struct blob_stream *stream, struct status *status)
{
    if (!survives_faults(writing, status))
        return false;
    if (!memory_store.finish(stream, status))
        return false;
    return one_in(8) ? survives_faults(writing, status) : true;
}

static struct blob_stream *open_file(const struct blob_store *blobs, const char *path,
                                     uint64_t offset, struct status *status)
{
    return survives_faults(blobs, status) ? memory_store.open(blobs, path, offset, status) : NULL;
}

static struct blob_store_ops faulty_store;

/* ---- In place of storage/request_channel.c */

static void queue_message(struct link *link, const ProtobufCMessage *body,
                          const struct payload *payload)
{
    struct message **tail = &link->waiting;
    while (*tail)
        tail = &(*tail)->next;
    *tail = message_clone(body);
    if (!payload || payload->bytes == 0)
        return;
    struct iovec *part = message_allocate(*tail, sizeof *part);
    *part = (struct iovec){message_allocate(*tail, payload->bytes), payload->bytes};
    payload_copy(&(struct payload_reader){.payload = payload}, part->iov_base, part->iov_len);
    (*tail)->payload = (struct payload){part, 1, part->iov_len, NULL};
}

static struct message *take(struct link *link)
{
    struct message *message = link->waiting;
    link->waiting = message ? message->next : NULL;
    return message;
}

static void drop_all(struct link *link)
{
    while (link->waiting)
        message_free(take(link));
}

struct message *storage_request_receive(struct storage_request *request, struct status *status)
{
    (void)status;
    return take(&((struct storage_user *)request)->input);
}

bool storage_request_answer(struct storage_request *request, const ProtobufCMessage *body,
                            const struct payload *payload, struct status *status)
{
    (void)status;
    frame_send(&((struct storage_user *)request)->output, (struct round_id){0}, body, payload);
    return true;
}

/* Runs a storage request. Returns its last answer, which is valid until the next request, or NULL
 * on failure. */
static const Wire__Frame *run_request(struct storage_user *lead, Wire__StorageRequest__Kind kind,
                                      Wire__StorageRequest body)
{
    static const Wire__Frame none = WIRE__FRAME__INIT;
    body.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&wire__storage_request__descriptor);
    body.kind = kind;
    body.job = JOB;
    body.history = "";
    /* The message is copied because the storage changes it, and it may point into the last answer.
     */
    struct message *copy = message_clone(&body.base);
    drop_all(&lead->output);
    lead->request = (struct storage_request){(Wire__StorageRequest *)copy->body,
                                             {&faulty_store, &model.config, &lead->watch},
                                             .log = {0}};
    bool ok = storage_request_run(&lead->request, &lead->status);
    message_free(copy);
    drop_all(&lead->input);
    require(ok || lead->status.code != CODE_INVALID, "a storage request failed: %s",
            lead->status.message);
    const struct message *last = lead->output.waiting;
    while (last && last->next)
        last = last->next;
    if (!ok)
        return NULL;
    return last ? message_frame(last) : &none;
}

/* ---- What a lead does, as server/lead does it */

static Wire__Record make_record(struct storage_user *lead)
{
    static uint64_t shape[] = {2};
    static Wire__Tensor tensor = WIRE__TENSOR__INIT;
    static Wire__Tensor *tensors[] = {&tensor};
    static Wire__Map *map;
    static uint64_t steps[] = {1};
    static uint8_t arrays[] = {ARRAYS_WEIGHTS};
    static uint8_t rules[] = {0};
    Wire__Record record = WIRE__RECORD__INIT;
    record.job = JOB;
    record.rules = (ProtobufCBinaryData){1, rules};
    record.tensors = tensors;
    record.steps = steps;
    record.n_tensors = record.n_steps = 1;
    record.arrays = (ProtobufCBinaryData){1, arrays};
    if (!map) {
        tensor =
            (Wire__Tensor){tensor.base, "w", WIRE__DTYPE__DTYPE_FLOAT32, 1, shape, .elements = 2};
        struct model tensor_model = {.tensors = tensors, .count = 1, .parameters = 2};
        map = map_make(&tensor_model, arrays, NULL, 1);
    }
    record.map = map;
    record.step = model.states[lead->state].step;
    record.skipping = model.states[lead->state].health == HEALTH_SKIPPING;
    record.lineage = &lead->lineage.wire;
    return record;
}

static bool write_and_commit(struct storage_user *lead, struct checkpoint_name name)
{
    Wire__Record record = make_record(lead);
    float weights[] = {(float)lead->state,
                       model.states[lead->state].health == HEALTH_NONFINITE ? NAN : 0};
    struct span_iter iter = span_iter_from_record(&record);
    span_iter_start(&iter);
    span_iter_send(
        &iter, &lead->input,
        &(struct payload){&(struct iovec){weights, sizeof weights}, 1, sizeof weights, NULL});
    Wire__StorageRequest body = {.checkpoint = name.id, .writer = name.writer, .record = &record};
    const Wire__Frame *written = run_request(lead, KIND(WRITE), body);
    if (!written)
        return false;
    body.n_receipts = 1;
    body.receipts = (Wire__Receipt *[]){written->receipt};
    const Wire__Frame *committed = run_request(lead, KIND(COMMIT), body);
    writers_seen.stale_saves += committed && *committed->checkpoint->notice;
    return committed != NULL;
}

static void save(struct storage_user *lead)
{
    struct checkpoint_name name = {lead->last_id, lead->lineage.wire.writer};
    const Wire__Frame *claimed =
        run_request(lead, KIND(BEGIN),
                    (Wire__StorageRequest){.checkpoint = name.id,
                                           .writer = name.writer,
                                           .step = model.states[lead->state].step,
                                           .needs_room = one_in(8)});
    if (!claimed)
        return;
    lead->last_id = name.id = claimed->checkpoint->id;
    struct writer_save *attempt = &model.saves[model.save_count++];
    *attempt = (struct writer_save){name, lead->state, false, false};
    if (!write_and_commit(lead, name)) {
        require(!model.faults_over, "a save failed with nothing in its way: %s",
                lead->status.message);
        writers_seen.cleared_saves += lead->status.code == CODE_ABORTED;
        if (one_in(2))
            run_request(lead, KIND(ABANDON),
                        (Wire__StorageRequest){.checkpoint = name.id, .writer = name.writer});
        return;
    }
    attempt->durable = true;
    check_nothing_is_lost();
    for (const struct writer_save *other = model.saves; other < model.saves + model.save_count;
         other++)
        require(other == attempt || other->name.id != name.id || !is_stored(other) ||
                    !is_stored(attempt),
                "two checkpoints have the id %" PRIu64, name.id);
    lineage_set_parent(&lead->lineage, name.id, name.writer);
    writers_seen.saves++;
    writers_seen.unhealthy_saves += model.states[lead->state].health != HEALTH_SOUND;
}

static const struct writer_save *find_save(struct checkpoint_name name)
{
    const struct writer_save *found = model.saves + model.save_count - 1;
    while (!checkpoint_names_equal(found->name, name))
        found--;
    return found;
}

/* Reads a checkpoint whole. An id of 0 means the checkpoint to resume from. A save that is being
 * cleared away as its manifest is written looks damaged until its lead withdraws it, and was never
 * reported as done. */
static bool load(struct storage_user *lead, uint64_t id)
{
    Wire__CheckpointName source = WIRE__CHECKPOINT_NAME__INIT;
    for (;;) {
        const Wire__Frame *opened = run_request(
            lead, KIND(OPEN), (Wire__StorageRequest){.checkpoint = id, .after = &source});
        if (!opened)
            return false;
        source = *opened->record->source;
        lineage_copy(&lead->lineage, opened->record->lineage);
        lead->lineage.wire.writer = ++model.last_random;
        lead->state = 0;
        if (run_request(lead, KIND(READ),
                        (Wire__StorageRequest){.checkpoint = source.id,
                                               .writer = source.writer,
                                               .record = opened->record}))
            break;
        if (lead->status.code != CODE_DATA_LOSS)
            return false;
        require(!find_save((struct checkpoint_name){source.id, source.writer})->durable, "%s",
                lead->status.message);
        if (id)
            return false;
    }
    float index;
    payload_copy(&(struct payload_reader){.payload = &lead->output.waiting->payload}, &index,
                 sizeof index);
    lead->state = (size_t)index;
    require(find_save((struct checkpoint_name){source.id, source.writer})->state == lead->state,
            "checkpoint %" PRIu64 " has another's state", source.id);
    return true;
}

static void restore(struct storage_user *lead)
{
    if (model.save_count == 0 ||
        !load(lead, model.saves[coroutines_draw((uint32_t)model.save_count)].name.id))
        return;
    lead->lineage.wire.restore = RESTORE_PENDING;
    model.has_restored = true;
    writers_seen.restores++;
    save(lead);
}

static void start(struct storage_user *lead)
{
    if (load(lead, 0)) {
        writers_seen.reruns++;
    } else if (lead->status.code == CODE_EXISTS) {
        writers_seen.refusals++;
        restore(lead);
    } else if (lead->status.code == CODE_NOT_FOUND) {
        lead->state = add_state(0, 0, HEALTH_SOUND);
        lineage_begin(&lead->lineage, model.last_random + 1, model.last_random + 1);
        model.last_random++;
    }
}

static void train(struct storage_user *lead)
{
    const struct writer_state *state = &model.states[lead->state];
    enum health health = one_in(6) ? (enum health)coroutines_draw(HEALTH_LEVELS) : state->health;
    lead->state = add_state(lead->state, state->step + 1 + coroutines_draw(20),
                            model.faults_over ? HEALTH_SOUND : health);
}

static void act_as_lead(struct storage_user *lead)
{
    if (lead->is_dead || one_in(10)) {
        lead->is_dead = false;
        lead->state = lead->last_id = 0;
    }
    if (!lead->state)
        start(lead);
    else if (one_in(25))
        restore(lead);
    if (!lead->state)
        return;
    train(lead);
    coroutines_yield(one_in(4) ? coroutines_draw(400) : 0);
    save(lead);
}

static void act_as_operator(struct storage_user *user)
{
    user->is_dead = false;
    coroutines_yield(coroutines_draw(200));
    if (one_in(4)) {
        model.outage += 1 + coroutines_draw(10);
        writers_seen.outages++;
    } else if (one_in(10)) {
        writers_seen.deletes += run_request(user, KIND(RETIRE), (Wire__StorageRequest){0}) != NULL;
    } else if (one_in(10) && model.save_count > 0) {
        /* An id can be given again once the highest is deleted, so it must not be the highest. */
        const struct writer_save *victim =
            &model.saves[coroutines_draw((uint32_t)model.save_count)];
        if (!victim->durable || victim->name.id >= model.saves[model.save_count - 1].name.id)
            return;
        for (struct writer_save *each = model.saves; each < model.saves + model.save_count; each++)
            each->released |= descends(victim->state, each->state);
        writers_seen.deletes +=
            run_request(user, KIND(DELETE),
                        (Wire__StorageRequest){.checkpoint = victim->name.id}) != NULL;
    }
}

static struct storage_user *user_new(void)
{
    static const struct link_carrier queueing = {.send = queue_message};
    struct storage_user *lead = calloc(1, sizeof *lead);
    if (!lead)
        abort();
    lead->input.carrier = lead->output.carrier = &queueing;
    return lead;
}

static void user_free(struct storage_user *lead)
{
    drop_all(&lead->output);
    free(lead);
}

static void run_user(size_t index)
{
    struct storage_user *lead = user_new();
    /* Leads that start together begin unrelated histories. */
    coroutines_yield(index == 0 || one_in(4) ? 0 : coroutines_draw(300));
    for (int i = 0; i < ACTIONS; i++) {
        if (index < LEADS)
            act_as_lead(lead);
        else
            act_as_operator(lead);
    }
    user_free(lead);
}

/* ---- Checks once the faults are over */

static uint64_t retired_id(void)
{
    uint64_t retired = 0;
    for (uint64_t id = 1; id < 4 * (uint64_t)MAX_STATES; id++)
        if (memory_store_get(layout_join(JOB, layout_retired_marker(id).text).text).iov_base)
            retired = id;
    return retired;
}

/* With no restore to decide, a resume takes the furthest state, or refuses unrelated ones. */
static void check_resume(struct storage_user *lead)
{
    const struct writer_state *furthest = NULL;
    bool unrelated = false;
    uint64_t retired = retired_id();
    for (const struct writer_save *each = model.saves; each < model.saves + model.save_count;
         each++) {
        const struct writer_state *state = &model.states[each->state];
        if (each->name.id <= retired || !is_stored(each))
            continue;
        unrelated |= furthest && furthest->root != state->root;
        if (!furthest || state->step > furthest->step)
            furthest = state;
    }
    bool loaded = load(lead, 0);
    if (model.has_restored || !furthest)
        return;
    require(loaded != unrelated, "a resume %s",
            loaded ? "chose between unrelated histories" : "was refused");
    require(!loaded || model.states[lead->state].step == furthest->step,
            "a resume did not take the furthest state");
}

static void check_after_faults(void)
{
    struct storage_user *lead = user_new();
    model.faults_over = true;
    for (const struct writer_save *each = model.saves; each < model.saves + model.save_count;
         each++) {
        const struct writer_save *successor =
            each->durable && !each->released ? find_successor(each) : NULL;
        require(!successor || load(lead, successor->name.id), "a checkpoint cannot be restored: %s",
                lead->status.message);
    }
    check_resume(lead);

    /* A user's restore overrides everything before it, and retention prunes its branch to the
     * count. */
    const struct writer_save *chosen =
        model.save_count ? &model.saves[coroutines_draw((uint32_t)model.save_count)] : NULL;
    if (chosen && is_stored(chosen) && load(lead, chosen->name.id)) {
        lead->lineage.wire.restore = RESTORE_PENDING;
        size_t first = model.save_count;
        for (int i = 0; i < 3; i++) {
            train(lead);
            save(lead);
        }
        size_t last = lead->state;
        require(load(lead, 0) && lead->state == last, "a resume did not follow the restore");
        require(!is_stored(&model.saves[first]) &&
                    (!is_stored(chosen) || chosen->name.id <= retired_id()),
                "retention kept too much");
    }
    user_free(lead);
}

const char *writers_run(uint64_t seed)
{
    faulty_store = memory_store;
    faulty_store.list = list;
    faulty_store.remove = remove_files;
    faulty_store.create = create;
    faulty_store.finish = finish;
    faulty_store.open = open_file;
    memset(&model, 0, sizeof model);
    model.state_count = 1;
    model.config =
        (struct storage_config){.location = "/storage", .retention.trial_latest = 1 + seed % 2};
    coroutines_run(seed, MAX_COROUTINES, run_user);
    check_after_faults();
    memory_store_clear();
    return *model.violation ? model.violation : NULL;
}
