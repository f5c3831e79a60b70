#include "client/core/trainer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/core/control.h"
#include "common/address.h"
#include "common/bits.h"
#include "common/text.h"

enum {
    MAX_HEARTBEAT_PERIOD_MS = 1000,
    FIRST_WARNING_MS = 30000,
    /* When a shard hangs up, the lead usually knows why. This is its time to say. */
    EXPLANATION_MS = 1000,
};

enum phase {
    PHASE_IDLE,
    PHASE_JOINING,    /* waiting for Welcome */
    PHASE_ATTACHING,  /* to every shard */
    PHASE_ASKING,     /* pushing, and waiting for the decision */
    PHASE_COLLECTING, /* the weights */
    PHASE_OVER,
};

struct trainer {
    struct trainer_setup setup;
    enum phase phase;
    struct status failure;
    struct outcome outcome;
    struct control control;
    struct message *welcome;
    struct depot depot;
    struct route *routes;
    uint32_t route_count;
    uint64_t route_lost_ms;

    /* The call in hand. */
    Wire__Goal goal;
    uint64_t began_ms;
    uint64_t warn_after_ms;
    bool asked; /* Ready has been sent for the round pushed to */

    /* The step in hand, which may span several calls. */
    struct stamp pushed;
    bool discarded; /* what was pushed must not be used, so another attempt is awaited */
    uint8_t *present;
    uint8_t *changed;
    Wire__Clip clips[MAX_CLIPS];
    size_t clip_count;
    uint32_t skips_in_a_row;

    struct batch batch;
};

static const struct model *model_of(const struct trainer *trainer)
{
    return &trainer->setup.recipe->model;
}

static bool is_trained(const struct trainer *trainer, size_t tensor)
{
    return trainer->setup.recipe->tensor_groups[tensor] != GROUP_NONE;
}

/* ---- Ending */

static void free_routes(struct trainer *trainer)
{
    struct status ignored;
    device_wait(trainer->setup.device, trainer->setup.device->ops->mark(trainer->setup.device),
                &ignored);
    for (; trainer->route_count > 0; trainer->route_count--)
        route_free(&trainer->routes[trainer->route_count - 1]);
    region_free(trainer->depot.region);
    trainer->depot.region = NULL;
}

static void end(struct trainer *trainer, const char *reason)
{
    Wire__Leave leave = WIRE__LEAVE__INIT;
    leave.reason = reason;
    frame_send(trainer->control.link, trainer->control.open, &leave.base, NULL);
    free_routes(trainer);
    trainer->phase = PHASE_OVER;
}

void trainer_leave(struct trainer *trainer)
{
    if (trainer->phase == PHASE_OVER)
        return;
    status_set(&trainer->failure, CODE_ABORTED, "the trainer has left its job");
    end(trainer, trainer->phase == PHASE_IDLE ? "" : "it was interrupted");
}

bool trainer_is_gone(const struct trainer *trainer)
{
    bool heard = link_drained(trainer->control.link) || !trainer->control.heard_ms;
    return heard && atomic_load(&trainer->depot.loan->holders) == 1;
}

void trainer_free(struct trainer *trainer)
{
    if (!trainer)
        return;
    free_routes(trainer);
    link_close(trainer->control.link, NULL);
    message_free(trainer->welcome);
    if (trainer->depot.loan)
        loan_drop(trainer->depot.loan);
    free(trainer->depot.weights);
    free(trainer->depot.gradients);
    free(trainer->present);
    free(trainer->changed);
    free(trainer->routes);
    free(trainer);
}

/* ---- Beginning calls */

static bool check_weights(const struct trainer *trainer, const struct arrays *arrays,
                          struct status *status)
{
    const struct model *model = model_of(trainer);
    for (size_t i = 0; i < model->count; i++)
        if (!arrays->weights[i] && model->tensors[i]->elements > 0 &&
            (is_trained(trainer, i) || model->tensors[i]->buffer))
            return fail(status, CODE_INVALID, "the weights of '%s' are NULL; point to them",
                        model->tensors[i]->name);
    return true;
}

static bool has_gradient(const struct trainer *trainer, const void *const *gradients, size_t tensor)
{
    return is_trained(trainer, tensor) && gradients[tensor];
}

/* A clip has pushed the gradients already, so the call that follows cannot bring others. */
static bool check_gradients(const struct trainer *trainer, const struct arrays *arrays,
                            struct status *status)
{
    const struct model *model = model_of(trainer);
    if (!arrays->gradients)
        return fail(status, CODE_INVALID,
                    "the list of gradients is NULL; give one for each tensor");
    for (size_t i = 0; trainer->clip_count > 0 && i < model->count; i++)
        if (!model->tensors[i]->buffer &&
            has_gradient(trainer, arrays->gradients, i) != bits_has(trainer->present, i))
            return fail(status, CODE_INVALID,
                        "'%s' has gained or lost its gradient since the clip; clip last, just "
                        "before the step",
                        model->tensors[i]->name);
    return true;
}

static void begin(struct trainer *trainer, Wire__Goal goal, const struct arrays *arrays,
                  uint64_t now_ms)
{
    size_t bytes = model_of(trainer)->count * sizeof(void *);
    memcpy(trainer->depot.weights, arrays->weights, bytes);
    if (goal != WIRE__GOAL__GOAL_ASSIGN)
        memcpy(trainer->depot.gradients, arrays->gradients, bytes);
    trainer->phase = PHASE_ASKING;
    trainer->goal = goal;
    trainer->asked = false;
    trainer->began_ms = now_ms;
    trainer->warn_after_ms = FIRST_WARNING_MS;
    trainer->control.waiting_for[0] = '\0';
}

bool trainer_clip(struct trainer *trainer, const struct arrays *arrays, double max_norm,
                  double norm_type, uint64_t now_ms, struct status *status)
{
    if (trainer->clip_count == MAX_CLIPS)
        return fail(status, CODE_INVALID,
                    "a step may be clipped at most %u times; make the step, or discard it",
                    MAX_CLIPS);
    if (!clip_check(max_norm, norm_type, status) || !check_weights(trainer, arrays, status) ||
        !check_gradients(trainer, arrays, status))
        return false;
    Wire__Clip *clip = &trainer->clips[trainer->clip_count++];
    *clip = (Wire__Clip)WIRE__CLIP__INIT;
    clip->max_norm = max_norm;
    clip->norm_type = norm_type;
    begin(trainer, WIRE__GOAL__GOAL_MEASURE, arrays, now_ms);
    return true;
}

bool trainer_step(struct trainer *trainer, const struct arrays *arrays, uint64_t now_ms,
                  struct status *status)
{
    if (!recipe_check(trainer->setup.recipe, status) || !check_weights(trainer, arrays, status) ||
        !check_gradients(trainer, arrays, status))
        return false;
    begin(trainer, WIRE__GOAL__GOAL_STEP, arrays, now_ms);
    return true;
}

static bool has_pushed(const struct trainer *trainer)
{
    return stamp_compare(trainer->pushed, trainer->control.open) == 0;
}

void trainer_discard(struct trainer *trainer)
{
    trainer->clip_count = 0;
    if (has_pushed(trainer) && !trainer->discarded) {
        trainer->discarded = true;
        frame_send(trainer->control.link, trainer->pushed,
                   &((Wire__Discard)WIRE__DISCARD__INIT).base, NULL);
    }
}

bool trainer_assign(struct trainer *trainer, const struct arrays *arrays, uint64_t now_ms,
                    struct status *status)
{
    if (!check_weights(trainer, arrays, status))
        return false;
    trainer_discard(trainer);
    begin(trainer, WIRE__GOAL__GOAL_ASSIGN, arrays, now_ms);
    return true;
}

/* ---- Joining */

static void send_join(struct trainer *trainer)
{
    const struct trainer_setup *setup = &trainer->setup;
    const struct model *model = model_of(trainer);
    for (size_t i = 0; i < model->count; i++)
        if (is_trained(trainer, i))
            bits_add(trainer->present, i);
    Wire__Join join = WIRE__JOIN__INIT;
    join.protocol = PROTOCOL_VERSION;
    join.job = setup->job;
    join.rank = setup->rank;
    join.world_size = setup->world_size;
    join.resume = setup->resume;
    join.process = setup->process;
    join.rule = setup->recipe->rule->name;
    join.tensors = model->tensors;
    join.n_tensors = model->count;
    join.trained = (ProtobufCBinaryData){bits_bytes(model->count), trainer->present};
    join.gradient_dtype = (Wire__Dtype)setup->dtypes.gradient;
    join.weight_dtype = (Wire__Dtype)setup->dtypes.weight;
    frame_send(trainer->control.link, (struct stamp){0}, &join.base, NULL);
}

static bool equip(struct trainer *trainer, struct status *status)
{
    const struct trainer_setup *setup = &trainer->setup;
    size_t count = model_of(trainer)->count;
    struct parcel *token = parcel_new(0);
    trainer->batch.device = setup->device;
    trainer->depot = (struct depot){.model = model_of(trainer),
                                    .dtypes = setup->dtypes,
                                    .hand_over = setup->hand_over,
                                    .batch = &trainer->batch,
                                    .weights = calloc(count, sizeof(void *)),
                                    .gradients = calloc(count, sizeof(void *)),
                                    .loan = token ? &token->loan : NULL};
    trainer->present = calloc(bits_bytes(count), 1);
    trainer->changed = calloc(bits_bytes(count), 1);
    trainer->control.address = setup->address;
    /* Each answer names who is late, so a short timeout needs several of them. */
    trainer->control.period_ms = setup->timeout_ms / 4 < MAX_HEARTBEAT_PERIOD_MS
                                     ? setup->timeout_ms / 4
                                     : MAX_HEARTBEAT_PERIOD_MS;
    trainer->control.link = setup->dial(setup->dial_context, setup->address, true);
    return (token && trainer->depot.weights && trainer->depot.gradients && trainer->present &&
            trainer->changed && trainer->control.link) ||
           fail_memory(status);
}

struct trainer *trainer_join(const struct trainer_setup *setup, const struct arrays *arrays,
                             uint64_t now_ms, struct status *status)
{
    struct trainer *trainer = calloc(1, sizeof *trainer);
    if (!trainer) {
        status_set_memory(status);
        return NULL;
    }
    trainer->setup = *setup;
    if (!model_check(model_of(trainer), status) || !recipe_check(setup->recipe, status) ||
        !check_weights(trainer, arrays, status) || !equip(trainer, status)) {
        trainer_free(trainer);
        return NULL;
    }
    begin(trainer, WIRE__GOAL__GOAL_ASSIGN, arrays, now_ms);
    trainer->phase = PHASE_JOINING;
    send_join(trainer);
    return trainer;
}

static bool hear_welcome(struct trainer *trainer, struct status *status)
{
    const struct trainer_setup *setup = &trainer->setup;
    trainer->welcome = link_take(trainer->control.link);
    const Wire__Frame *frame = message_frame(trainer->welcome);
    const Wire__Welcome *welcome = frame->welcome;
    if (!map_check(welcome->map, model_of(trainer), status))
        return false;
    if (welcome->n_addresses != welcome->map->shards)
        return fail_unexpected(status, frame, "without an address for each shard");
    trainer->routes = calloc(welcome->n_addresses, sizeof *trainer->routes);
    if (!trainer->routes)
        return fail_memory(status);
    for (uint32_t shard = 0; shard < welcome->n_addresses; shard++) {
        const char *address = shard == 0 ? setup->address : welcome->addresses[shard];
        if (!address_check(address, status))
            return false;
        struct route *route = &trainer->routes[trainer->route_count++];
        *route = (struct route){.shard = shard,
                                .address = address,
                                .depot = &trainer->depot,
                                .link = setup->dial(setup->dial_context, address, false)};
        if (!route_open(route, welcome, status))
            return false;
    }
    trainer->outcome.step_count = frame->step;
    trainer->phase = PHASE_ATTACHING;
    return true;
}

static void report_paths(struct trainer *trainer)
{
    Wire__Path *list[MAX_SHARDS];
    Wire__Paths paths = WIRE__PATHS__INIT;
    uint32_t shared = 0;
    const char *reason = "";
    for (paths.paths = list; paths.n_paths < trainer->route_count; paths.n_paths++) {
        Wire__Path *path = list[paths.n_paths] = &trainer->routes[paths.n_paths].path;
        shared += path->transport == WIRE__TRANSPORT__TRANSPORT_SHARED_MEMORY;
        reason = *reason ? reason : path->reason;
    }
    frame_send(trainer->control.link, trainer->control.open, &paths.base, NULL);
    if (shared == 0) {
        region_free(trainer->depot.region);
        trainer->depot.region = NULL;
    }
    log_line(&trainer->setup.log, LOG_INFO,
             "joined job '%s' at step %" PRIu64
             " as rank %u of %u; %u shards by shared memory, %u by gRPC%s%s",
             trainer->setup.job, trainer->outcome.step_count, trainer->setup.rank,
             trainer->setup.world_size, shared, trainer->route_count - shared, *reason ? ": " : "",
             reason);
}

static void collect(struct trainer *trainer, struct stamp stamp, const uint8_t *present)
{
    trainer->depot.stamp = stamp;
    trainer->depot.present = present;
    trainer->phase = PHASE_COLLECTING;
    for (uint32_t i = 0; i < trainer->route_count; i++)
        route_collect(&trainer->routes[i], !present);
}

static void finish_attaching(struct trainer *trainer)
{
    report_paths(trainer);
    if (message_frame(trainer->welcome)->welcome->empty)
        trainer->phase = PHASE_ASKING;
    else
        collect(trainer, trainer->control.open, NULL);
}

/* ---- A round */

static void push(struct trainer *trainer)
{
    const struct model *model = model_of(trainer);
    struct depot *depot = &trainer->depot;
    bool lowest = trainer->control.ranks[0] == trainer->setup.rank;
    trainer->pushed = depot->stamp = trainer->control.open;
    trainer->discarded = false;
    trainer->asked = false;
    depot->present = trainer->present;
    depot->assign = trainer->goal == WIRE__GOAL__GOAL_ASSIGN;
    memset(trainer->present, 0, bits_bytes(model->count));
    for (size_t i = 0; i < model->count; i++) {
        bool assigned = depot->assign || model->tensors[i]->buffer;
        if (assigned ? lowest && depot->weights[i] : has_gradient(trainer, depot->gradients, i))
            bits_add(trainer->present, i);
    }
    for (uint32_t i = 0; i < trainer->route_count; i++)
        route_push(&trainer->routes[i]);
}

static void ask(struct trainer *trainer)
{
    const struct recipe *recipe = trainer->setup.recipe;
    Wire__Clip *clips[MAX_CLIPS];
    Wire__Ready ready = WIRE__READY__INIT;
    ready.goal = trainer->goal;
    ready.present = (ProtobufCBinaryData){bits_bytes(recipe->model.count), trainer->present};
    for (ready.clips = clips; ready.n_clips < trainer->clip_count; ready.n_clips++)
        clips[ready.n_clips] = &trainer->clips[ready.n_clips];
    if (trainer->goal == WIRE__GOAL__GOAL_STEP) {
        ready.groups = recipe->groups;
        ready.n_groups = recipe->group_count;
        ready.tensor_groups = recipe->tensor_groups;
        ready.n_tensor_groups = recipe->model.count;
    }
    frame_send(trainer->control.link, trainer->pushed, &ready.base, NULL);
    trainer->asked = true;
}

static bool record_step(struct trainer *trainer, const Wire__Decision *decision,
                        struct status *status)
{
    struct outcome *outcome = &trainer->outcome;
    outcome->step_count++;
    outcome->applied = decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY;
    outcome->rank_count = trainer->control.rank_count;
    memcpy(outcome->ranks, trainer->control.ranks, outcome->rank_count * sizeof *outcome->ranks);
    trainer->skips_in_a_row = outcome->applied ? 0 : trainer->skips_in_a_row + 1;
    if (outcome->applied)
        return true;
    char cause[256];
    decision_explain_skip(decision, cause, sizeof cause);
    log_line(&trainer->setup.log, LOG_WARNING, "step %" PRIu64 " is skipped: %s",
             trainer->pushed.step, cause);
    if (trainer->skips_in_a_row < MAX_SKIPS_IN_A_ROW)
        return true;
    return fail(status, CODE_INVALID,
                "%u steps in a row were skipped, the last because %s; check the data and the loss, "
                "or lower the learning rate",
                MAX_SKIPS_IN_A_ROW, cause);
}

static bool hear_decision(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    if (!trainer->asked || stamp_compare(frame_stamp(frame), trainer->pushed) != 0 ||
        decision->present.len != bits_bytes(model_of(trainer)->count))
        return fail_unexpected(status, frame, "for another round");
    trainer->phase = PHASE_IDLE;
    if (trainer->goal == WIRE__GOAL__GOAL_MEASURE) {
        trainer->outcome.norm = decision->norm;
        return true;
    }
    trainer->clip_count = 0;
    trainer->control.open = stamp_after(trainer->pushed, trainer->goal);
    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY) {
        memcpy(trainer->changed, decision->present.data, decision->present.len);
        collect(trainer, trainer->pushed, trainer->changed);
    }
    return trainer->goal != WIRE__GOAL__GOAL_STEP || record_step(trainer, decision, status);
}

/* ---- Polling */

static bool hear_lead(struct trainer *trainer, struct status *status)
{
    const Wire__Frame *frame = link_peek(trainer->control.link);
    if (frame->body_case == WIRE__FRAME__BODY_WELCOME && trainer->phase == PHASE_JOINING)
        return hear_welcome(trainer, status);
    if (frame->body_case != WIRE__FRAME__BODY_DECISION || trainer->phase != PHASE_ASKING)
        return fail_unexpected(status, frame, "from the lead");
    bool ok = hear_decision(trainer, frame, status);
    link_skip(trainer->control.link);
    return ok;
}

static bool check_route(struct trainer *trainer, const struct route *route, uint64_t now_ms,
                        struct status *status)
{
    bool done = trainer->phase == PHASE_COLLECTING && route->phase == ROUTE_IDLE;
    if (done || !link_drained(route->link))
        return true;
    if (!trainer->route_lost_ms)
        trainer->route_lost_ms = now_ms;
    if (now_ms - trainer->route_lost_ms < EXPLANATION_MS)
        return true;
    return fail(status, CODE_UNAVAILABLE,
                "lost shard %u at %s (%s); see its log, and check the network", route->shard,
                route->address, route->link->status.message);
}

static bool poll_routes(struct trainer *trainer, uint64_t now_ms, bool *active, bool *done,
                        struct status *status)
{
    *done = true;
    for (uint32_t i = 0; i < trainer->route_count; i++) {
        struct route *route = &trainer->routes[i];
        if (!route_poll(route, now_ms, active, status))
            return fail(status, status->code, "shard %u at %s: %s", i, route->address,
                        status->message);
        if (!check_route(trainer, route, now_ms, status))
            return false;
        *done &= route->phase == ROUTE_IDLE;
    }
    return true;
}

static void explain_wait(const struct trainer *trainer, uint64_t now_ms, char *text, size_t size)
{
    bool attaching = trainer->phase == PHASE_ATTACHING;
    control_explain(&trainer->control, now_ms, text, size);
    for (uint32_t i = trainer->route_count; i-- > 0;)
        if (trainer->routes[i].phase != ROUTE_IDLE && trainer->phase != PHASE_ASKING)
            text_format(text, size, "shard %u at %s to %s", i, trainer->routes[i].address,
                        attaching ? "answer (is that the right --advertise?)" : "send weights");
}

static bool check_deadline(struct trainer *trainer, uint64_t now_ms, struct status *status)
{
    const struct trainer_setup *setup = &trainer->setup;
    uint64_t waited_ms = now_ms - trainer->began_ms;
    if (waited_ms < trainer->warn_after_ms && waited_ms < setup->timeout_ms)
        return true;
    char late[768];
    explain_wait(trainer, now_ms, late, sizeof late);
    if (waited_ms >= setup->timeout_ms)
        return fail(status, CODE_DEADLINE,
                    "timed out after %g s waiting for %s; check that it is running, or raise the "
                    "timeout",
                    (double)setup->timeout_ms / 1000, late);
    log_line(&setup->log, LOG_WARNING, "job '%s': rank %u has waited %" PRIu64 " s for %s",
             setup->job, setup->rank, waited_ms / 1000, late);
    trainer->warn_after_ms *= 2;
    return true;
}

static bool advance(struct trainer *trainer, uint64_t now_ms, bool *active, struct status *status)
{
    if (trainer->phase == PHASE_ASKING && !has_pushed(trainer))
        push(trainer);
    if (trainer->phase == PHASE_ASKING && !trainer->asked && !trainer->discarded)
        ask(trainer);
    bool done;
    if (!poll_routes(trainer, now_ms, active, &done, status))
        return false;
    if (done && trainer->phase == PHASE_ATTACHING && trainer->control.open.epoch) {
        finish_attaching(trainer);
        *active = true;
    } else if (done && trainer->phase == PHASE_COLLECTING) {
        trainer->phase = PHASE_IDLE;
    }
    return trainer->phase == PHASE_IDLE || check_deadline(trainer, now_ms, status);
}

static bool poll(struct trainer *trainer, uint64_t now_ms, bool *active, struct status *status)
{
    bool heard = false;
    if (!control_poll(&trainer->control, now_ms, &heard, status))
        return false;
    if (!heard && trainer->control.link->waiting) {
        heard = true;
        if (!hear_lead(trainer, status))
            return false;
    }
    *active = heard;
    return trainer->phase == PHASE_IDLE || advance(trainer, now_ms, active, status);
}

bool trainer_poll(struct trainer *trainer, uint64_t now_ms)
{
    bool active = false;
    if (trainer->phase != PHASE_OVER && !poll(trainer, now_ms, &active, &trainer->failure))
        end(trainer, trainer->failure.message);
    return active;
}

void trainer_tend(struct trainer *trainer, uint64_t now_ms)
{
    bool active;
    struct status ignored; /* the link stays as it is, so the next poll fails the same way */
    if (trainer->phase == PHASE_OVER)
        link_skip(trainer->control.link);
    else
        control_poll(&trainer->control, now_ms, &active, &ignored);
}

bool trainer_is_busy(const struct trainer *trainer)
{
    return trainer->phase != PHASE_IDLE && trainer->phase != PHASE_OVER;
}

const struct outcome *trainer_outcome(const struct trainer *trainer)
{
    return &trainer->outcome;
}

const struct status *trainer_failure(const struct trainer *trainer)
{
    return trainer->phase == PHASE_OVER ? &trainer->failure : NULL;
}
