/* Plants illegal states in one shard's partition of a job. Each must trip the invariant that names
 * it, end that job with an internal error, and leave another job training. */
#include <stddef.h>
#include <string.h>

#include "server/shard/invariants.h"
#include "server/shard/partition.h"
#include "tests/core/test_cluster.h"

enum {
    SHARDS = 2,
    PLANTED_SHARD = 1,
    MEMBERS = 2, /* of the job "job"; the cluster's next trainer is alone in the job "other" */
};

/* What the planted shard has sent the lead since watch_planted_shard(). */
static struct {
    const struct link_carrier *real_carrier;
    struct link_carrier carrier;
    size_t votes;
    size_t invariant_reports;
} watched;

static void send_watched(struct link *link, const ProtobufCMessage *body,
                         const struct payload *payload)
{
    const Wire__Frame *frame = (const Wire__Frame *)body;
    if (frame->body_case == WIRE__FRAME__BODY_VOTE)
        watched.votes++;
    if (frame->body_case == WIRE__FRAME__BODY_FAULT_REPORT) {
        assert_true(frame->fault_report->broken_invariant);
        assert_int_equal(frame->fault_report->session, 0);
        watched.invariant_reports++;
    }
    watched.real_carrier->send(link, body, payload);
}

static void watch_planted_shard(const struct partition *partition)
{
    struct link *lead = partition->context->lead;
    watched.votes = 0;
    watched.invariant_reports = 0;
    watched.real_carrier = lead->carrier;
    watched.carrier = *lead->carrier;
    watched.carrier.send = send_watched;
    lead->carrier = &watched.carrier;
}

/* Returns the planted shard's partition of "job", or NULL. The shard has no hook for tests, but
 * each of its trace states points to the name inside a partition. */
static struct partition *find_partition(const struct test_cluster *cluster)
{
    struct trace_state states[2];
    size_t count = shard_trace_states(cluster->shards[PLANTED_SHARD], states, 2);
    for (size_t i = 0; i < count; i++)
        if (strcmp(states[i].job, "job") == 0)
            return (void *)(states[i].job - offsetof(struct partition, name));
    return NULL;
}

/* The test cluster's shards are at "s:1" and "s:2". */
static struct link *dial(void *cluster, const char *address, const struct rpc_method *method)
{
    if (method == &METHOD_EXCHANGE)
        return test_cluster_call_shard(cluster, strcmp(address, "s:2") == 0 ? 1 : 0);
    return test_cluster_call_lead(cluster, method, NULL);
}

/* Adds the only trainer of the job "other". test_cluster_join() makes its model and buffers, but
 * always joins "job", so its core is replaced before the lead has heard of it. */
static void join_other_job(struct test_cluster *cluster)
{
    struct test_trainer *trainer =
        test_cluster_join(cluster, (struct test_join_options){.world_size = 1});
    test_trainer_kill(trainer);
    struct trainer_setup setup = {.job = "other",
                                  .address = "s:1",
                                  .process = "test",
                                  .world_size = 1,
                                  .timeout_ms = TEST_TIMEOUT_MS,
                                  .spec = &trainer->spec,
                                  .device = cluster->device,
                                  .log = find_partition(cluster)->context->setup.log,
                                  .dialler = {dial, cluster}};
    struct status status;
    trainer->core = trainer_join(&setup, &trainer->arrays, cluster->now_ms, &status);
    assert_non_null(trainer->core);
    test_cluster_settle(cluster);
    assert_trainer_has(trainer, 0, 100);
}

static void begin_step(struct test_cluster *cluster, size_t trainer)
{
    test_trainer_fill(&cluster->trainers[trainer], 1);
    test_trainer_step(cluster, &cluster->trainers[trainer]);
}

/* Returns a cluster with both jobs, in which "job" has made a step and begun its second. */
static struct test_cluster *cluster_in_second_step(void)
{
    struct test_cluster *cluster = test_cluster_new(SHARDS, 0);
    test_cluster_join_all(cluster, MEMBERS, 0);
    join_other_job(cluster);
    for (size_t rank = 0; rank < MEMBERS; rank++)
        begin_step(cluster, rank);
    test_cluster_settle(cluster);
    for (size_t rank = 0; rank < MEMBERS; rank++) {
        assert_trainer_has(&cluster->trainers[rank], 1, 99);
        begin_step(cluster, rank);
    }
    return cluster;
}

/* Polls the cluster until the partition's round is in `phase`. */
static void poll_until(struct test_cluster *cluster, const struct partition *partition,
                       enum round_phase phase)
{
    for (int polls = 0; partition->round.phase != phase; polls++) {
        assert_true(polls < 1000);
        test_cluster_poll(cluster);
    }
    assert_null(partition_broken_invariant(partition));
}

/* Asserts that the planted state ends "job" by the name of `invariant`, and only that job. Frees
 * the cluster. */
static void assert_only_planted_job_fails(struct test_cluster *cluster, const char *invariant)
{
    test_cluster_settle(cluster);
    assert_null(find_partition(cluster));
    assert_int_equal(watched.invariant_reports, 1);
    assert_int_equal(watched.votes, 0);
    assert_non_null(strstr(cluster->log, invariant));
    for (size_t rank = 0; rank < MEMBERS; rank++)
        assert_status(trainer_failure(cluster->trainers[rank].core), CODE_INTERNAL, invariant);

    begin_step(cluster, MEMBERS);
    test_cluster_settle(cluster);
    assert_trainer_has(&cluster->trainers[MEMBERS], 1, 99);
    test_cluster_free(cluster);
}

static void a_shard_that_lacks_a_push_does_not_vote(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_second_step();
    struct partition *partition = find_partition(cluster);
    watch_planted_shard(partition);

    /* The lead sends the plan once every member is ready, which is before the pushes are in. */
    for (int polls = 0; !partition->round.plan; polls++) {
        assert_true(polls < 1000);
        test_cluster_poll(cluster);
    }
    assert_int_equal(partition->round.phase, ROUND_GATHERING);
    partition->round.phase = ROUND_MEASURING;
    assert_only_planted_job_fails(cluster, "a vote needs every member's whole push");
}

static void a_shard_that_lacks_the_plan_does_not_vote(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_second_step();
    struct partition *partition = find_partition(cluster);
    watch_planted_shard(partition);
    partition->round.phase = ROUND_MEASURING;
    shard_poll(cluster->shards[PLANTED_SHARD], cluster->now_ms);
    assert_only_planted_job_fails(cluster, "a vote needs the plan");
}

static void weights_are_not_sent_before_they_are_applied(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_second_step();
    struct partition *partition = find_partition(cluster);
    poll_until(cluster, partition, ROUND_APPLYING);
    watch_planted_shard(partition);
    partition->sessions[0]->cursor.next = partition->round.applied + 1;
    assert_only_planted_job_fails(cluster,
                                  "a bucket's new weights are sent only after they are applied");
}

static void a_session_that_is_closed_has_no_link(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_second_step();
    struct partition *partition = find_partition(cluster);
    watch_planted_shard(partition);
    partition->sessions[1]->phase = SESSION_CLOSED;
    assert_only_planted_job_fails(cluster,
                                  "a session has a link from its Attach until it is closed");
}

static void an_import_that_no_load_began_is_found(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_second_step();
    struct partition *partition = find_partition(cluster);
    watch_planted_shard(partition);
    partition->import.phase = STATE_IMPORT_FULL;
    assert_only_planted_job_fails(cluster, "an import needs the lead's Load");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_shard_that_lacks_a_push_does_not_vote),
        cmocka_unit_test(a_shard_that_lacks_the_plan_does_not_vote),
        cmocka_unit_test(weights_are_not_sent_before_they_are_applied),
        cmocka_unit_test(a_session_that_is_closed_has_no_link),
        cmocka_unit_test(an_import_that_no_load_began_is_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
