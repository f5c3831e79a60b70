/* Tests of frames that libstepwell never sends. Each must be refused with an error that names the
 * cause, and must leave the job's state whole. */
#include <math.h>
#include <unistd.h>

#include <sys/mman.h>

#include "tests/core/test_cluster.h"

/* A member whose frames the test writes by hand. It is the only member of a one-shard job that is
 * at step 1, with weights of 99. */
struct scripted_peer {
    struct test_cluster *cluster;
    struct link *control;
    struct link *exchange;
    struct ticket ticket;
    struct round_id round_id;
};

enum {
    MODEL_ELEMENTS = 301032 /* the sum of TEST_ELEMENTS */
};

static uint8_t all_present[] = {0x0f};

/* Returns a list that gives each tensor this rule. It lasts until the next call. */
static ProtobufCBinaryData all_under(const char *rule)
{
    static uint8_t rules[TEST_TENSOR_COUNT];
    struct status status;
    memset(rules, rule_number(rule_find(rule, &status)), sizeof rules);
    return (ProtobufCBinaryData){sizeof rules, rules};
}

static Wire__Join valid_join(const struct test_cluster *cluster)
{
    Wire__Join join = WIRE__JOIN__INIT;
    join.protocol = PROTOCOL_VERSION;
    join.job = "job";
    join.world_size = 1;
    join.resume = true;
    join.rules = all_under("sgd");
    join.tensors = cluster->trainers[0].spec.model.tensors;
    join.n_tensors = TEST_TENSOR_COUNT;
    join.trained = (ProtobufCBinaryData){1, all_present};
    return join;
}

static struct test_cluster *cluster_with_idle_job(void)
{
    struct test_cluster *cluster = test_cluster_new(1, 0);
    test_cluster_join_all(cluster, 1, 0);
    test_trainer_fill(&cluster->trainers[0], 1);
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_settle(cluster);
    trainer_leave(cluster->trainers[0].core, NULL);
    test_cluster_settle(cluster);
    return cluster;
}

static struct scripted_peer peer_with_shm_offer(void)
{
    struct scripted_peer peer = {.cluster = cluster_with_idle_job()};
    Wire__Join join = valid_join(peer.cluster);
    peer.control = test_cluster_call_lead(peer.cluster, &METHOD_CONTROL, NULL);
    frame_send(peer.control, peer.round_id, &join.base, NULL);
    test_cluster_settle(peer.cluster);
    const Wire__Frame *frame = link_peek(peer.control);
    Wire__Attach attach = WIRE__ATTACH__INIT;
    attach.session = frame->join_response->session;
    peer.round_id = frame_round_id(frame);
    peer.exchange = test_cluster_call_shard(peer.cluster, 0);
    frame_send(peer.exchange, peer.round_id, &attach.base, NULL);
    test_cluster_settle(peer.cluster);
    frame = link_peek(peer.exchange);
    memcpy(&peer.ticket, frame->shm_offer->ticket.data, sizeof peer.ticket);
    link_skip(peer.exchange);
    return peer;
}

static void choose_transport(const struct scripted_peer *peer, Wire__Transport transport)
{
    Wire__Path path = WIRE__PATH__INIT;
    path.transport = transport;
    frame_send(peer->exchange, peer->round_id, &path.base, NULL);
}

static struct scripted_peer attached_peer(void)
{
    struct scripted_peer peer = peer_with_shm_offer();
    choose_transport(&peer, WIRE__TRANSPORT__TRANSPORT_GRPC);
    return peer;
}

static void send_push(const struct scripted_peer *peer, struct round_id round_id, uint64_t first,
                      uint64_t buckets, size_t bytes)
{
    static const float zeros[MODEL_ELEMENTS];
    Wire__Push push = WIRE__PUSH__INIT;
    push.first_bucket = first;
    push.buckets = buckets;
    push.present = (ProtobufCBinaryData){1, all_present};
    struct payload payload = {&(struct iovec){(void *)zeros, bytes}, 1, bytes, NULL};
    frame_send(peer->exchange, round_id, &push.base, &payload);
}

static Wire__Ready valid_ready(const struct scripted_peer *peer)
{
    const struct optimizer_spec *spec = &peer->cluster->trainers[0].spec;
    Wire__Ready ready = WIRE__READY__INIT;
    ready.goal = WIRE__GOAL__GOAL_STEP;
    ready.present = (ProtobufCBinaryData){1, all_present};
    ready.groups = spec->groups;
    ready.n_groups = 1;
    ready.tensor_groups = spec->tensor_groups;
    ready.n_tensor_groups = TEST_TENSOR_COUNT;
    return ready;
}

/* Asserts that the call ends with this error and that the job is unchanged. Closes the link. */
static void assert_ends(struct test_cluster *cluster, struct link *link, enum code code,
                        const char *cause)
{
    test_cluster_settle(cluster);
    while (link->waiting)
        link_skip(link);
    assert_true(link->ended);
    assert_status(&link->status, code, cause);
    link_close(link, NULL);
    assert_job_has(cluster, 1, 99);
}

static void assert_expelled(struct scripted_peer peer, enum code code, const char *cause)
{
    assert_ends(peer.cluster, peer.control, code, cause);
    link_close(peer.exchange, NULL);
    test_cluster_free(peer.cluster);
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
        struct scripted_peer peer = attached_peer();
        send_push(&peer, peer.round_id, 0, 1, MODEL_ELEMENTS % BUCKET_ELEMENTS * sizeof(float));
        peer.round_id.step = cases[i].step;
        send_push(&peer, peer.round_id, cases[i].first, cases[i].buckets, cases[i].bytes);
        assert_expelled(peer, cases[i].code, cases[i].cause);
    }
}

static void frames_from_the_past_are_dropped(void **state)
{
    (void)state;
    struct scripted_peer peer = attached_peer();
    struct round_id now = peer.round_id;
    struct round_id past[] = {
        {now.epoch + 1, 1, now.attempt}, {now.epoch, 0, 9}, {now.epoch, 1, 0}};
    Wire__Ready ready = valid_ready(&peer);
    for (size_t i = 0; i < 3; i++) {
        send_push(&peer, past[i], 0, 10, MODEL_ELEMENTS * sizeof(float));
        frame_send(peer.control, past[i], &ready.base, NULL);
    }
    assert_job_has(peer.cluster, 1, 99);
    for (int twice = 0; twice < 2; twice++) {
        send_push(&peer, now, 0, 10, MODEL_ELEMENTS * sizeof(float));
        frame_send(peer.control, now, &ready.base, NULL);
        test_cluster_settle(peer.cluster);
        assert_job_has(peer.cluster, 2, 99);
    }
    link_close(peer.control, NULL);
    link_close(peer.exchange, NULL);
    test_cluster_free(peer.cluster);
}

enum ready_flaw {
    READY_UNKNOWN_GOAL,
    READY_NO_PRESENT,
    READY_NO_SELECTED,
    READY_TOO_FEW_GROUPS,
    READY_UNKNOWN_GROUP,
    READY_UNKNOWN_RULE,
    READY_TOO_FEW_OPTIONS,
    READY_REPEATED,
    READY_FUTURE_ATTEMPT,
    READY_UNLIKE_THE_PUSH,
};

static void assert_flawed_ready_refused(enum ready_flaw flaw, enum code code, const char *cause)
{
    static uint8_t first_present[] = {0x01};
    struct scripted_peer peer = attached_peer();
    Wire__Ready ready = valid_ready(&peer);
    Wire__Group group = *ready.groups[0];
    ready.groups = &(Wire__Group *){&group};
    switch (flaw) {
    case READY_UNKNOWN_GOAL:
        ready.goal = (Wire__Goal)9;
        break;
    case READY_NO_PRESENT:
        ready.present.len = 0;
        break;
    case READY_NO_SELECTED:
        ready.goal = WIRE__GOAL__GOAL_MEASURE;
        break;
    case READY_TOO_FEW_GROUPS:
        ready.n_tensor_groups--;
        break;
    case READY_UNKNOWN_GROUP:
        ready.tensor_groups[1] = 1;
        break;
    case READY_UNKNOWN_RULE:
        group.rule = 256;
        break;
    case READY_TOO_FEW_OPTIONS:
        group.n_options = 2;
        break;
    case READY_REPEATED:
        frame_send(peer.control, peer.round_id, &ready.base, NULL);
        break;
    case READY_FUTURE_ATTEMPT:
        peer.round_id.attempt++;
        break;
    case READY_UNLIKE_THE_PUSH:
        ready.present.data = first_present;
        send_push(&peer, peer.round_id, 0, 10, MODEL_ELEMENTS * sizeof(float));
        break;
    }
    frame_send(peer.control, peer.round_id, &ready.base, NULL);
    assert_expelled(peer, code, cause);
}

static void bad_requests_are_refused(void **state)
{
    (void)state;
    assert_flawed_ready_refused(READY_UNKNOWN_GOAL, CODE_INVALID, "no known goal");
    assert_flawed_ready_refused(READY_NO_PRESENT, CODE_INVALID, "present tensors has 0 bytes");
    assert_flawed_ready_refused(READY_NO_SELECTED, CODE_INVALID, "selected tensors has 0 bytes");
    assert_flawed_ready_refused(READY_TOO_FEW_GROUPS, CODE_INVALID, "names 1 groups");
    assert_flawed_ready_refused(READY_UNKNOWN_GROUP, CODE_OUT_OF_RANGE, "group 1 of tensor 'odd'");
    assert_flawed_ready_refused(READY_UNKNOWN_RULE, CODE_INVALID, "the unknown rule 256");
    assert_flawed_ready_refused(READY_TOO_FEW_OPTIONS, CODE_INVALID, "group 0 has 2 options");
    assert_flawed_ready_refused(READY_REPEATED, CODE_INVALID, "Ready was repeated");
    assert_flawed_ready_refused(READY_FUTURE_ATTEMPT, CODE_INVALID, "not open yet");
    assert_flawed_ready_refused(READY_UNLIKE_THE_PUSH, CODE_INVALID, "not those announced");
}

static void assert_request_refused(const Wire__Ready *ready, const char *cause)
{
    struct scripted_peer peer = attached_peer();
    frame_send(peer.control, peer.round_id, &ready->base, NULL);
    assert_expelled(peer, CODE_INVALID, cause);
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
    double scales[][TEST_TENSOR_COUNT] = {
        {1, 1, 1, 1}, {1, -0.5, 1, 1}, {1, 1, 2, 1}, {1, 1, 1, NAN}};
    for (size_t i = 0; i < sizeof scales / sizeof *scales; i++) {
        ready.scales = scales[i];
        ready.n_scales = TEST_TENSOR_COUNT - (i == 0);
        assert_request_refused(&ready, "the scales are unsound");
    }
}

static void bad_weights_are_refused(void **state)
{
    (void)state;
    Wire__GradientWeight weight = WIRE__GRADIENT_WEIGHT__INIT;
    Wire__Ready ready = bare_ready(WIRE__GOAL__GOAL_REDUCE);
    ready.weight = &weight;
    assert_request_refused(&ready, "a weight of 0; push none");
    const float values[] = {-1, NAN, 0x1p-41F, 0x1p41F};
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
        weight.value = values[i];
        assert_request_refused(&ready, "it must be 0, or from 2^-40 to 2^40");
    }
    weight.value = 1;
    ready.goal = WIRE__GOAL__GOAL_SIT_OUT;
    assert_request_refused(&ready, "only a step, a norm or a reduce may have a weight");
}

static void bad_batches_and_cursors_are_refused(void **state)
{
    (void)state;
    Wire__Batches batches = WIRE__BATCHES__INIT;
    Wire__Ready ready = bare_ready(WIRE__GOAL__GOAL_SIT_OUT);
    ready.batches = &batches;
    batches.batch_size = MAX_BATCH_SIZE + 1;
    struct scripted_peer peer = attached_peer();
    frame_send(peer.control, peer.round_id, &ready.base, NULL);
    assert_expelled(peer, CODE_OUT_OF_RANGE, "the batch size is 16777217");
    batches.batch_size = 1;
    assert_request_refused(&ready, "the samples have no order");
    batches.order = &(Wire__DataOrder)WIRE__DATA_ORDER__INIT;
    assert_request_refused(&ready, "the data set has 0 samples");
    batches.order->length = 5;
    batches.drawn = (uint64_t[]){0, 2};
    batches.n_drawn = 1;
    assert_request_refused(&ready, "the drawn positions are unsound");
    batches.n_drawn = 2;
    assert_request_refused(&ready, "the job has given out none");

    Wire__Record record = WIRE__RECORD__INIT;
    record.steps = (uint64_t[TEST_TENSOR_COUNT]){0};
    record.n_steps = TEST_TENSOR_COUNT;
    record.arrays = (ProtobufCBinaryData){TEST_TENSOR_COUNT, (uint8_t[TEST_TENSOR_COUNT]){0}};
    record.rules = all_under("sgd");
    record.cursor = &(Wire__DataCursor)WIRE__DATA_CURSOR__INIT;
    ready = bare_ready(WIRE__GOAL__GOAL_LOAD);
    ready.record = &record;
    assert_request_refused(&ready, "the samples have no order");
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
    assert_request_refused(&ready, "a comparison needs a value");
    ready.compared_value = &(Wire__ComparedValue)WIRE__COMPARED_VALUE__INIT;
    ready.compared_value->value = (ProtobufCBinaryData){sizeof long_value, long_value};
    assert_request_refused(&ready, "of at most 524288 bytes");

    ready = bare_ready(WIRE__GOAL__GOAL_STORE);
    assert_request_refused(&ready, "a store was asked for with no digest");
    ready.store = &(Wire__Store)WIRE__STORE__INIT;
    assert_request_refused(&ready, "dropped tensors has 0 bytes");
}

/* The lead would otherwise pass the bad answer on, and another member would fail because of it. */
static void a_bad_last_answer_is_refused(void **state)
{
    (void)state;
    Wire__Comparison__Value value = WIRE__COMPARISON__VALUE__INIT;
    Wire__Comparison__Value *values[MAX_DISTINCT_VALUES + 1];
    for (size_t i = 0; i <= MAX_DISTINCT_VALUES; i++)
        values[i] = &value;
    Wire__Comparison oversized = WIRE__COMPARISON__INIT;
    oversized.values = values;
    oversized.n_values = MAX_DISTINCT_VALUES + 1;
    const struct {
        Wire__Decision__Verdict verdict;
        Wire__Comparison *comparison;
    } cases[] = {{WIRE__DECISION__VERDICT__VERDICT_APPLY, NULL},
                 {WIRE__DECISION__VERDICT__VERDICT_DECLINED, NULL},
                 {WIRE__DECISION__VERDICT__VERDICT_MEASURED, NULL},
                 {WIRE__DECISION__VERDICT__VERDICT_COMPARED, NULL},
                 {WIRE__DECISION__VERDICT__VERDICT_COMPARED, &oversized}};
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
    struct scripted_peer peer = attached_peer();
    Wire__Collected collected = WIRE__COLLECTED__INIT;
    collected.standing = (Wire__Standing)9;
    frame_send(peer.control, peer.round_id, &collected.base, NULL);
    assert_expelled(peer, CODE_INVALID, "an unknown standing");
}

/* Sends the Join, asserts that it is refused, and makes it valid again for the next case. */
static void assert_join_refused(struct test_cluster *cluster, Wire__Join *join, const char *cause)
{
    struct link *link = test_cluster_call_lead(cluster, &METHOD_CONTROL, NULL);
    frame_send(link, (struct round_id){0}, &join->base, NULL);
    assert_ends(cluster, link, CODE_INVALID, cause);
    *join = valid_join(cluster);
}

static void bad_joins_are_refused(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_with_idle_job();
    Wire__Join join = valid_join(cluster);
    join.protocol = 99;
    assert_join_refused(cluster, &join, "protocol version 99");
    join.job = "\xff";
    assert_join_refused(cluster, &join, "not UTF-8");
    join.rank = 1;
    assert_join_refused(cluster, &join, "rank 1 is out of range");
    join.world_size = UINT32_MAX;
    assert_join_refused(cluster, &join, "over the limit of 1024");
    join.rules = all_under("adam");
    assert_join_refused(cluster, &join, "with adam, but the job has sgd for it");
    join.rules.len = 3;
    assert_join_refused(cluster, &join, "the list of rules has 3 bytes");
    join.rules.data[2] = 200;
    assert_join_refused(cluster, &join, "tensor 2 has the unknown rule 200");
    join.weight_dtype = WIRE__DTYPE__DTYPE_INT8;
    assert_join_refused(cluster, &join, "weight_dtype");
    join.trained.len = 0;
    assert_join_refused(cluster, &join, "trained tensors has 0 bytes");

    Wire__Tensor tensor = *join.tensors[1];
    Wire__Tensor *tensors[TEST_TENSOR_COUNT] = {join.tensors[0], &tensor, &tensor, join.tensors[3]};
    join.tensors = tensors;
    assert_join_refused(cluster, &join, "two tensors are named 'odd'");
    join.tensors = tensors;
    tensor.shape = (uint64_t[]){UINT64_C(1) << 32, UINT64_C(1) << 32};
    tensor.n_shape = 2;
    assert_join_refused(cluster, &join, "past the limit");
    join.tensors = tensors;
    tensor.dtype = (Wire__Dtype)-1;
    assert_join_refused(cluster, &join, "unknown type -1");
    test_cluster_free(cluster);
}

static void a_job_too_large_for_a_shard_costs_other_jobs_nothing(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_with_idle_job();
    Wire__Join join = valid_join(cluster);
    Wire__Tensor tensor = *join.tensors[0];
    tensor.shape = (uint64_t[]){MAX_MODEL_ELEMENTS};
    join.job = "huge";
    join.tensors = &(Wire__Tensor *){&tensor};
    join.n_tensors = 1;
    join.rules.len = 1;
    struct link *link = test_cluster_call_lead(cluster, &METHOD_CONTROL, NULL);
    frame_send(link, (struct round_id){0}, &join.base, NULL);
    assert_ends(cluster, link, CODE_EXHAUSTED, "4.0 TiB");
    test_cluster_free(cluster);
}

static void calls_that_open_wrongly_or_not_at_all_are_ended(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_with_idle_job();
    struct link *links[] = {test_cluster_call_lead(cluster, &METHOD_CONTROL, NULL),
                            test_cluster_call_lead(cluster, &METHOD_FOLLOW, NULL),
                            test_cluster_call_shard(cluster, 0)};
    for (size_t i = 0; i < 3; i++) {
        frame_send(links[i], (struct round_id){0}, &((Wire__Pull)WIRE__PULL__INIT).base, NULL);
        assert_ends(cluster, links[i], CODE_INVALID, "unexpected 'pull' frame");
    }
    struct link *silent = test_cluster_call_lead(cluster, &METHOD_CONTROL, NULL);
    struct link *unknown_member = test_cluster_call_shard(cluster, 0);
    frame_send(unknown_member, (struct round_id){0}, &((Wire__Attach)WIRE__ATTACH__INIT).base,
               NULL);
    test_cluster_pass_time(cluster, 30000);
    assert_ends(cluster, silent, CODE_DEADLINE, "sent nothing for 30 s");
    assert_ends(cluster, unknown_member, CODE_NOT_FOUND, "no such member");
    test_cluster_free(cluster);
}

static void a_region_needs_the_ticket_and_the_seal(void **state)
{
    (void)state;
    struct scripted_peer peer = peer_with_shm_offer();
    int unsealed = memfd_create("unsealed", MFD_CLOEXEC);
    shard_on_shm(peer.cluster->shards[0],
                 &(struct fd_message){{{peer.ticket.words[0]}}, false, unsealed, false});
    assert_null(peer.exchange->waiting);
    shard_on_shm(peer.cluster->shards[0],
                 &(struct fd_message){peer.ticket, false, unsealed, false});
    close(unsealed);
    assert_contains(((const Wire__Frame *)link_peek(peer.exchange))->mapped->refusal, "sealed");
    choose_transport(&peer, WIRE__TRANSPORT__TRANSPORT_SHARED_MEMORY);
    assert_expelled(peer, CODE_INVALID, "has not been set up");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_pushes_are_refused),
        cmocka_unit_test(frames_from_the_past_are_dropped),
        cmocka_unit_test(bad_requests_are_refused),
        cmocka_unit_test(bad_norms_are_refused),
        cmocka_unit_test(bad_weights_are_refused),
        cmocka_unit_test(bad_batches_and_cursors_are_refused),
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
