/* Trainers and readers, which use their cores as libstepwell does. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/huddle.h"
#include "tests/fuzz/stage.h"

enum {
    TENSORS = 3,
    TIMEOUT_MS = 20000,
};

/* Each array is an allocation of its own, so that a write past its end is caught. */
enum array {
    WEIGHTS,
    GRADIENTS,
    MEANS,
    MASTERS, /* these two are what it loads from, and consolidates into */
    MOMENTS,
    ARRAYS,
};

static const struct {
    const char *name;
    enum dtype dtype;
    uint64_t elements;
} MODEL[TENSORS] = {{"wide", DTYPE_F32, 2050}, {"narrow", DTYPE_BF16, 6}, {"count", DTYPE_I64, 1}};

struct actor {
    const char *job;
    struct optimizer_spec spec;
    struct trainer *trainer;
    struct query *query;
    bool frozen;
    bool leaving;
    void *arrays[ARRAYS][TENSORS];
    void *lists[3][TENSORS]; /* for a reading, which clears the entries that the job lacks */
    void *means[TENSORS];    /* likewise, for a reduce */
    uint64_t step_count;
    uint64_t steps[TENSORS];
};

static struct actor actors[STAGE_ACTORS];

/* ---- Joining */

static void declare(struct actor *actor, const char *rule)
{
    struct status status;
    actor->spec.rule = rule_find(rule, &status);
    ensure(optimizer_spec_set_option(&actor->spec, 0, "lr", 0.5, &status));
    for (size_t i = 0; i < TENSORS; i++) {
        Wire__Tensor tensor = WIRE__TENSOR__INIT;
        tensor.name = MODEL[i].name;
        tensor.dtype = (Wire__Dtype)MODEL[i].dtype;
        tensor.shape = (uint64_t *)&MODEL[i].elements;
        tensor.n_shape = 1;
        tensor.aliases = (const char *[]){"tied"};
        tensor.n_aliases = i == 0;
        tensor.buffer = MODEL[i].dtype == DTYPE_I64;
        ensure(optimizer_spec_add_tensor(&actor->spec, &tensor, tensor.buffer ? GROUP_NONE : 0,
                                         &status));
        for (enum array array = 0; array < ARRAYS; array++) {
            enum dtype dtype = tensor_dtype(&tensor, array < MASTERS ? DTYPE_NONE : DTYPE_F32);
            if (array == WEIGHTS || array == MASTERS || !tensor.buffer)
                actor->arrays[array][i] = calloc(MODEL[i].elements, dtype_bytes(dtype));
        }
    }
}

static struct arrays arrays_of(const struct actor *actor)
{
    return (struct arrays){.weights = actor->arrays[WEIGHTS],
                           .gradients = (const void *const *)actor->arrays[GRADIENTS]};
}

void actor_join(size_t index, const char *job, uint32_t rank, uint8_t setting)
{
    struct actor *actor = &actors[index];
    actor_do(index, DEED_DIE, 0);
    actor->job = job;
    declare(actor, setting & 8 ? "nadam" : "rmsprop");
    struct trainer_setup setup = {.job = job,
                                  .address = "s:1",
                                  .process = "actor",
                                  .token = stage.now_ms * STAGE_ACTORS + index,
                                  .rank = rank,
                                  .world_size = 1 + (setting & 3U) % 3,
                                  .min_trainers = setting >> 2 & 1,
                                  .resume = !(setting & 128),
                                  .timeout_ms = TIMEOUT_MS,
                                  .dtypes.gradient = setting & 64 ? DTYPE_F16 : DTYPE_NONE,
                                  .spec = &actor->spec,
                                  .device = stage.device,
                                  .dialler = {stage_dial, NULL},
                                  .pass_fd = setting & 16 ? stage_hand_over : NULL,
                                  .collective = setting & 32 ? huddle_collective(index) : NULL,
                                  .place = setting & 32 ? "here" : NULL};
    struct arrays arrays = arrays_of(actor);
    struct status status;
    if (rank < setup.world_size)
        actor->trainer = trainer_join(&setup, &arrays, stage.now_ms, &status);
}

static void die(struct actor *actor)
{
    query_free(actor->query);
    trainer_free(actor->trainer);
    optimizer_spec_free(&actor->spec);
    for (size_t i = 0; i < TENSORS; i++)
        for (enum array array = 0; array < ARRAYS; array++)
            free(actor->arrays[array][i]);
    *actor = (struct actor){0};
}

/* ---- Calls */

/* The moments' values do not matter, so they share their memory. */
static struct state_buffers state_buffers_of(struct actor *actor, bool moments)
{
    static float scalars[TENSORS];
    const struct rule *rule = actor->spec.rule;
    struct state_buffers state_buffers = {.step_count = &actor->step_count,
                                          .steps = actor->steps,
                                          .weights = actor->arrays[MASTERS],
                                          .moment_count = moments ? 2 : 0,
                                          .scalars = rule->scalar ? scalars : NULL};
    memset(scalars, 0, sizeof scalars);
    for (size_t i = 0; i < state_buffers.moment_count; i++) {
        state_buffers.moments[i].name = rule->moments[i];
        state_buffers.moments[i].arrays = actor->arrays[MOMENTS];
    }
    return state_buffers;
}

static void inquire(struct actor *actor, enum deed deed, uint8_t manner)
{
    struct query_setup setup = {.job = actor->job,
                                .address = "s:1",
                                .timeout_ms = TIMEOUT_MS,
                                .dialler = {stage_dial, NULL},
                                .pass_fd = manner & 1 ? stage_hand_over : NULL};
    if (deed == DEED_SAVE || manner & 8)
        setup.activity = trainer_activity(actor->trainer);
    struct reading_setup reading = {&actor->spec.model, manner >> 4, .device = stage.device};
    if (manner & 4) {
        reading.weights = actor->arrays[WEIGHTS];
    } else {
        reading.state_buffers = state_buffers_of(actor, !(manner & 2));
        reading.state_buffers.weights =
            memcpy(actor->lists[0], actor->arrays[MASTERS], sizeof *actor->lists);
        for (size_t i = 0; i < 2; i++)
            reading.state_buffers.moments[i].arrays =
                memcpy(actor->lists[1 + i], actor->arrays[MOMENTS], sizeof *actor->lists);
    }
    struct status status;
    actor->query = deed == DEED_READ ? query_read(&setup, &reading, stage.now_ms, &status)
                                     : query_save(&setup, NULL, stage.now_ms, &status);
}

static void set_progress(struct actor *actor, uint8_t manner)
{
    Wire__Metric metric = WIRE__METRIC__INIT;
    metric.name = "loss";
    metric.value = manner;
    Wire__Progress progress = WIRE__PROGRESS__INIT;
    progress.n_metrics = 1;
    progress.metrics = (Wire__Metric *[]){&metric};
    progress.extra = (ProtobufCBinaryData){1, &manner};
    struct status status;
    ensure(trainer_set_progress(actor->trainer, &progress, &status));
}

static void offer(struct actor *actor, size_t first)
{
    for (size_t i = TENSORS; i-- > first;) {
        const void *gradient = actor->arrays[GRADIENTS][i];
        trainer_offer(actor->trainer, i, gradient ? gradient : actor->arrays[WEIGHTS][i],
                      stage.now_ms);
    }
    while (trainer_poll_quietly(actor->trainer, stage.now_ms))
        continue;
}

static void reduce(struct actor *actor, const struct arrays *arrays)
{
    for (size_t i = 0; i < TENSORS; i++)
        actor->means[i] = !arrays->selected || arrays->selected[i] ? actor->arrays[MEANS][i] : NULL;
    struct status status;
    trainer_reduce(actor->trainer, arrays, actor->means, stage.now_ms, &status);
}

static void compare(struct actor *actor, const struct arrays *arrays, uint8_t manner)
{
    uint8_t value = manner & 2 ? (uint8_t)(actor - actors) : 0;
    Wire__ComparedValue claim = WIRE__COMPARED_VALUE__INIT;
    claim.topic = 1 + (manner & 1U);
    claim.value = (ProtobufCBinaryData){1, &value};
    claim.objection = manner & 4 ? "it objects" : "";
    struct status status;
    ensure(trainer_compare(actor->trainer, arrays, &claim, stage.now_ms, &status));
}

static void store(struct actor *actor, const struct arrays *arrays, uint8_t manner)
{
    const bool dropped[TENSORS] = {false, manner & 64, manner & 128};
    struct store_request request = {manner & 1, manner & 2, dropped};
    struct status status;
    ensure(trainer_store(actor->trainer, arrays, &request, stage.now_ms, &status));
}

/* With bit 2 of `manner`, bits 3 to 5 select the tensors. */
static void train(struct actor *actor, enum deed deed, uint8_t manner)
{
    static const double norm_types[] = {2, 1, INFINITY};
    struct trainer *trainer = actor->trainer;
    struct arrays arrays = arrays_of(actor);
    const bool selected[TENSORS] = {manner & 8, manner & 16, manner & 32};
    arrays.selected = manner & 4 ? selected : NULL;
    arrays.overflowed = manner >> 4 == 13;
    struct state_buffers state_buffers = state_buffers_of(actor, !(manner & 2));
    struct status status;
    *(float *)actor->arrays[GRADIENTS][0] = manner >= 224 ? INFINITY : 1;
    if (deed == DEED_STEP)
        trainer_step(trainer, &arrays, stage.now_ms, &status);
    else if (deed == DEED_CLIP)
        trainer_clip(trainer, &arrays, manner & 64 ? INFINITY : 0.5, norm_types[manner % 3],
                     stage.now_ms, &status);
    else if (deed == DEED_ASSIGN)
        trainer_assign(trainer, &arrays, stage.now_ms, &status);
    else if (deed == DEED_LOAD)
        trainer_load(trainer, &arrays, &state_buffers, stage.now_ms, &status);
    else if (deed == DEED_SIT_OUT)
        trainer_sit_out(trainer, &arrays, stage.now_ms, &status);
    else if (deed == DEED_SCALE)
        trainer_scale(trainer, &arrays, manner % 4 < 3 ? manner % 4 / 4.0 : NAN, &status);
    else if (deed == DEED_REDUCE)
        reduce(actor, &arrays);
    else if (deed == DEED_COMPARE)
        compare(actor, &arrays, manner);
    else if (deed == DEED_STORE)
        store(actor, &arrays, manner);
    else if (deed == DEED_OFFER)
        offer(actor, manner % TENSORS);
    else if (deed == DEED_DISCARD)
        trainer_discard(trainer);
    else
        set_progress(actor, manner);
}

void actor_do(size_t index, enum deed deed, uint8_t manner)
{
    struct actor *actor = &actors[index];
    if (deed == DEED_DIE)
        die(actor);
    if (!actor->trainer || actor->leaving)
        return;
    if (deed == DEED_FREEZE) {
        actor->frozen = !actor->frozen;
    } else if (deed == DEED_LEAVE) {
        trainer_leave(actor->trainer, NULL);
        actor->leaving = true;
    } else if (deed == DEED_READ || deed == DEED_SAVE) {
        if (!actor->query)
            inquire(actor, deed, manner);
    } else if (!trainer_is_busy(actor->trainer) && !trainer_failure(actor->trainer)) {
        train(actor, deed, manner);
    }
}

bool actors_poll(void)
{
    bool active = false;
    for (struct actor *actor = actors; actor < actors + STAGE_ACTORS; actor++) {
        if (!actor->trainer || actor->frozen)
            continue;
        /* A trainer spins while it waits for a collective. */
        active |= trainer_poll(actor->trainer, stage.now_ms) &&
                  !huddle_is_waiting((size_t)(actor - actors));
        active |= actor->query && query_poll(actor->query, stage.now_ms);
        if (actor->query && actor->query->over) {
            query_free(actor->query);
            actor->query = NULL;
        }
    }
    return active;
}

const struct trainer *actor_trainer(size_t index)
{
    return actors[index].trainer;
}
