#include "client/core/team.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/bits.h"

enum {
    /* NCCL is near its peak at this size, and it is little beside a model. */
    MAX_WINDOW_BYTES = 64 << 20,
    SEGMENT_UNIT_BYTES = 4096,
    /* The lead says when all are present, so this covers only NCCL and the work ahead of it on the
     * members' streams. A death is learnt from the lead, and far sooner. */
    TIMEOUT_MS = 120000,
    CHECK_ELEMENTS = 32,
};

/* Each call to NCCL is seen through before anything else is queued. Work that queued behind a call
 * which never ends could block this thread, and only this thread can abort that call. */
enum call {
    CALL_NONE,
    CALL_QUEUEING,
    CALL_RUNNING,
};

struct area {
    void *memory;
    uint64_t bytes;
};

struct team {
    uint64_t id;
    uint32_t index;
    enum team_phase phase;
    const struct exchange *exchange;
    struct device *device;
    struct collective *collective;
    struct link *lead;
    struct reduce_layout reduce_layout;

    struct area line;
    struct area window;           /* a segment of each member's line */
    uint64_t start;               /* of the next segment in the lines, in bytes */
    uint64_t segment_bytes;       /* of the last call; 0 before the first */
    size_t cursors[MAX_TRAINERS]; /* by carrier: its first load that is not yet done with */
    uint64_t spreads;
    const uint8_t *present;
    const uint8_t *own;
    bool nonfinite;
    bool gathered; /* the round trip has made its second call */

    enum call call;
    uint64_t mark;
    uint64_t deadline_ms;
};

struct team *team_new(const struct team_setup *setup, struct status *status)
{
    struct team *team = calloc(1, sizeof *team);
    if (!team) {
        status_set_memory(status);
        return NULL;
    }
    team->id = setup->id;
    team->index = setup->reduce_layout.index;
    team->exchange = setup->reduce_layout.exchange;
    team->device = team->exchange->batch->device;
    team->collective = setup->collective;
    team->lead = setup->lead;
    if (reduce_layout_make(&team->reduce_layout, &setup->reduce_layout, status))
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

static void release(struct team *team, struct area *area)
{
    if (area->memory)
        team->device->ops->release(team->device, area->memory, area->bytes);
    *area = (struct area){0};
}

void team_free(struct team *team)
{
    if (!team)
        return;
    team_break(team);
    struct status ignored;
    device_wait(team->device, team->device->ops->mark(team->device), &ignored);
    release(team, &team->line);
    release(team, &team->window);
    reduce_layout_free(&team->reduce_layout);
    free(team);
}

enum team_phase team_phase(const struct team *team)
{
    return team->phase;
}

const uint8_t *team_carried(const struct team *team, uint32_t shard)
{
    return team->reduce_layout.shards[shard].carried;
}

static struct operand at_byte(const struct area *area, uint64_t offset, enum dtype dtype)
{
    return (struct operand){(char *)area->memory + offset, dtype, true};
}

struct operand team_range(const struct team *team, uint32_t shard, const struct tensor_range *range)
{
    const struct load *load = reduce_layout_find(&team->reduce_layout, shard, range);
    return at_byte(&team->line, load->offset, load->dtype);
}

bool team_met_nonfinite(const struct team *team)
{
    return team->nonfinite;
}

/* ---- Beginning */

static bool reserve(struct team *team, struct area *area, uint64_t bytes, struct status *status)
{
    if (bytes <= area->bytes)
        return true;
    release(team, area);
    area->memory = team->device->ops->allocate(team->device, bytes, status);
    area->bytes = area->memory ? bytes : 0;
    return area->memory != NULL;
}

/* The size of the segment at `start` in lines of `bytes`. */
static uint64_t segment_at(const struct team *team, uint64_t start, uint64_t bytes)
{
    uint64_t slice_bytes = team->device->slice_elements * sizeof(float);
    uint64_t window_bytes = slice_bytes < MAX_WINDOW_BYTES ? slice_bytes : MAX_WINDOW_BYTES;
    uint64_t units = window_bytes / SEGMENT_UNIT_BYTES / team->reduce_layout.size;
    uint64_t most = (units > 0 ? units : 1) * SEGMENT_UNIT_BYTES;
    return bytes - start < most ? bytes - start : most;
}

static bool make_room(struct team *team, uint64_t line_bytes, struct status *status)
{
    return reserve(team, &team->line, line_bytes, status) &&
           reserve(team, &team->window, team->reduce_layout.size * segment_at(team, 0, line_bytes),
                   status);
}

static void enter(struct team *team, enum team_phase phase)
{
    team->phase = phase;
    team->start = 0;
    team->segment_bytes = 0;
    memcpy(team->cursors, team->reduce_layout.starts,
           team->reduce_layout.size * sizeof *team->cursors);
}

bool team_reduce(struct team *team, const uint8_t *present, const uint8_t *own,
                 struct status *status)
{
    reduce_layout_arrange(&team->reduce_layout, present, DTYPE_F32);
    team->present = present;
    team->own = own;
    team->nonfinite = false;
    enter(team, TEAM_REDUCING);
    return make_room(team, team->reduce_layout.longest, status);
}

/* No weight is wider than its sum, so there is room. */
void team_expect(struct team *team)
{
    reduce_layout_arrange(&team->reduce_layout, team->present, team->exchange->dtypes.weight);
}

void team_all_gather(struct team *team)
{
    enter(team, TEAM_ALL_GATHERING);
}

/* ---- Calls to NCCL */

static bool await(struct team *team, bool began, uint64_t now_ms)
{
    team->call = CALL_QUEUEING;
    team->deadline_ms = now_ms + TIMEOUT_MS;
    return began;
}

static bool reduce_segment(struct team *team, uint64_t now_ms, struct status *status)
{
    return await(team,
                 team->collective->ops->reduce_scatter(
                     team->collective, team->window.memory,
                     at_byte(&team->line, team->start, DTYPE_F32).data,
                     team->segment_bytes / sizeof(float), team->exchange->stream, status),
                 now_ms);
}

static bool gather_segment(struct team *team, uint64_t now_ms, struct status *status)
{
    return await(team,
                 team->collective->ops->all_gather(
                     team->collective, at_byte(&team->line, team->start, DTYPE_U8).data,
                     team->window.memory, team->segment_bytes, team->exchange->stream, status),
                 now_ms);
}

static enum device_progress follow_call(struct team *team, struct status *status)
{
    struct device *device = team->device;
    /* NCCL is asked last, so that it can own up to an error in work that has completed. */
    enum device_progress running = team->call == CALL_RUNNING
                                       ? device->ops->progress(device, team->mark, false, status)
                                       : DEVICE_WORKING;
    if (running == DEVICE_BROKEN)
        return running;
    enum device_progress queued = team->collective->ops->progress(team->collective, status);
    if (queued != DEVICE_REACHED)
        return queued;
    if (team->call == CALL_QUEUEING)
        team->mark = device->ops->mark(device);
    team->call = running == DEVICE_REACHED ? CALL_NONE : CALL_RUNNING;
    return running;
}

/* ---- Forming */

static bool send_rendezvous(struct team *team, struct status *status)
{
    struct rendezvous rendezvous = {{0}};
    if (team->index == 0 && !team->collective->ops->invite(team->collective, &rendezvous, status))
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
    return make_room(team, CHECK_ELEMENTS * sizeof(float), status) &&
           await(team,
                 team->collective->ops->form(team->collective, &rendezvous,
                                             team->reduce_layout.size, team->index, status),
                 now_ms);
}

/* The round trip. Each member gives its own number times the carrier's, so every part shows in
 * every sum, and a sum in the wrong place shows too. All are exact in float32. */
static bool begin_check(struct team *team, uint64_t now_ms, struct status *status)
{
    enter(team, TEAM_CHECKING);
    team->segment_bytes = CHECK_ELEMENTS * sizeof(float);
    for (uint32_t carrier = 0; carrier < team->reduce_layout.size; carrier++) {
        float values[CHECK_ELEMENTS];
        for (size_t i = 0; i < CHECK_ELEMENTS; i++)
            values[i] = (float)((team->index + 1) * (carrier % 16 + 1));
        if (!device_copy(team->device, at_byte(&team->window, carrier * sizeof values, DTYPE_F32),
                         (struct operand){values, DTYPE_F32, false}, CHECK_ELEMENTS, status))
            return false;
    }
    return reduce_segment(team, now_ms, status);
}

static bool end_check(struct team *team, struct status *status)
{
    uint32_t size = team->reduce_layout.size;
    for (uint32_t carrier = 0; carrier < size; carrier++) {
        float values[CHECK_ELEMENTS];
        uint32_t expected = size * (size + 1) / 2 * (carrier % 16 + 1);
        if (!device_copy(team->device, (struct operand){values, DTYPE_F32, false},
                         at_byte(&team->window, carrier * sizeof values, DTYPE_F32), CHECK_ELEMENTS,
                         status))
            return false;
        for (size_t i = 0; i < CHECK_ELEMENTS; i++)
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

static bool continue_check(struct team *team, uint64_t now_ms, struct status *status)
{
    if (team->gathered)
        return end_check(team, status);
    team->gathered = true;
    return gather_segment(team, now_ms, status);
}

/* ---- Reducing and spreading */

/* Adds a task for the part of a load that lies in the window, whose place there is `slot`. */
static void move_part(struct team *team, const struct load *load, uint64_t first, uint64_t count,
                      struct operand slot)
{
    const struct exchange *exchange = team->exchange;
    uint32_t tensor = load->range->tensor;
    if (team->phase == TEAM_REDUCING) {
        struct task *task = batch_add(exchange->batch, count);
        if (bits_has(team->own, tensor)) {
            struct operand gradient =
                exchange_range(exchange, load->range, exchange->gradients[tensor]);
            batch_source(exchange->batch, operand_at(gradient, first));
            task->nonfinite = &team->nonfinite;
        }
        batch_sink(exchange->batch, slot);
    } else if (exchange->weights[tensor]) {
        batch_add(exchange->batch, count);
        batch_source(exchange->batch, slot);
        batch_sink(
            exchange->batch,
            operand_at(exchange_range(exchange, load->range, exchange->weights[tensor]), first));
    }
}

/* Moves the gradients into the window, or the weights out of it. */
static void move_window(struct team *team)
{
    const struct reduce_layout *reduce_layout = &team->reduce_layout;
    uint64_t end = team->start + team->segment_bytes;
    batch_begin(team->exchange->batch, (struct operation){.kind = OPERATION_COMBINE});
    for (uint32_t carrier = 0; carrier < reduce_layout->size; carrier++) {
        for (size_t *i = &team->cursors[carrier]; *i < reduce_layout->starts[carrier + 1]; ++*i) {
            const struct load *load = &reduce_layout->loads[*i];
            uint64_t from = load->offset > team->start ? load->offset : team->start;
            uint64_t to = load->offset + load->bytes < end ? load->offset + load->bytes : end;
            uint64_t place = carrier * team->segment_bytes + from - team->start;
            size_t each = dtype_bytes(load->dtype);
            if (from < to)
                move_part(team, load, (from - load->offset) / each, (to - from) / each,
                          at_byte(&team->window, place, load->dtype));
            if (load->offset + load->bytes > end)
                break;
        }
    }
    batch_end(team->exchange->batch);
}

/* A member that aborts passes garbage on to its neighbours, whose calls then succeed. It launches
 * nothing afterwards, so a fresh word from each member proves the calls before it whole. A reduce
 * needs no such proof: the member that aborted it never pushes, so the attempt is never decided. */
static uint64_t seal_of(const struct team *team, uint32_t member)
{
    return (team->id << 44 ^ team->spreads << 10 ^ member) * UINT64_C(0x9e3779b97f4a7c15);
}

static bool begin_seal(struct team *team, uint64_t now_ms, struct status *status)
{
    team->spreads++;
    uint64_t seal = seal_of(team, team->index);
    enter(team, TEAM_SEALING);
    team->segment_bytes = sizeof seal;
    return device_copy(team->device, at_byte(&team->line, 0, DTYPE_I64),
                       (struct operand){&seal, DTYPE_I64, false}, 1, status) &&
           gather_segment(team, now_ms, status);
}

static bool end_seal(struct team *team, struct status *status)
{
    uint64_t seals[MAX_TRAINERS];
    if (!device_copy(team->device, (struct operand){seals, DTYPE_I64, false},
                     at_byte(&team->window, 0, DTYPE_I64), team->reduce_layout.size, status))
        return false;
    for (uint32_t member = 0; member < team->reduce_layout.size; member++)
        if (seals[member] != seal_of(team, member))
            return fail(status, CODE_ABORTED, "a teammate gave up while the weights were spread");
    team->phase = TEAM_IDLE;
    return true;
}

static bool next_segment(struct team *team, uint64_t now_ms, struct status *status)
{
    bool all_gathering = team->phase == TEAM_ALL_GATHERING;
    if (all_gathering && team->segment_bytes > 0)
        move_window(team);
    team->start += team->segment_bytes;
    team->segment_bytes = segment_at(team, team->start, team->reduce_layout.longest);
    if (all_gathering)
        return team->segment_bytes > 0 ? gather_segment(team, now_ms, status)
                                       : begin_seal(team, now_ms, status);
    if (team->segment_bytes == 0) {
        team->phase = TEAM_IDLE;
        return true;
    }
    move_window(team);
    return reduce_segment(team, now_ms, status);
}

bool team_poll(struct team *team, uint64_t now_ms, bool *active, struct status *status)
{
    if (team->phase == TEAM_RENDEZVOUSING || team->phase == TEAM_IDLE || team->phase == TEAM_BROKEN)
        return true;
    *active = true;
    enum device_progress progress = team->call ? follow_call(team, status) : DEVICE_REACHED;
    if (progress == DEVICE_WORKING && now_ms >= team->deadline_ms)
        return fail(status, CODE_DEADLINE, "NCCL did not finish within %d s", TIMEOUT_MS / 1000);
    if (progress != DEVICE_REACHED)
        return progress == DEVICE_WORKING;
    switch (team->phase) {
    case TEAM_NEW:
        return send_rendezvous(team, status);
    case TEAM_FORMING:
        return begin_check(team, now_ms, status);
    case TEAM_CHECKING:
        return continue_check(team, now_ms, status);
    case TEAM_SEALING:
        return end_seal(team, status);
    default:
        return next_segment(team, now_ms, status);
    }
}
