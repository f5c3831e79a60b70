/* Plants illegal states in a job at the lead, and requires that an invariant fails the job before
 * the shards or the storage are told to change anything. */
#include "server/lead/drain.h"
#include "server/lead/job/job.h"
#include "tests/core/test_cluster.h"

/* The far end of the lead's latest request to the storage, which never answers. */
static struct link *storage_request;

static struct link *call_storage(void *context)
{
    (void)context;
    struct link *near;
    link_close(storage_request, NULL);
    assert_true(
        link_pair(&wire__frame__descriptor, &wire__frame__descriptor, &near, &storage_request));
    return near;
}

static Wire__StorageRequest__Kind latest_storage_request(void)
{
    assert_non_null(storage_request);
    return message_frame(storage_request->waiting)->storage_request->kind;
}

static void begin_step(struct test_cluster *cluster)
{
    for (size_t rank = 0; rank < 2; rank++) {
        test_trainer_fill(&cluster->trainers[rank], 1);
        test_trainer_step(cluster, &cluster->trainers[rank]);
    }
}

/* Returns a cluster with a storage, whose two trainers have made one step. */
static struct test_cluster *cluster_at_step_one(void)
{
    struct test_cluster *cluster = test_cluster_new(2, 1);
    test_cluster_join_all(cluster, 2, 0);
    begin_step(cluster);
    test_cluster_settle(cluster);
    assert_job_has(cluster, 1, 99);
    test_cluster_job(cluster)->cluster->setup.storage.call = call_storage;
    return cluster;
}

static void free_cluster(struct test_cluster *cluster)
{
    test_cluster_free(cluster);
    link_close(storage_request, NULL);
    storage_request = NULL;
}

static void assert_job_failed(struct test_cluster *cluster, const char *invariant)
{
    test_cluster_settle(cluster);
    for (size_t rank = 0; rank < 2; rank++)
        assert_status(trainer_failure(cluster->trainers[rank].core), CODE_INTERNAL, invariant);
    struct message *message = test_cluster_status(cluster);
    const Wire__JobStatus *job = ((const Wire__GetStatusResponse *)message->body)->jobs[0];
    assert_int_equal(job->phase, WIRE__JOB_STATUS__PHASE__PHASE_FAILED);
    assert_contains(job->waiting_for, invariant);
    assert_int_equal(job->step, 1);
    assert_int_equal(job->shard_bytes[0] + job->shard_bytes[1], 0);
    message_free(message);
}

static void plant_resident_without_partitions(struct job *job)
{
    job->partitions.phase = PARTITIONS_CREATING;
}

static void plant_failure_in_a_sound_job(struct job *job)
{
    job->residency.failure.code = CODE_DATA_LOSS;
}

static void plant_return_to_empty(struct job *job)
{
    residency_set_state(job, JOB_EMPTY, NULL);
}

static void plant_plan_without_request(struct job *job)
{
    member_plan_request(job, job->members.by_rank[1]);
}

static void plant_wrong_member_count(struct job *job)
{
    job->members.count--;
}

static void plant_wrong_rank(struct job *job)
{
    job->members.by_rank[0]->rank = 1;
}

static void plant_lost_session(struct job *job)
{
    job->members.by_rank[0]->session = 0;
}

static void plant_vote_without_plan(struct job *job)
{
    shard_set_add(&job->round.tally.votes, 0);
}

static void plant_assignment_without_cursor(struct job *job)
{
    sampling_replace(job, sampling_new_assignment(NULL));
}

static void plant_repeated_round(struct job *job)
{
    job->round.last_decision_id = job->round.id;
}

static void each_illegal_state_fails_the_job_and_is_named(void **state)
{
    (void)state;
    static const struct {
        void (*plant)(struct job *job);
        const char *invariant;
    } cases[] = {
        {plant_resident_without_partitions, "a resident job has a partition on every shard"},
        {plant_failure_in_a_sound_job, "a failure to report if and only if it has failed"},
        {plant_return_to_empty, "a job's state changes only by the listed transitions"},
        {plant_plan_without_request, "a member's state changes only by the listed transitions"},
        {plant_wrong_member_count, "the count of members is that of the table"},
        {plant_wrong_rank, "a member is listed under its own rank"},
        {plant_lost_session, "a member has a session id once it has been admitted"},
        {plant_vote_without_plan, "a vote is on a plan"},
        {plant_assignment_without_cursor, "an assignment has a cursor"},
        {plant_repeated_round, "the open round comes after the last decided one"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct test_cluster *cluster = cluster_at_step_one();
        cases[i].plant(test_cluster_job(cluster));
        begin_step(cluster);
        assert_job_failed(cluster, cases[i].invariant);
        free_cluster(cluster);
    }
}

static void a_step_is_not_decided_without_every_vote(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_at_step_one();
    struct job *job = test_cluster_job(cluster);
    begin_step(cluster);
    while (!job_plan(job))
        test_cluster_poll(cluster);
    /* The count says that both shards have voted, though neither has. */
    job->round.tally.votes.count = 2;
    lead_poll(cluster->lead, cluster->now_ms);
    assert_job_failed(cluster, "a decision has every shard's vote");
    free_cluster(cluster);
}

static struct link *ask_for_checkpoint(struct test_cluster *cluster)
{
    Wire__SaveCheckpointRequest request = WIRE__SAVE_CHECKPOINT_REQUEST__INIT;
    struct link *call = test_cluster_call_lead(cluster, &METHOD_SAVE_CHECKPOINT, &request.base);
    lead_poll(cluster->lead, cluster->now_ms);
    assert_int_equal(test_cluster_job(cluster)->save_callers.count, 1);
    assert_null(storage_request);
    return call;
}

static void a_broken_job_is_not_saved(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_at_step_one();
    struct link *call = ask_for_checkpoint(cluster);
    test_cluster_settle(cluster);
    assert_int_equal(latest_storage_request(), WIRE__STORAGE_REQUEST__KIND__KIND_BEGIN);
    link_close(call, NULL);
    free_cluster(cluster);

    cluster = cluster_at_step_one();
    call = ask_for_checkpoint(cluster);
    plant_vote_without_plan(test_cluster_job(cluster));
    test_cluster_pass_time(cluster, 60000);
    assert_null(storage_request);
    assert_status(&call->status, CODE_INTERNAL, "a vote is on a plan");
    link_close(call, NULL);
    free_cluster(cluster);
}

static void a_resume_of_a_broken_job_opens_its_checkpoint(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_at_step_one();
    plant_vote_without_plan(test_cluster_job(cluster));
    begin_step(cluster);
    assert_job_failed(cluster, "start its trainers with resume");
    test_cluster_join(cluster, (struct test_join_options){.world_size = 1, .resume = true});
    test_cluster_settle(cluster);
    assert_int_equal(latest_storage_request(), WIRE__STORAGE_REQUEST__KIND__KIND_OPEN);
    free_cluster(cluster);
}

static void a_stop_that_meets_a_broken_job_reports_it(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_at_step_one();
    plant_vote_without_plan(test_cluster_job(cluster));
    Wire__Drain drain = WIRE__DRAIN__INIT;
    drain.timeout_ms = 1000;
    struct cluster *lead = test_cluster_job(cluster)->cluster;
    cluster_drain_begin(lead, 1, &drain);
    lead_poll(cluster->lead, cluster->now_ms);
    assert_status(&lead->drain.failure, CODE_INTERNAL, "a vote is on a plan");
    free_cluster(cluster);
}

static const uint64_t FORMER_EPOCH = 77;

static void turn_vote_into_fault_report(Wire__Frame *frame)
{
    static Wire__Error error = WIRE__ERROR__INIT;
    static Wire__FaultReport report = WIRE__FAULT_REPORT__INIT;
    assert_int_equal(frame->body_case, WIRE__FRAME__BODY_VOTE);
    error.code = CODE_INTERNAL;
    error.message = "a shard's invariant";
    report.error = &error;
    report.broken_invariant = true;
    frame->epoch = FORMER_EPOCH;
    frame->body_case = WIRE__FRAME__BODY_FAULT_REPORT;
    frame->fault_report = &report;
}

/* The shard has dropped its partition before it has read the lead's CommitLoad. */
static void a_shards_fault_counts_under_the_former_epoch(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_at_step_one();
    test_cluster_job(cluster)->round.former_epoch = FORMER_EPOCH;
    struct link *link = test_cluster_job(cluster)->cluster->peers[0].link;
    begin_step(cluster);
    for (int polls = 0; !link->waiting; polls++) {
        assert_in_range(polls, 0, 1000);
        if (!job_plan(test_cluster_job(cluster)))
            lead_poll(cluster->lead, cluster->now_ms);
        for (size_t rank = 0; rank < 2; rank++)
            trainer_poll(cluster->trainers[rank].core, cluster->now_ms);
        shard_poll(cluster->shards[0], cluster->now_ms);
    }
    turn_vote_into_fault_report((Wire__Frame *)link->waiting->body);
    assert_job_failed(cluster, "a shard's invariant");
    free_cluster(cluster);
}

static void a_vote_on_a_load_is_refused(void **state)
{
    (void)state;
    Wire__Ready ready = WIRE__READY__INIT;
    ready.goal = WIRE__GOAL__GOAL_LOAD;
    Wire__Frame frame = WIRE__FRAME__INIT;
    frame.body_case = WIRE__FRAME__BODY_READY;
    frame.ready = &ready;
    struct vote_tally tally = {0};
    vote_tally_set_plan(&tally, message_clone(&frame.base), TEST_TENSOR_COUNT);
    Wire__Vote vote = WIRE__VOTE__INIT;
    struct status status;
    assert_false(vote_tally_add_vote(&tally, 0, &vote, &status));
    assert_status(&status, CODE_INVALID, "not asked for");
    vote_tally_clear(&tally);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_illegal_state_fails_the_job_and_is_named),
        cmocka_unit_test(a_step_is_not_decided_without_every_vote),
        cmocka_unit_test(a_broken_job_is_not_saved),
        cmocka_unit_test(a_resume_of_a_broken_job_opens_its_checkpoint),
        cmocka_unit_test(a_stop_that_meets_a_broken_job_reports_it),
        cmocka_unit_test(a_shards_fault_counts_under_the_former_epoch),
        cmocka_unit_test(a_vote_on_a_load_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
