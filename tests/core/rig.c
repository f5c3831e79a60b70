#include <math.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "tests/core/rig.h"

static const char *const ADDRESSES[RIG_SHARDS] = {"s:1", "s:2", "s:3", "s:4", "s:5"};

/* For pass_fd() and the carriers, which have no context. */
static struct rig *current;

/* A pair's carrier, with a detour for what is sent. There is one for each method. */
struct detour {
    struct link_carrier carrier;
    const struct link_carrier *direct;
    const struct rpc_method *method;
};

static void send_by_detour(struct link *link, const ProtobufCMessage *body,
                           const struct payload *payload)
{
    const struct detour *detour = (const struct detour *)link->carrier;
    struct message *copy = detour->method == current->tampered ? message_clone(body) : NULL;
    if (copy)
        current->tamper((Wire__Frame *)copy->body);
    detour->direct->send(link, copy ? copy->body : body, payload);
    message_free(copy);
}

static void divert(struct link *link, const struct rpc_method *method)
{
    static struct detour detours[] = {
        {.method = &METHOD_CONTROL}, {.method = &METHOD_FOLLOW}, {.method = &METHOD_EXCHANGE}};
    for (size_t i = 0; i < sizeof detours / sizeof *detours; i++) {
        if (detours[i].method != method)
            continue;
        detours[i] = (struct detour){*link->carrier, link->carrier, method};
        detours[i].carrier.send = send_by_detour;
        link->carrier = &detours[i].carrier;
    }
}

static uint64_t draw(void *rig)
{
    return next_random(&((struct rig *)rig)->random) | 1;
}

static void keep_line(void *context, enum log_level level, const char *line)
{
    (void)level;
    struct rig *rig = context;
    text_append(rig->log, sizeof rig->log, "%s\n", line);
}

struct link *rig_call_lead(struct rig *rig, const struct rpc_method *method,
                           const ProtobufCMessage *request)
{
    struct link *near;
    struct link *far;
    assert_true(link_pair(method->request, method->response, &near, &far));
    divert(far, method);
    lead_accept(rig->lead, far, method);
    if (request)
        link_send(near, request, NULL);
    return near;
}

struct link *rig_call_shard(struct rig *rig, uint32_t shard)
{
    struct link *near;
    struct link *far;
    assert_true(link_pair(METHOD_EXCHANGE.request, METHOD_EXCHANGE.response, &near, &far));
    divert(far, &METHOD_EXCHANGE);
    if (rig->unreachable) {
        link_close(rig->unanswered[shard], NULL);
        rig->unanswered[shard] = far;
    } else {
        shard_accept(rig->shards[shard], far);
    }
    return near;
}

static uint32_t shard_at(const char *address)
{
    return *address ? (uint32_t)(address[2] - '1') : 0;
}

static struct link *dial(void *rig, const char *address, const struct rpc_method *method)
{
    return method == &METHOD_EXCHANGE ? rig_call_shard(rig, shard_at(address))
                                      : rig_call_lead(rig, method, NULL);
}

static bool pass_fd(const char *socket, const struct fd_passing *fd_passing, struct status *status)
{
    (void)status;
    if (fd_passing->descriptor >= 0)
        shard_offer_region(current->shards[shard_at(socket)], fd_passing);
    return true;
}

struct rig *rig_new(uint32_t shards, uint64_t seed)
{
    struct rig *rig = current = calloc(1, sizeof *rig);
    assert_non_null(rig);
    struct status status;
    struct log log = {keep_line, rig};
    struct entropy entropy = {draw, rig};
    rig->random = seed;
    rig->now_ms = 1000000;
    rig->shard_count = shards;
    rig->device = device_open("cpu", 1, &status);
    assert_non_null(rig->device);
    /* Short slices, so that others get turns in the middle of an update. */
    rig->device->slice_elements = 100000;
    rig->lead = lead_new(&(struct lead_setup){shards, RIG_LEASE_MS, .log = log, .entropy = entropy,
                                              .dialler = {dial, rig}});
    for (uint32_t i = 0; i < shards; i++) {
        rig->shards[i] =
            shard_new(&(struct shard_setup){i, shards, ADDRESSES[i], ADDRESSES[i], rig->device,
                                            rig->device, .log = log, .entropy = entropy});
        shard_follow(rig->shards[i], rig_call_lead(rig, &METHOD_FOLLOW, NULL));
    }
    return rig;
}

void pupil_kill(struct pupil *pupil)
{
    trainer_free(pupil->trainer);
    pupil->trainer = NULL;
}

void rig_free(struct rig *rig)
{
    for (struct pupil *pupil = rig->pupils; pupil < rig->pupils + rig->pupil_count; pupil++) {
        pupil_kill(pupil);
        optimizer_spec_free(&pupil->spec);
        for (size_t i = 0; i < RIG_TENSORS; i++) {
            free(pupil->weights[i]);
            free(pupil->storage[i]);
            free(pupil->room[i]);
        }
    }
    lead_free(rig->lead);
    for (uint32_t i = 0; i < rig->shard_count; i++) {
        link_close(rig->unanswered[i], NULL);
        shard_free(rig->shards[i]);
    }
    rig->device->ops->close(rig->device);
    free(rig);
}

static void declare(struct pupil *pupil, struct enrolment enrolment)
{
    static const char *const names[RIG_TENSORS] = {"large", "odd", "scalar", "empty"};
    struct status status;
    pupil->spec.rule = rule_find("sgd", &status);
    assert_true(optimizer_spec_set_option(&pupil->spec, 0, "lr", 1, &status));
    for (size_t i = 0; i < RIG_TENSORS; i++) {
        uint64_t elements = RIG_ELEMENTS[i] ? RIG_ELEMENTS[i] : enrolment.longer;
        Wire__Tensor tensor = WIRE__TENSOR__INIT;
        tensor.name = names[i];
        tensor.dtype = WIRE__DTYPE__DTYPE_FLOAT32;
        tensor.shape = &elements;
        tensor.n_shape = elements != 1;
        assert_true(optimizer_spec_add_tensor(&pupil->spec, &tensor, 0, &status));
        pupil->weights[i] = calloc(elements + 1, sizeof(float));
        pupil->gradients[i] = pupil->storage[i] = calloc(elements + 1, sizeof(float));
        for (uint64_t k = 0; k < elements; k++)
            pupil->weights[i][k] = 100.0F + (float)enrolment.rank;
    }
    if (enrolment.withholds) {
        assert_true(optimizer_spec_set_group(&pupil->spec, 1, GROUP_NONE, &status));
        free(pupil->weights[1]);
        pupil->weights[1] = NULL;
    }
    pupil->arrays =
        (struct arrays){.weights = (void *const *)pupil->weights, .gradients = pupil->gradients};
}

struct pupil *rig_enrol(struct rig *rig, struct enrolment enrolment)
{
    assert_true(rig->pupil_count < RIG_TRAINERS);
    struct pupil *pupil = &rig->pupils[rig->pupil_count++];
    struct relay *relay = &rig->relays[pupil - rig->pupils];
    relay_init(relay, rig->relays);
    declare(pupil, enrolment);
    struct trainer_setup setup = {.job = "job",
                                  .address = ADDRESSES[0],
                                  .process = "pupil",
                                  .token = rig->pupil_count,
                                  .rank = enrolment.rank,
                                  .world_size = enrolment.world_size,
                                  .min_trainers = enrolment.min_trainers,
                                  .collective = enrolment.place ? &relay->collective : NULL,
                                  .place = enrolment.place,
                                  .resume = enrolment.resume,
                                  .timeout_ms = RIG_TIMEOUT_MS,
                                  .spec = &pupil->spec,
                                  .device = rig->device,
                                  .log = {keep_line, rig},
                                  .dialler = {dial, rig},
                                  .pass_fd = enrolment.shared ? pass_fd : NULL};
    struct status status;
    pupil->trainer = trainer_join(&setup, &pupil->arrays, rig->now_ms, &status);
    assert_non_null(pupil->trainer);
    return pupil;
}

void rig_enrol_all(struct rig *rig, uint32_t count, unsigned shared)
{
    for (uint32_t rank = 0; rank < count; rank++)
        rig_enrol(rig, (struct enrolment){rank, count, .shared = shared >> rank & 1});
    rig_settle(rig);
    for (uint32_t rank = 0; rank < count; rank++)
        assert_pupil_holds(&rig->pupils[rank], 0, 100);
}

static bool poll_one(struct rig *rig, size_t index)
{
    if (index < rig->shard_count)
        return rig->shards[index] && shard_poll(rig->shards[index], rig->now_ms);
    if (index == rig->shard_count)
        return lead_poll(rig->lead, rig->now_ms);
    struct pupil *pupil = &rig->pupils[index - rig->shard_count - 1];
    return pupil->trainer && !pupil->frozen && trainer_poll(pupil->trainer, rig->now_ms);
}

bool rig_turn(struct rig *rig)
{
    bool active = false;
    for (size_t i = 0; i < rig->shard_count + 1 + rig->pupil_count; i++)
        active |= poll_one(rig, i);
    return active;
}

void rig_settle(struct rig *rig)
{
    size_t count = rig->shard_count + 1 + rig->pupil_count;
    /* One quiet turn is not enough: a core may have sent something and had nothing more to do. */
    for (int turn = 0, quiet = 0; quiet < 2; turn++) {
        assert_true(turn < 100000);
        bool active = false;
        for (size_t i = 0; i < 2 * count; i++)
            active |= poll_one(rig, (next_random(&rig->random) >> 32) * count >> 32);
        quiet = active || rig_turn(rig) ? 0 : quiet + 1;
    }
}

void rig_pass_time(struct rig *rig, uint64_t ms)
{
    for (uint64_t end_ms = rig->now_ms + ms; rig->now_ms < end_ms; rig->now_ms += 100)
        rig_settle(rig);
    rig_settle(rig);
}

void pupil_fill(struct pupil *pupil, float gradient)
{
    for (size_t i = 0; i < RIG_TENSORS; i++)
        for (uint64_t k = 0; k < RIG_ELEMENTS[i]; k++)
            pupil->storage[i][k] = gradient;
}

void pupil_step(struct rig *rig, struct pupil *pupil)
{
    struct status status;
    assert_true(trainer_step(pupil->trainer, &pupil->arrays, rig->now_ms, &status));
}

void pupil_clip(struct rig *rig, struct pupil *pupil, double max_norm, double norm_type)
{
    struct status status;
    assert_true(
        trainer_clip(pupil->trainer, &pupil->arrays, max_norm, norm_type, rig->now_ms, &status));
}

/* The arrays point into `flags`. */
static struct arrays select_tensors(const struct pupil *pupil, unsigned tensors,
                                    bool flags[static RIG_TENSORS])
{
    for (size_t i = 0; i < RIG_TENSORS; i++)
        flags[i] = tensors >> i & 1;
    struct arrays arrays = pupil->arrays;
    arrays.selected = flags;
    return arrays;
}

static void set_weights(struct pupil *pupil, unsigned tensors, float weight)
{
    for (size_t i = 0; i < RIG_TENSORS; i++)
        for (uint64_t k = 0; tensors >> i & 1 && k < RIG_ELEMENTS[i]; k++)
            pupil->weights[i][k] = weight;
}

void pupil_clip_some(struct rig *rig, struct pupil *pupil, unsigned tensors, double max_norm)
{
    struct status status;
    bool flags[RIG_TENSORS];
    struct arrays arrays = select_tensors(pupil, tensors, flags);
    assert_true(trainer_clip(pupil->trainer, &arrays, max_norm, INFINITY, rig->now_ms, &status));
}

void pupil_scale(struct pupil *pupil, unsigned tensors, double factor)
{
    struct status status;
    bool flags[RIG_TENSORS];
    struct arrays arrays = select_tensors(pupil, tensors, flags);
    assert_true(trainer_scale(pupil->trainer, &arrays, factor, &status));
}

void pupil_reduce(struct rig *rig, struct pupil *pupil, unsigned tensors)
{
    for (size_t i = 0; i < RIG_TENSORS; i++) {
        if (!pupil->room[i])
            pupil->room[i] = calloc(RIG_ELEMENTS[i] + 1, sizeof(float));
        pupil->means[i] = tensors >> i & 1 ? pupil->room[i] : NULL;
    }
    struct status status;
    assert_true(trainer_reduce(pupil->trainer, &pupil->arrays, pupil->means, rig->now_ms, &status));
}

void pupil_edit(struct rig *rig, struct pupil *pupil, unsigned tensors, float weight)
{
    struct status status;
    bool flags[RIG_TENSORS];
    struct arrays arrays = select_tensors(pupil, tensors, flags);
    set_weights(pupil, tensors, weight);
    assert_true(trainer_assign(pupil->trainer, &arrays, rig->now_ms, &status));
}

void pupil_store(struct rig *rig, struct pupil *pupil, unsigned tensors, float weight)
{
    struct status status;
    bool flags[RIG_TENSORS];
    struct arrays arrays = select_tensors(pupil, tensors, flags);
    set_weights(pupil, tensors, weight);
    assert_true(
        trainer_store(pupil->trainer, &arrays, &(struct store_request){0}, rig->now_ms, &status));
}

void pupil_compare(struct rig *rig, struct pupil *pupil, const char *value, const char *objection)
{
    Wire__ComparedValue claim = WIRE__COMPARED_VALUE__INIT;
    claim.topic = 1;
    claim.value = (ProtobufCBinaryData){strlen(value), (uint8_t *)value};
    claim.objection = objection;
    struct status status;
    assert_true(trainer_compare(pupil->trainer, &pupil->arrays, &claim, rig->now_ms, &status));
}

void assert_all(const float *values, uint64_t count, float expected)
{
    for (uint64_t i = 0; i < count; i++)
        if (values[i] != expected)
            fail_msg("element %zu is %g, not %g", (size_t)i, values[i], expected);
}

void assert_pupil_holds(const struct pupil *pupil, uint64_t step_count, float weight)
{
    if (trainer_failure(pupil->trainer))
        fail_msg("%s", trainer_failure(pupil->trainer)->message);
    assert_false(trainer_is_busy(pupil->trainer));
    assert_int_equal(trainer_outcome(pupil->trainer)->step_count, step_count);
    for (size_t i = 0; i < RIG_TENSORS; i++)
        assert_all(pupil->weights[i], RIG_ELEMENTS[i], weight);
}

struct message *rig_status(struct rig *rig)
{
    Wire__GetStatusRequest request = WIRE__GET_STATUS_REQUEST__INIT;
    struct link *link = rig_call_lead(rig, &METHOD_GET_STATUS, &request.base);
    rig_settle(rig);
    struct message *message = link_take(link);
    assert_non_null(message);
    link_close(link, NULL);
    return message;
}

void assert_job_holds(struct rig *rig, uint64_t step_count, float weight)
{
    Wire__ReadTensorRequest request = WIRE__READ_TENSOR_REQUEST__INIT;
    request.tensor = "large";
    struct link *link = rig_call_lead(rig, &METHOD_READ_TENSOR, &request.base);
    rig_settle(rig);
    uint64_t count = 0;
    for (; link->waiting; link_skip(link)) {
        const Wire__ReadTensorResponse *response = link_peek(link);
        assert_int_equal(response->step, step_count);
        assert_all(response->values, response->n_values, weight);
        count += response->n_values;
    }
    assert_string_equal(link->status.message, "");
    assert_int_equal(count, RIG_ELEMENTS[0]);
    link_close(link, NULL);
}
