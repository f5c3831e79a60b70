/* Fails each allocation of a simulated run in turn. The simulator then requires what it always
 * does: whole steps, errors that have a cause, and progress afterwards. Nothing may be left over.
 *
 * Given a number as its argument, the program traces the runs in which that allocation fails. */
#include <stdlib.h>

#include "tests/check.h"
#include "tests/simulator/schedule.h"
#include "tests/simulator/simulation.h"

/* A run takes ten times as long under AddressSanitizer. Leaks are counted without it too. */
#ifdef __SANITIZE_ADDRESS__
#define STRIDE 5
#else
#define STRIDE 1
#endif

static uint64_t until_failure; /* 0 for never */
static int64_t outstanding;
static uint64_t traced;

WRAP(malloc);
WRAP(calloc);
WRAP(realloc);
WRAP(reallocarray);
WRAP(aligned_alloc); /* which is where the device's memory comes from */
WRAP(free);

static bool is_refused(void)
{
    if (world.in_harness || until_failure == 0)
        return false;
    until_failure--;
    if (until_failure > 0)
        return false;
    trace("fault", "an allocation fails");
    world.short_of_memory = world.disrupted = true;
    return true;
}

static void *count(void *memory, bool fresh)
{
    outstanding += memory && fresh;
    return memory;
}

void *__wrap_malloc(size_t bytes)
{
    return is_refused() ? NULL : count(__real_malloc(bytes), true);
}

void *__wrap_calloc(size_t items, size_t bytes)
{
    return is_refused() ? NULL : count(__real_calloc(items, bytes), true);
}

void *__wrap_realloc(void *memory, size_t bytes)
{
    return is_refused() ? NULL : count(__real_realloc(memory, bytes), !memory);
}

void *__wrap_reallocarray(void *memory, size_t items, size_t bytes)
{
    return is_refused() ? NULL : count(__real_reallocarray(memory, items, bytes), !memory);
}

void *__wrap_aligned_alloc(size_t alignment, size_t bytes)
{
    return is_refused() ? NULL : count(__real_aligned_alloc(alignment, bytes), true);
}

void __wrap_free(void *memory)
{
    outstanding -= memory != NULL;
    __real_free(memory);
}

/* Runs a seed with its `allocation`-th allocation failed. Returns whether the run had that many. */
static bool run_failing(uint64_t seed, const struct scenario *scenario, uint64_t allocation)
{
    simulation_begin(seed, allocation > 0 && allocation == traced);
    world.scenario = *scenario;
    int64_t before = outstanding;
    until_failure = allocation;
    bool passed = simulation_run();
    until_failure = 0;
    if (!passed || outstanding != before)
        fail_msg("with allocation %zu failed, %zd are left over: %s", (size_t)allocation,
                 (ssize_t)(outstanding - before), world.violation);
    return world.short_of_memory;
}

static bool has_seen(const enum sim_event *events)
{
    while (*events != EVENTS && world.events[*events] > 0)
        events++;
    return *events == EVENTS;
}

/* Fails each allocation of the first seed whose undisturbed run has all of `events`. That list ends
 * with EVENTS. */
static void sweep(struct scenario scenario, const enum sim_event *events)
{
    scenario.storage = scenario.momentum = true;
    scenario.timeout_ms = 25000;
    scenario.latency_ms = 1;
    uint64_t seed = 0;
    do {
        assert_in_range(++seed, 1, 1000);
        run_failing(seed, &scenario, 0);
    } while (!has_seen(events));
    uint64_t allocation = 1;
    while (run_failing(seed, &scenario, allocation))
        allocation += STRIDE;
    print_message("%zu allocations were failed in turn\n", (size_t)(allocation - 1) / STRIDE);
    assert_true(allocation > 100);
}

static void two_trainers_join_step_and_are_read(void **state)
{
    (void)state;
    sweep((struct scenario){.shards = 2, .world_size = 2, .regions = true, .unusual_odds = 1000},
          (enum sim_event[]){SEEN_STEP, SEEN_REGION, SEEN_READ, EVENTS});
}

static void whole_tensors_are_placed_and_stepped(void **state)
{
    (void)state;
    sweep((struct scenario){.shards = 2, .world_size = 1, .whole_tensors = 9, .unusual_odds = 1000},
          (enum sim_event[]){SEEN_WHOLE_TENSOR, EVENTS});
}

static void optimizer_state_is_committed_saved_loaded_and_read(void **state)
{
    (void)state;
    static const enum sim_event scripted_faults[] = {FAULT_SAVE, FAULT_RESTORE_CHECKPOINT,
                                                     FAULT_READ};
    sweep((struct scenario){.shards = 1,
                            .world_size = 1,
                            .regions = true,
                            .trainer_tensors = 3,
                            .optimizer_state = true,
                            .unusual_odds = 6,
                            .scripted_faults = scripted_faults,
                            .fault_count = 3},
          (enum sim_event[]){SEEN_STATE_RING, SEEN_ROLLBACK, SEEN_LOAD, SEEN_STATE_FETCH, EVENTS});
}

static void a_job_is_saved_restarted_and_restored(void **state)
{
    (void)state;
    static const enum sim_event scripted_faults[] = {
        FAULT_SAVE, FAULT_STOP, FAULT_RESTORE_CHECKPOINT, FAULT_RESTORE, FAULT_CONSOLIDATE};
    sweep((struct scenario){.shards = 2,
                            .world_size = 1,
                            .data_length = 2,
                            .data_epochs = 1,
                            .unusual_odds = 1000,
                            .scripted_faults = scripted_faults,
                            .fault_count = 5},
          (enum sim_event[]){SEEN_PARKED, SEEN_RELOAD, SEEN_ROLLBACK, SEEN_RESTORE, SEEN_REJOINED,
                             EVENTS});
}

static void a_member_clips_and_loads_while_saves_fall_due(void **state)
{
    (void)state;
    static const enum sim_event scripted_faults[] = {FAULT_STATUS, FAULT_READ};
    sweep((struct scenario){.shards = 2,
                            .world_size = 1,
                            .save_every_steps = 1,
                            .unusual_odds = 3,
                            .scripted_faults = scripted_faults,
                            .fault_count = 2},
          (enum sim_event[]){SEEN_CLIP, SEEN_LOAD, SEEN_CHECKPOINT, SEEN_SNAPSHOT_COPIED, EVENTS});
}

static void two_trainers_reduce_compare_store_and_edit(void **state)
{
    (void)state;
    sweep(
        (struct scenario){
            .shards = 1, .world_size = 2, .unusual_odds = 1000, .call_kinds = UINT32_MAX},
        (enum sim_event[]){SEEN_REDUCE, SEEN_COMPARISON, SEEN_STORE, SEEN_EDIT, SEEN_GIVEN_FACTOR,
                           SEEN_LATER_CLIP, EVENTS});
}

static void a_trainer_draws_batches_and_weighs_its_gradients(void **state)
{
    (void)state;
    sweep((struct scenario){.shards = 1,
                            .world_size = 1,
                            .weighted = true,
                            .data_length = 12,
                            .data_epochs = 1,
                            .unusual_odds = 1000,
                            .call_kinds = 1U << CALLS_REDUCE},
          (enum sim_event[]){SEEN_WEIGHTED_STEP, SEEN_REDUCE, SEEN_PREFETCHED, EVENTS});
}

int main(int count, char **arguments)
{
    traced = count > 1 ? strtoull(arguments[1], NULL, 10) : 0;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_trainers_join_step_and_are_read),
        cmocka_unit_test(whole_tensors_are_placed_and_stepped),
        cmocka_unit_test(optimizer_state_is_committed_saved_loaded_and_read),
        cmocka_unit_test(a_job_is_saved_restarted_and_restored),
        cmocka_unit_test(a_member_clips_and_loads_while_saves_fall_due),
        cmocka_unit_test(two_trainers_reduce_compare_store_and_edit),
        cmocka_unit_test(a_trainer_draws_batches_and_weighs_its_gradients),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
