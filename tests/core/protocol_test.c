/* Frames that libstepwell never sends. Each is refused by name, and the job's state stays whole. */
#include <math.h>
#include <unistd.h>

#include <sys/mman.h>

#include "tests/core/rig.h"

/* A member that the test speaks for: the only one of a one-shard job at step 1, with weights 99. */
struct puppet {
    struct rig *rig;
    struct link *control;
    struct link *exchange;
    struct ticket ticket;
    struct round_id round_id;
};

static uint8_t all_present[] = {0x0f};

static Wire__Join sound_join(const struct rig *rig)
{
    Wire__Join join = WIRE__JOIN__INIT;
    join.protocol = PROTOCOL_VERSION;
    join.job = "job";
    join.world_size = 1;
    join.resume = true;
    join.rule = "sgd";
    join.tensors = rig->pupils[0].spec.model.tensors;
    join.n_tensors = RIG_TENSORS;
    join.trained = (ProtobufCBinaryData){1, all_present};
    return join;
}

static struct rig *idle_rig(void)
{
    struct rig *rig = rig_new(1, 0);
    rig_enrol_all(rig, 1, 0);
    pupil_fill(&rig->pupils[0], 1);
    pupil_step(rig, &rig->pupils[0]);
    rig_settle(rig);
    trainer_leave(rig->pupils[0].trainer, NULL);
    rig_settle(rig);
    return rig;
}

static struct puppet invited_puppet(void)
{
    struct puppet puppet = {.rig = idle_rig()};
    Wire__Join join = sound_join(puppet.rig);
    puppet.control = rig_call_lead(puppet.rig, &METHOD_CONTROL, NULL);
    frame_send(puppet.control, puppet.round_id, &join.base, NULL);
    rig_settle(puppet.rig);
    const Wire__Frame *frame = link_peek(puppet.control);
    Wire__Attach attach = WIRE__ATTACH__INIT;
    attach.session = frame->join_response->session;
    puppet.round_id = frame_round_id(frame);
    puppet.exchange = rig_call_shard(puppet.rig, 0);
    frame_send(puppet.exchange, puppet.round_id, &attach.base, NULL);
    rig_settle(puppet.rig);
    frame = link_peek(puppet.exchange);
    memcpy(&puppet.ticket, frame->shm_offer->ticket.data, sizeof puppet.ticket);
    link_skip(puppet.exchange);
    return puppet;
}

static void choose(const struct puppet *puppet, Wire__Transport transport)
{
    Wire__Path path = WIRE__PATH__INIT;
    path.transport = transport;
    frame_send(puppet->exchange, puppet->round_id, &path.base, NULL);
}

static struct puppet attached_puppet(void)
{
    struct puppet puppet = invited_puppet();
    choose(&puppet, WIRE__TRANSPORT__TRANSPORT_GRPC);
    return puppet;
}

static void send_push(const struct puppet *puppet, struct round_id round_id, uint64_t first,
                      uint64_t buckets, size_t bytes)
{
    static const float zeros[301032];
    Wire__Push push = WIRE__PUSH__INIT;
    push.first_bucket = first;
    push.buckets = buckets;
    push.present = (ProtobufCBinaryData){1, all_present};
    struct payload payload = {&(struct iovec){(void *)zeros, bytes}, 1, bytes, NULL};
    frame_send(puppet->exchange, round_id, &push.base, &payload);
}

static Wire__Ready sound_ready(const struct puppet *puppet)
{
    const struct optimizer_spec *spec = &puppet->rig->pupils[0].spec;
    Wire__Ready ready = WIRE__READY__INIT;
    ready.goal = WIRE__GOAL__GOAL_STEP;
    ready.present = (ProtobufCBinaryData){1, all_present};
    ready.groups = spec->groups;
    ready.n_groups = 1;
    ready.tensor_groups = spec->tensor_groups;
    ready.n_tensor_groups = RIG_TENSORS;
    return ready;
}

static void assert_ends(struct rig *rig, struct link *link, enum code code, const char *cause)
{
    rig_settle(rig);
    while (link->waiting)
        link_skip(link);
    assert_true(link->ended);
    assert_status(&link->status, code, cause);
    link_close(link, NULL);
    assert_job_holds(rig, 1, 99);
}

static void assert_put_out(struct puppet puppet, enum code code, const char *cause)
{
    assert_ends(puppet.rig, puppet.control, code, cause);
    link_close(puppet.exchange, NULL);
    rig_free(puppet.rig);
}

static void bad_pushes_are_refused(void **state)
{
    (void)state;
    const size_t bucket = (size_t)BUCKET_ELEMENTS * sizeof(float);
    const struct {
        uint64_t step, first, buckets;
        size_t bytes;
        enum code code;
        const char *cause;
    } cases[] = {
        {1, 0, 1, bucket, CODE_INVALID, "bucket 0 is repeated"},
        {1, 2, 1, bucket, CODE_INVALID, "bucket 2 is out of order"},
        {1, 1, 0, 0, CODE_OUT_OF_RANGE, "out of range"},
        {1, 1, UINT64_MAX, bucket, CODE_OUT_OF_RANGE, "out of range: the shard has 10"},
        {1, 1, 1, bucket - 1, CODE_INVALID, "has 131071 bytes, but should have 131072"},
        {1, 1, 1, bucket + 4, CODE_INVALID, "has 131076 bytes"},
        {UINT64_MAX, 1, 1, bucket, CODE_OUT_OF_RANGE, "the job is at step 1"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct puppet puppet = attached_puppet();
        send_push(&puppet, puppet.round_id, 0, 1, 301032 % BUCKET_ELEMENTS * sizeof(float));
        puppet.round_id.step = cases[i].step;
        send_push(&puppet, puppet.round_id, cases[i].first, cases[i].buckets, cases[i].bytes);
        assert_put_out(puppet, cases[i].code, cases[i].cause);
    }
}

static void frames_from_the_past_are_dropped(void **state)
{
    (void)state;
    struct puppet puppet = attached_puppet();
    struct round_id now = puppet.round_id;
    struct round_id past[] = {
        {now.epoch + 1, 1, now.attempt}, {now.epoch, 0, 9}, {now.epoch, 1, 0}};
    Wire__Ready ready = sound_ready(&puppet);
    for (size_t i = 0; i < 3; i++) {
        send_push(&puppet, past[i], 0, 10, 301032 * sizeof(float));
        frame_send(puppet.control, past[i], &ready.base, NULL);
    }
    assert_job_holds(puppet.rig, 1, 99);
    for (int twice = 0; twice < 2; twice++) {
        send_push(&puppet, now, 0, 10, 301032 * sizeof(float));
        frame_send(puppet.control, now, &ready.base, NULL);
        rig_settle(puppet.rig);
        assert_job_holds(puppet.rig, 2, 99);
    }
    link_close(puppet.control, NULL);
    link_close(puppet.exchange, NULL);
    rig_free(puppet.rig);
}

static void bad_requests_are_refused(void **state)
{
    (void)state;
    static const char *const causes[] = {
        "no known goal",
        "present tensors has 0 bytes",
        "selected tensors has 0 bytes",
        "names 1 groups",
        "group 1 of tensor 'odd'",
        "group 0 has 2 options",
        "Ready was repeated",
        "not open yet",
        "not those announced",
    };
    for (size_t i = 0; i < sizeof causes / sizeof *causes; i++) {
        struct puppet puppet = attached_puppet();
        Wire__Ready ready = sound_ready(&puppet);
        Wire__Group group = *ready.groups[0];
        ready.groups = &(Wire__Group *){&group};
        ready.goal = i == 0 ? (Wire__Goal)9 : i == 2 ? WIRE__GOAL__GOAL_MEASURE : ready.goal;
        ready.present = (ProtobufCBinaryData){i != 1, (uint8_t[]){i == 8 ? 0x01 : 0x0f}};
        ready.n_tensor_groups -= i == 3;
        ready.tensor_groups[1] = i == 4;
        group.n_options = i == 5 ? 2 : group.n_options;
        if (i == 6)
            frame_send(puppet.control, puppet.round_id, &ready.base, NULL);
        if (i == 8)
            send_push(&puppet, puppet.round_id, 0, 10, 301032 * sizeof(float));
        puppet.round_id.attempt += i == 7;
        frame_send(puppet.control, puppet.round_id, &ready.base, NULL);
        assert_put_out(puppet, i == 4 ? CODE_OUT_OF_RANGE : CODE_INVALID, causes[i]);
    }
}

static void assert_request_refused(const Wire__Ready *ready, const char *cause)
{
    struct puppet puppet = attached_puppet();
    frame_send(puppet.control, puppet.round_id, &ready->base, NULL);
    assert_put_out(puppet, CODE_INVALID, cause);
}

static Wire__Ready bare_ready(Wire__Goal goal)
{
    Wire__Ready ready = WIRE__READY__INIT;
    ready.goal = goal;
    ready.present = ready.selected = (ProtobufCBinaryData){1, all_present};
    return ready;
}

static void bad_norms_are_refused(void **state)
{
    (void)state;
    Wire__Ready ready = bare_ready(WIRE__GOAL__GOAL_MEASURE);
    ready.norm_type = 2;
    assert_request_refused(&ready, "a norm was asked for with no clip");
    ready.clip = &(Wire__Clip)WIRE__CLIP__INIT;
    double scales[][RIG_TENSORS] = {{1, 1, 1, 1}, {1, -0.5, 1, 1}, {1, 1, 2, 1}, {1, 1, 1, NAN}};
    for (size_t i = 0; i < sizeof scales / sizeof *scales; i++) {
        ready.scales = scales[i];
        ready.n_scales = RIG_TENSORS - (i == 0);
        assert_request_refused(&ready, "the scales are unsound");
    }
}

static void bad_reduces_comparisons_and_stores_are_refused(void **state)
{
    (void)state;
    static uint8_t long_value[MAX_COMPARED_BYTES + 1];
    Wire__Ready ready = bare_ready(WIRE__GOAL__GOAL_REDUCE);
    ready.selected.len = 0;
    assert_request_refused(&ready, "selected tensors has 0 bytes");
    ready = bare_ready(WIRE__GOAL__GOAL_ASSIGN);
    ready.selected = (ProtobufCBinaryData){2, long_value};
    assert_request_refused(&ready, "selected tensors has 2 bytes");

    ready = bare_ready(WIRE__GOAL__GOAL_COMPARE);
    assert_request_refused(&ready, "a comparison needs a claim");
    ready.compared_value = &(Wire__ComparedValue)WIRE__COMPARED_VALUE__INIT;
    ready.compared_value->value = (ProtobufCBinaryData){sizeof long_value, long_value};
    assert_request_refused(&ready, "of at most 524288 bytes");

    ready = bare_ready(WIRE__GOAL__GOAL_STORE);
    assert_request_refused(&ready, "a store was asked for with no digest");
    ready.store = &(Wire__Store)WIRE__STORE__INIT;
    assert_request_refused(&ready, "dropped tensors has 0 bytes");
}

/* The lead would otherwise pass it on, and another member would fail for it. */
static void a_bad_last_answer_is_refused(void **state)
{
    (void)state;
    Wire__Comparison__Value value = WIRE__COMPARISON__VALUE__INIT;
    Wire__Comparison__Value *values[MAX_DISTINCT_VALUES + 1];
    for (size_t i = 0; i <= MAX_DISTINCT_VALUES; i++)
        values[i] = &value;
    Wire__Comparison crowded = WIRE__COMPARISON__INIT;
    crowded.values = values;
    crowded.n_values = MAX_DISTINCT_VALUES + 1;
    const struct {
        Wire__Decision__Verdict verdict;
        Wire__Comparison *comparison;
    } cases[] = {{WIRE__DECISION__VERDICT__VERDICT_APPLY, NULL},
                 {WIRE__DECISION__VERDICT__VERDICT_DECLINED, NULL},
                 {WIRE__DECISION__VERDICT__VERDICT_MEASURED, NULL},
                 {WIRE__DECISION__VERDICT__VERDICT_COMPARED, NULL},
                 {WIRE__DECISION__VERDICT__VERDICT_COMPARED, &crowded}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        Wire__Decision answer = WIRE__DECISION__INIT;
        answer.verdict = cases[i].verdict;
        answer.comparison = cases[i].comparison;
        answer.norm = -1;
        Wire__Ready ready = bare_ready(WIRE__GOAL__GOAL_REDUCE);
        ready.last_answer = &answer;
        assert_request_refused(&ready, "the last answer is not a norm, a comparison or an error");
    }
}

static void an_unknown_standing_is_refused(void **state)
{
    (void)state;
    struct puppet puppet = attached_puppet();
    Wire__Collected collected = WIRE__COLLECTED__INIT;
    collected.standing = (Wire__Standing)9;
    frame_send(puppet.control, puppet.round_id, &collected.base, NULL);
    assert_put_out(puppet, CODE_INVALID, "an unknown standing");
}

static void assert_join_refused(struct rig *rig, Wire__Join *join, const char *cause)
{
    struct link *link = rig_call_lead(rig, &METHOD_CONTROL, NULL);
    frame_send(link, (struct round_id){0}, &join->base, NULL);
    assert_ends(rig, link, CODE_INVALID, cause);
    *join = sound_join(rig);
}

static void bad_joins_are_refused(void **state)
{
    (void)state;
    struct rig *rig = idle_rig();
    Wire__Join join = sound_join(rig);
    join.protocol = 99;
    assert_join_refused(rig, &join, "protocol version 99");
    join.job = "\xff";
    assert_join_refused(rig, &join, "not UTF-8");
    join.rank = 1;
    assert_join_refused(rig, &join, "rank 1 is out of range");
    join.world_size = UINT32_MAX;
    assert_join_refused(rig, &join, "over the limit of 1024");
    join.rule = "adam";
    assert_join_refused(rig, &join, "adam on rank 0, but sgd on the shards");
    join.weight_dtype = WIRE__DTYPE__DTYPE_INT8;
    assert_join_refused(rig, &join, "weight_dtype");
    join.trained.len = 0;
    assert_join_refused(rig, &join, "trained tensors has 0 bytes");

    Wire__Tensor tensor = *join.tensors[1];
    Wire__Tensor *tensors[RIG_TENSORS] = {join.tensors[0], &tensor, &tensor, join.tensors[3]};
    join.tensors = tensors;
    assert_join_refused(rig, &join, "two tensors are named 'odd'");
    join.tensors = tensors;
    tensor.shape = (uint64_t[]){UINT64_C(1) << 32, UINT64_C(1) << 32};
    tensor.n_shape = 2;
    assert_join_refused(rig, &join, "past the limit");
    join.tensors = tensors;
    tensor.dtype = (Wire__Dtype)-1;
    assert_join_refused(rig, &join, "unknown type -1");
    rig_free(rig);
}

static void a_job_too_large_for_a_shard_costs_other_jobs_nothing(void **state)
{
    (void)state;
    struct rig *rig = idle_rig();
    Wire__Join join = sound_join(rig);
    Wire__Tensor tensor = *join.tensors[0];
    tensor.shape = (uint64_t[]){MAX_MODEL_ELEMENTS};
    join.job = "huge";
    join.tensors = &(Wire__Tensor *){&tensor};
    join.n_tensors = 1;
    struct link *link = rig_call_lead(rig, &METHOD_CONTROL, NULL);
    frame_send(link, (struct round_id){0}, &join.base, NULL);
    assert_ends(rig, link, CODE_EXHAUSTED, "4.0 TiB");
    rig_free(rig);
}

static void calls_that_open_wrongly_or_not_at_all_are_ended(void **state)
{
    (void)state;
    struct rig *rig = idle_rig();
    struct link *links[] = {rig_call_lead(rig, &METHOD_CONTROL, NULL),
                            rig_call_lead(rig, &METHOD_FOLLOW, NULL), rig_call_shard(rig, 0)};
    for (size_t i = 0; i < 3; i++) {
        frame_send(links[i], (struct round_id){0}, &((Wire__Pull)WIRE__PULL__INIT).base, NULL);
        assert_ends(rig, links[i], CODE_INVALID, "unexpected 'pull' frame");
    }
    struct link *silent = rig_call_lead(rig, &METHOD_CONTROL, NULL);
    struct link *stranger = rig_call_shard(rig, 0);
    frame_send(stranger, (struct round_id){0}, &((Wire__Attach)WIRE__ATTACH__INIT).base, NULL);
    rig_pass_time(rig, 30000);
    assert_ends(rig, silent, CODE_DEADLINE, "sent nothing for 30 s");
    assert_ends(rig, stranger, CODE_NOT_FOUND, "no such member");
    rig_free(rig);
}

static void a_region_needs_the_ticket_and_the_seal(void **state)
{
    (void)state;
    struct puppet puppet = invited_puppet();
    int unsealed = memfd_create("unsealed", MFD_CLOEXEC);
    shard_offer_region(puppet.rig->shards[0],
                       &(struct fd_passing){{{puppet.ticket.words[0]}}, false, unsealed});
    assert_null(puppet.exchange->waiting);
    shard_offer_region(puppet.rig->shards[0], &(struct fd_passing){puppet.ticket, false, unsealed});
    close(unsealed);
    assert_contains(((const Wire__Frame *)link_peek(puppet.exchange))->mapped->refusal, "sealed");
    choose(&puppet, WIRE__TRANSPORT__TRANSPORT_SHARED_MEMORY);
    assert_put_out(puppet, CODE_INVALID, "has not been set up");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_pushes_are_refused),
        cmocka_unit_test(frames_from_the_past_are_dropped),
        cmocka_unit_test(bad_requests_are_refused),
        cmocka_unit_test(bad_norms_are_refused),
        cmocka_unit_test(bad_reduces_comparisons_and_stores_are_refused),
        cmocka_unit_test(a_bad_last_answer_is_refused),
        cmocka_unit_test(an_unknown_standing_is_refused),
        cmocka_unit_test(bad_joins_are_refused),
        cmocka_unit_test(a_job_too_large_for_a_shard_costs_other_jobs_nothing),
        cmocka_unit_test(calls_that_open_wrongly_or_not_at_all_are_ended),
        cmocka_unit_test(a_region_needs_the_ticket_and_the_seal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
