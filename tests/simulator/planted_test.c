/* Plants faults in the cores, and requires that the simulator finds each. The linker puts these
 * functions between the product's files, which have no hooks for it. */
#include "client/core/deadline.h"
#include "client/core/route.h"
#include "common/text.h"
#include "server/core/lead/job.h"
#include "server/core/shard/round.h"
#include "tests/check.h"
#include "tests/simulator/state.h"

enum {
    SEEDS = 2000
};

static enum plant {
    NOTHING,
    WRONG_DIVISOR,
    APPLIED_TWICE,
    STALE_PUSH,
    DROPPED_REMINDER,
    TORN_SNAPSHOT,
    NOTHING_PARKED,
    NO_DEADLINE,
    LOST_BET_CONFIRMED,
    GUESS_UNCHECKED,
    HASTY_FORWARD,
} planted;

static bool reminding;
static uint64_t last_seat;

WRAP(frame_send);
WRAP(batch_end);
WRAP(round_add_push);
WRAP(job_remind);
WRAP(holds_make_way);
WRAP(saves_park);
WRAP(deadline_is_due);
WRAP(bet_is_won);
WRAP(route_check_guesses);
WRAP(route_has_collected);

void __wrap_frame_send(struct link *link, struct stamp stamp, const ProtobufCMessage *body,
                       const struct payload *payload)
{
    bool is_decision = body->descriptor == &wire__decision__descriptor;
    if (!(planted == DROPPED_REMINDER && reminding && is_decision))
        __real_frame_send(link, stamp, body, payload);
}

uint64_t __wrap_batch_end(struct batch *batch)
{
    struct device *device = batch->device;
    /* It shows only in a step that is made short-handed. */
    if (planted == WRONG_DIVISOR && batch->operation.scale == 1)
        batch->operation.scale = (float)(1.0 / world.setting.world_size);
    if (planted == APPLIED_TWICE && batch->operation.kind == OPERATION_UPDATE && one_in(100))
        device->ops->update(device, batch->tasks, batch->task_count, batch->operation.scale);
    return __real_batch_end(batch);
}

/* In a second attempt, the shard sums what the first member pushed last, if that fits. */
enum push_outcome __wrap_round_add_push(struct round *round, size_t index,
                                        const struct message *message, struct status *status)
{
    static float last[MAX_ELEMENTS];
    static uint64_t last_bytes;
    const Wire__Frame *frame = message_frame(message);
    uint64_t bytes = message->payload.bytes;
    uint64_t seat = round->contributions[index].seat->id;
    if (planted != STALE_PUSH || index > 0 || bytes == 0 || frame->push->assign)
        return __real_round_add_push(round, index, message, status);
    if (frame->attempt > 0 && seat == last_seat && bytes == last_bytes) {
        struct message stale = *message;
        stale.payload = (struct payload){&(struct iovec){last, bytes}, 1, bytes, NULL};
        return __real_round_add_push(round, index, &stale, status);
    }
    payload_copy(&(struct payload_reader){.payload = &message->payload}, last, bytes);
    last_bytes = bytes;
    last_seat = seat;
    return __real_round_add_push(round, index, message, status);
}

void __wrap_job_remind(struct job *job, struct link *shard)
{
    reminding = true;
    __real_job_remind(job, shard);
    reminding = false;
}

void __wrap_holds_make_way(struct job *job)
{
    if (planted != TORN_SNAPSHOT)
        __real_holds_make_way(job);
}

bool __wrap_saves_park(struct job *job)
{
    return planted == NOTHING_PARKED || __real_saves_park(job);
}

bool __wrap_deadline_is_due(const struct deadline *deadline, uint64_t now_ms)
{
    return planted != NO_DEADLINE && __real_deadline_is_due(deadline, now_ms);
}

bool __wrap_bet_is_won(const struct round *round, const Wire__Ready *plan)
{
    return (planted == LOST_BET_CONFIRMED && round->bet.open) || __real_bet_is_won(round, plan);
}

bool __wrap_route_check_guesses(struct route *route, struct status *status)
{
    if (planted == GUESS_UNCHECKED)
        route->checksum = route->unchecked = 0;
    return __real_route_check_guesses(route, status);
}

bool __wrap_route_has_collected(const struct route *route, size_t count)
{
    return __real_route_has_collected(route, count - (planted == HASTY_FORWARD));
}

static bool holds(uint64_t seed, enum plant plant)
{
    planted = plant;
    last_seat = 0;
    world_begin(seed, false);
    return world_run();
}

/* Some seed must fail in the given way, do so again when it is replayed, and pass without it. */
static void assert_found(enum plant plant, const char *symptom)
{
    uint64_t seed = 1;
    while (holds(seed, plant) || !strstr(world.violation, symptom))
        assert_in_range(++seed, 1, SEEDS);
    char violation[sizeof world.violation];
    uint64_t found_ms = world.now_ms;
    text_format(violation, sizeof violation, "%s", world.violation);
    print_message("seed %zu: %s\n", (size_t)seed, violation);
    assert_true(holds(seed, NOTHING));
    assert_false(holds(seed, plant));
    assert_string_equal(world.violation, violation);
    assert_int_equal(world.now_ms, found_ms);
}

static void a_mean_over_the_world_size_is_found(void **state)
{
    (void)state;
    assert_found(WRONG_DIVISOR, "holds weights that are not the job's");
}

static void a_decision_applied_twice_is_found(void **state)
{
    (void)state;
    assert_found(APPLIED_TWICE, "holds weights that are not the job's");
}

static void a_stale_push_that_is_summed_is_found(void **state)
{
    (void)state;
    assert_found(STALE_PUSH, "holds weights that are not the job's");
}

static void a_dropped_reminder_is_found(void **state)
{
    (void)state;
    assert_found(DROPPED_REMINDER, "holds weights that are not the job's");
}

static void a_torn_snapshot_is_found_in_a_read_and_in_a_checkpoint(void **state)
{
    (void)state;
    assert_found(TORN_SNAPSHOT, "got no one state");
    assert_found(TORN_SNAPSHOT, "is of no one state");
}

static void a_planned_restart_that_loses_steps_is_found(void **state)
{
    (void)state;
    assert_found(NOTHING_PARKED, "a planned restart lost steps");
}

static void a_wait_with_no_deadline_is_found(void **state)
{
    (void)state;
    assert_found(NO_DEADLINE, "waits past its deadline");
}

static void early_weights_that_are_wrongly_confirmed_are_found(void **state)
{
    (void)state;
    assert_found(LOST_BET_CONFIRMED, "holds weights that are not the job's");
}

static void an_early_push_that_is_not_checked_is_found(void **state)
{
    (void)state;
    assert_found(GUESS_UNCHECKED, "holds weights that are not the job's");
}

static void a_forward_pass_that_outruns_its_weights_is_found(void **state)
{
    (void)state;
    assert_found(HASTY_FORWARD, "before it had come");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mean_over_the_world_size_is_found),
        cmocka_unit_test(a_decision_applied_twice_is_found),
        cmocka_unit_test(a_stale_push_that_is_summed_is_found),
        cmocka_unit_test(a_dropped_reminder_is_found),
        cmocka_unit_test(a_torn_snapshot_is_found_in_a_read_and_in_a_checkpoint),
        cmocka_unit_test(a_planned_restart_that_loses_steps_is_found),
        cmocka_unit_test(a_wait_with_no_deadline_is_found),
        cmocka_unit_test(early_weights_that_are_wrongly_confirmed_are_found),
        cmocka_unit_test(an_early_push_that_is_not_checked_is_found),
        cmocka_unit_test(a_forward_pass_that_outruns_its_weights_is_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
