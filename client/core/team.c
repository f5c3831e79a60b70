#include "client/core/team.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/bits.h"

enum {
    /* NCCL is near its peak speed at this size, which is still small beside a model. */
    MAX_STAGING_BYTES = 64 << 20,
    SLICE_UNIT_BYTES = 4096,
    /* The lead says when all members are present, so this covers only NCCL and the work ahead of it
     * on the members' streams. The lead also reports a member's death, and does so far sooner. */
    NCCL_TIMEOUT_MS = 120000,
    TEST_ELEMENTS = 32,
};

/* Each call to NCCL finishes before anything else is queued. Work that was queued behind a call
 * that never ends could block this thread, and only this thread can abort that call. */
enum collective_call_state {
    COLLECTIVE_CALL_NONE,
    COLLECTIVE_CALL_QUEUEING, /* NCCL has yet to put the work on the stream */
    COLLECTIVE_CALL_RUNNING,  /* the work is on the stream, before the team's `mark` */
};

/* Memory on the device, which the team owns. */
struct team_buffer {
    void *memory;
    uint64_t bytes;
};

struct team {
    uint64_t id;
    uint32_t index; /* of this member */
    enum team_phase phase;
    const struct exchange *exchange;
    struct device *device;
    struct collective *collective;
    struct link *lead;
    struct reduce_layout layout;

    struct team_buffer segment; /* this member's */
    struct team_buffer staging; /* the current slice of every member's segment, side by side */

    /* The current reduce-scatter or all-gather. One call to NCCL moves one slice. */
    uint64_t slice_offset;        /* where the current slice starts in each segment, in bytes */
    uint64_t slice_bytes;         /* 0 before the first slice */
    size_t cursors[MAX_TRAINERS]; /* by carrier: its first entry that is not yet fully copied */
    const uint8_t *present;
    const uint8_t *own;
    struct team_weights weights;
    bool nonfinite;
    uint64_t all_gather_count;

    enum collective_call_state call;
    uint64_t mark;
    uint64_t deadline_ms;
};

/* ---- Memory */

static struct operand at_byte(const struct team_buffer *buffer, uint64_t offset, enum dtype dtype)
{
    return (struct operand){(char *)buffer->memory + offset, dtype, true};
}

static void release_buffer(struct team *team, struct team_buffer *buffer)
{
    if (buffer->memory)
        team->device->ops->release(team->device, buffer->memory, buffer->bytes);
    *buffer = (struct team_buffer){0};
}

/* Makes a buffer at least `bytes` long. Its contents are lost if it has to grow. */
static bool reserve_buffer(struct team *team, struct team_buffer *buffer, uint64_t bytes,
                           struct status *status)
{
    if (bytes <= buffer->bytes)
        return true;
    release_buffer(team, buffer);
    buffer->memory = team->device->ops->allocate(team->device, bytes, status);
    if (!buffer->memory)
        return false;
    buffer->bytes = bytes;
    return true;
}

/* Returns the size of the next slice, when `remaining_bytes` of each segment are left. */
static uint64_t next_slice_bytes(const struct team *team, uint64_t remaining_bytes)
{
    uint64_t staging_bytes = team->device->slice_elements * sizeof(float);
    if (staging_bytes > MAX_STAGING_BYTES)
        staging_bytes = MAX_STAGING_BYTES;
    uint64_t units = staging_bytes / SLICE_UNIT_BYTES / team->layout.size;
    uint64_t max_bytes = (units > 0 ? units : 1) * SLICE_UNIT_BYTES;
    return remaining_bytes < max_bytes ? remaining_bytes : max_bytes;
}

static bool reserve_buffers(struct team *team, uint64_t segment_bytes, struct status *status)
{
    if (!reserve_buffer(team, &team->segment, segment_bytes, status))
        return false;
    uint64_t staging_bytes = team->layout.size * next_slice_bytes(team, segment_bytes);
    return reserve_buffer(team, &team->staging, staging_bytes, status);
}

/* ---- Creating, freeing and looking at a team */

struct team *team_new(const struct team_setup *setup, struct status *status)
{
    struct team *team = calloc(1, sizeof *team);
    if (!team) {
        status_set_memory(status);
        return NULL;
    }
    team->id = setup->id;
    team->index = setup->layout.index;
    team->exchange = setup->layout.exchange;
    team->device = team->exchange->batch->device;
    team->collective = setup->collective;
    team->lead = setup->lead;
    if (reduce_layout_make(&team->layout, &setup->layout, status))
        return team;
    team_free(team);
    return NULL;
}

void team_break(struct team *team)
{
    if (team->phase != TEAM_BROKEN)
        team->collective->ops->abort(team->collective);
    team->phase = TEAM_BROKEN;
}

void team_free(struct team *team)
{
    if (!team)
        return;
    team_break(team);
    struct status ignored;
    device_wait(team->device, team->device->ops->mark(team->device), &ignored);
    release_buffer(team, &team->segment);
    release_buffer(team, &team->staging);
    reduce_layout_free(&team->layout);
    free(team);
}

enum team_phase team_phase(const struct team *team)
{
    return team->phase;
}

const uint8_t *team_carried(const struct team *team, uint32_t shard)
{
    return team->layout.shards[shard].carried;
}

struct operand team_range(const struct team *team, uint32_t shard, const struct tensor_range *range)
{
    const struct segment_entry *entry = reduce_layout_find(&team->layout, shard, range);
    return at_byte(&team->segment, entry->offset, entry->dtype);
}

struct gradient_weight team_weight(const struct team *team)
{
    return team->weights.pushed;
}

bool team_met_nonfinite(const struct team *team)
{
    return team->nonfinite;
}

/* ---- Calls to NCCL */

/* Enters a phase that works through the segments from their start. */
static void begin_pass(struct team *team, enum team_phase phase)
{
    /* A broken team has no communicator left, so it stays broken until the lead names another. */
    if (team->phase == TEAM_BROKEN)
        return;
    team->phase = phase;
    team->slice_offset = 0;
    team->slice_bytes = 0;
    memcpy(team->cursors, team->layout.first_entries, team->layout.size * sizeof *team->cursors);
}

static void begin_call(struct team *team, uint64_t now_ms)
{
    team->call = COLLECTIVE_CALL_QUEUEING;
    team->deadline_ms = now_ms + NCCL_TIMEOUT_MS;
}

/* Sums the members' staging buffers, into the current slice of each member's segment. */
static bool reduce_slice(struct team *team, uint64_t now_ms, struct status *status)
{
    float *sums = at_byte(&team->segment, team->slice_offset, DTYPE_F32).data;
    begin_call(team, now_ms);
    return team->collective->ops->reduce_scatter(team->collective, team->staging.memory, sums,
                                                 team->slice_bytes / sizeof(float),
                                                 team->exchange->stream, status);
}

/* Gathers the current slice of every member's segment into the staging buffer. */
static bool gather_slice(struct team *team, uint64_t now_ms, struct status *status)
{
    const void *slice = at_byte(&team->segment, team->slice_offset, DTYPE_U8).data;
    begin_call(team, now_ms);
    return team->collective->ops->all_gather(team->collective, slice, team->staging.memory,
                                             team->slice_bytes, team->exchange->stream, status);
}

/* Returns the state of the last call to NCCL. */
static enum device_progress poll_call(struct team *team, struct status *status)
{
    struct device *device = team->device;
    if (team->call == COLLECTIVE_CALL_NONE)
        return DEVICE_REACHED;
    enum device_progress on_device = DEVICE_WORKING;
    if (team->call == COLLECTIVE_CALL_RUNNING)
        on_device = device->ops->progress(device, team->mark, false, status);
    if (on_device == DEVICE_BROKEN)
        return DEVICE_BROKEN;

    /* NCCL is asked after the device, so that it can report an error in work that has completed. */
    enum device_progress in_nccl = team->collective->ops->progress(team->collective, status);
    if (in_nccl != DEVICE_REACHED)
        return in_nccl;
    if (team->call == COLLECTIVE_CALL_QUEUEING)
        team->mark = device->ops->mark(device);
    team->call = on_device == DEVICE_REACHED ? COLLECTIVE_CALL_NONE : COLLECTIVE_CALL_RUNNING;
    return on_device;
}

/* ---- Forming the team, and testing it */

static bool send_rendezvous(struct team *team, struct status *status)
{
    struct rendezvous rendezvous = {{0}};
    if (team->index == 0 &&
        !team->collective->ops->create_rendezvous(team->collective, &rendezvous, status))
        return false;
    Wire__Rendezvous message = WIRE__RENDEZVOUS__INIT;
    message.team = team->id;
    message.rendezvous = (ProtobufCBinaryData){sizeof rendezvous, rendezvous.bytes};
    frame_send(team->lead, (struct round_id){0}, &message.base, NULL);
    team->phase = TEAM_RENDEZVOUSING;
    return true;
}

bool team_on_rendezvous(struct team *team, const Wire__Rendezvous *message, uint64_t now_ms,
                        struct status *status)
{
    struct rendezvous rendezvous;
    if (team->phase != TEAM_RENDEZVOUSING || message->rendezvous.len != sizeof rendezvous)
        return fail(status, CODE_INVALID, "the lead's Rendezvous was malformed or not asked for");
    memcpy(&rendezvous, message->rendezvous.data, sizeof rendezvous);
    team->phase = TEAM_FORMING;
    if (!reserve_buffers(team, TEST_ELEMENTS * sizeof(float), status))
        return false;
    begin_call(team, now_ms);
    return team->collective->ops->form(team->collective, &rendezvous, team->layout.size,
                                       team->index, status);
}

/* Begins the round trip that tests a new team. Each member contributes its own number times the
 * carrier's. So a missing contribution shows in every sum, and a sum that lands in the wrong place
 * shows too. All the values are exact in float32. */
static bool begin_test(struct team *team, uint64_t now_ms, struct status *status)
{
    begin_pass(team, TEAM_TESTING_REDUCE);
    team->slice_bytes = TEST_ELEMENTS * sizeof(float);
    for (uint32_t carrier = 0; carrier < team->layout.size; carrier++) {
        float values[TEST_ELEMENTS];
        for (size_t i = 0; i < TEST_ELEMENTS; i++)
            values[i] = (float)((team->index + 1) * (carrier % 16 + 1));
        if (!device_copy(team->device, at_byte(&team->staging, carrier * sizeof values, DTYPE_F32),
                         (struct operand){values, DTYPE_F32, false}, TEST_ELEMENTS, status))
            return false;
    }
    return reduce_slice(team, now_ms, status);
}

/* Checks the sums that the round trip has brought back, and tells the lead that the team works. */
static bool finish_test(struct team *team, struct status *status)
{
    uint32_t size = team->layout.size;
    for (uint32_t carrier = 0; carrier < size; carrier++) {
        float values[TEST_ELEMENTS];
        uint32_t expected = size * (size + 1) / 2 * (carrier % 16 + 1);
        if (!device_copy(team->device, (struct operand){values, DTYPE_F32, false},
                         at_byte(&team->staging, carrier * sizeof values, DTYPE_F32), TEST_ELEMENTS,
                         status))
            return false;
        for (size_t i = 0; i < TEST_ELEMENTS; i++)
            if (values[i] != (float)expected)
                return fail(status, CODE_INTERNAL, "NCCL's round trip gave %g in place of %u",
                            (double)values[i], expected);
    }
    team->phase = TEAM_IDLE;
    Wire__TeamReport report = WIRE__TEAM_REPORT__INIT;
    report.team = team->id;
    frame_send(team->lead, (struct round_id){0}, &report.base, NULL);
    return true;
}

/* ---- Copying between the caller's memory and the staging buffer */

/* Adds a task that copies `count` elements of a range, from its element `first` on. A gradient goes
 * from the caller to `staged`, and weights go the other way. */
static void add_copy(struct team *team, const struct tensor_range *range, uint64_t first,
                     uint64_t count, struct operand staged)
{
    const struct exchange *exchange = team->exchange;
    uint32_t tensor = range->tensor;
    if (team->phase == TEAM_REDUCING) {
        /* A task with no source writes zeros, which stand for a gradient that this member lacks. */
        struct task *task = batch_add(exchange->batch, count);
        if (bits_has(team->own, tensor)) {
            struct operand gradient = exchange_range(exchange, range, exchange->gradients[tensor]);
            batch_source(exchange->batch, operand_at(gradient, first));
            task->nonfinite = &team->nonfinite;
            task->headroom_bits = weight_headroom_bits(team->weights.own);
            if (team->weights.pushed.value > 0)
                task->scale = team->weights.own / team->weights.pushed.value;
        }
        batch_sink(exchange->batch, staged);
    } else if (exchange->weights[tensor]) {
        struct operand weights = exchange_range(exchange, range, exchange->weights[tensor]);
        batch_add(exchange->batch, count);
        batch_source(exchange->batch, staged);
        batch_sink(exchange->batch, operand_at(weights, first));
    }
}

/* Copies the current slice's gradients into the staging buffer, or its weights out of there. */
static void copy_slice(struct team *team)
{
    const struct reduce_layout *layout = &team->layout;
    uint64_t slice_start = team->slice_offset;
    uint64_t slice_end = slice_start + team->slice_bytes;
    batch_begin(team->exchange->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (uint32_t carrier = 0; carrier < layout->size; carrier++) {
        size_t i = team->cursors[carrier];
        for (; i < layout->first_entries[carrier + 1]; i++) {
            const struct segment_entry *entry = &layout->entries[i];
            uint64_t entry_end = entry->offset + entry->bytes;
            uint64_t from = entry->offset > slice_start ? entry->offset : slice_start;
            uint64_t to = entry_end < slice_end ? entry_end : slice_end;
            if (from < to) {
                size_t element_bytes = dtype_bytes(entry->dtype);
                uint64_t staged_at = carrier * team->slice_bytes + from - slice_start;
                add_copy(team, entry->range, (from - entry->offset) / element_bytes,
                         (to - from) / element_bytes,
                         at_byte(&team->staging, staged_at, entry->dtype));
            }
            if (entry_end > slice_end)
                break; /* The next slice goes on with this entry. */
        }
        team->cursors[carrier] = i;
    }
    batch_end(team->exchange->batch);
}

/* Moves on to the next slice. Returns false if there is none. */
static bool advance_slice(struct team *team)
{
    team->slice_offset += team->slice_bytes;
    team->slice_bytes = next_slice_bytes(team, team->layout.segment_bytes - team->slice_offset);
    return team->slice_bytes > 0;
}

/* ---- The reduce-scatter */

bool team_reduce(struct team *team, const uint8_t *present, const uint8_t *own,
                 struct team_weights weights, struct status *status)
{
    reduce_layout_arrange(&team->layout, present, DTYPE_F32);
    team->present = present;
    team->own = own;
    team->weights = weights;
    team->nonfinite = false;
    begin_pass(team, TEAM_REDUCING);
    return reserve_buffers(team, team->layout.segment_bytes, status);
}

static bool continue_reduce(struct team *team, uint64_t now_ms, struct status *status)
{
    if (!advance_slice(team)) {
        team->phase = TEAM_IDLE;
        return true;
    }
    copy_slice(team);
    return reduce_slice(team, now_ms, status);
}

/* ---- The all-gather */

void team_prepare_for_weights(struct team *team)
{
    /* No weight is wider than its float32 sum, so the buffers are large enough already. */
    reduce_layout_arrange(&team->layout, team->present, team->exchange->dtypes.weight);
}

void team_all_gather(struct team *team)
{
    begin_pass(team, TEAM_ALL_GATHERING);
}

/* Returns the word that a member contributes after the current all-gather.
 *
 * A member that aborts passes garbage on to its neighbours, whose calls then succeed. But it
 * launches nothing afterwards, so a fresh word from each member proves that the calls before were
 * whole. A reduce-scatter needs no such proof, because a member that aborted it never pushes, and
 * so the attempt is never decided. */
static uint64_t check_word(const struct team *team, uint32_t member)
{
    return (team->id << 44 ^ team->all_gather_count << 10 ^ member) * UINT64_C(0x9e3779b97f4a7c15);
}

static bool continue_all_gather(struct team *team, uint64_t now_ms, struct status *status)
{
    if (team->slice_bytes > 0)
        copy_slice(team);
    if (advance_slice(team))
        return gather_slice(team, now_ms, status);

    team->all_gather_count++;
    uint64_t word = check_word(team, team->index);
    begin_pass(team, TEAM_VERIFYING);
    team->slice_bytes = sizeof word;
    if (!device_copy(team->device, at_byte(&team->segment, 0, DTYPE_I64),
                     (struct operand){&word, DTYPE_I64, false}, 1, status))
        return false;
    return gather_slice(team, now_ms, status);
}

static bool verify_check_words(struct team *team, struct status *status)
{
    uint64_t words[MAX_TRAINERS];
    if (!device_copy(team->device, (struct operand){words, DTYPE_I64, false},
                     at_byte(&team->staging, 0, DTYPE_I64), team->layout.size, status))
        return false;
    for (uint32_t member = 0; member < team->layout.size; member++)
        if (words[member] != check_word(team, member))
            return fail(status, CODE_ABORTED, "a teammate gave up while the weights were gathered");
    team->phase = TEAM_IDLE;
    return true;
}

/* ---- The poll */

bool team_poll(struct team *team, uint64_t now_ms, bool *active, struct status *status)
{
    if (team->phase == TEAM_RENDEZVOUSING || team->phase == TEAM_IDLE || team->phase == TEAM_BROKEN)
        return true;
    *active = true;
    enum device_progress progress = poll_call(team, status);
    if (progress == DEVICE_WORKING && now_ms >= team->deadline_ms)
        return fail(status, CODE_DEADLINE, "NCCL did not finish within %d s",
                    NCCL_TIMEOUT_MS / 1000);
    if (progress != DEVICE_REACHED)
        return progress == DEVICE_WORKING;

    switch (team->phase) {
    case TEAM_NEW:
        return send_rendezvous(team, status);
    case TEAM_FORMING:
        return begin_test(team, now_ms, status);
    case TEAM_TESTING_REDUCE:
        team->phase = TEAM_TESTING_ALL_GATHER;
        return gather_slice(team, now_ms, status);
    case TEAM_TESTING_ALL_GATHER:
        return finish_test(team, status);
    case TEAM_REDUCING:
        return continue_reduce(team, now_ms, status);
    case TEAM_ALL_GATHERING:
        return continue_all_gather(team, now_ms, status);
    case TEAM_VERIFYING:
        return verify_check_words(team, status);
    case TEAM_RENDEZVOUSING:
    case TEAM_IDLE:
    case TEAM_BROKEN:
        break;
    }
    return true;
}
