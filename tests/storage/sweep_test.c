/* Fails each write, sync, rename, read, unlink and allocation in turn, during a save, a restore and
 * a deletion. The linker sends those calls to the wrappers here. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "storage/layout.h"
#include "tests/storage/rig.h"

enum swept_call {
    WRITE,
    SYNC,
    RENAME,
    READ,
    UNLINK,
    ALLOCATE,
};

static _Atomic enum swept_call failing_call;
static atomic_int calls_until_failure;    /* 0 or less once the failure has happened */
static _Thread_local bool is_main_thread; /* only the requests' own threads meet failures */

WRAP(write);
WRAP(fsync);
WRAP(rename);
WRAP(read);
WRAP(unlink);
WRAP(malloc);
WRAP(calloc);
WRAP(reallocarray);

static bool should_fail(enum swept_call call)
{
    if (is_main_thread || call != failing_call)
        return false;
    if (--calls_until_failure != 0)
        return false;
    errno = call == ALLOCATE ? ENOMEM : EIO;
    return true;
}

ssize_t __wrap_write(int descriptor, const void *data, size_t bytes)
{
    return should_fail(WRITE) ? -1 : __real_write(descriptor, data, bytes);
}

/* No machine crashes in these tests, so a real fsync would only take time. */
int __wrap_fsync(int descriptor)
{
    (void)descriptor;
    return should_fail(SYNC) ? -1 : 0;
}

int __wrap_rename(const char *from, const char *to)
{
    return should_fail(RENAME) ? -1 : __real_rename(from, to);
}

ssize_t __wrap_read(int descriptor, void *data, size_t bytes)
{
    return should_fail(READ) ? -1 : __real_read(descriptor, data, bytes);
}

int __wrap_unlink(const char *path)
{
    return should_fail(UNLINK) ? -1 : __real_unlink(path);
}

void *__wrap_malloc(size_t bytes)
{
    return should_fail(ALLOCATE) ? NULL : __real_malloc(bytes);
}

void *__wrap_calloc(size_t items, size_t bytes)
{
    return should_fail(ALLOCATE) ? NULL : __real_calloc(items, bytes);
}

void *__wrap_reallocarray(void *memory, size_t items, size_t bytes)
{
    return should_fail(ALLOCATE) ? NULL : __real_reallocarray(memory, items, bytes);
}

/* Makes the call fail on its `turn`th use from now, counting from 1. */
static void arm(enum swept_call call, int turn)
{
    failing_call = call;
    calls_until_failure = turn;
}

/* Cancels the failure, and returns whether it has happened. */
static bool disarm(void)
{
    return atomic_exchange(&calls_until_failure, 0) <= 0;
}

static void assert_names_cause(const char *text, enum swept_call call)
{
    assert_contains(text, call == ALLOCATE ? "out of memory" : strerror(EIO));
    if (call != ALLOCATE)
        assert_contains(text, "/storage");
}

/* Opens the newest checkpoint, and compares every element with the sample at that step. */
static enum code restore(struct storage_rig *rig, uint64_t *step)
{
    if (rig_run(rig, KIND(OPEN), "job", 0) != CODE_OK)
        return rig->status.code;
    assert_string_equal(rig_checkpoint(rig, 0)->damage, "");
    uint64_t id = rig_checkpoint(rig, 0)->id;
    rig->sample.record.step = *step = rig_checkpoint(rig, 0)->step;
    for (uint32_t shard = 0; shard < rig->sample.record.map->shards; shard++)
        if (rig_read(rig, "job", id, shard) != CODE_OK)
            break;
    return rig->status.code;
}

/* Saves the sample at this step as a lead does, abandoning the save if it fails. */
static struct status save(struct storage_rig *rig, uint64_t step)
{
    rig->sample.record.step = step;
    if (rig_run(rig, KIND(BEGIN), "job", 0) != CODE_OK)
        return rig->status;
    uint64_t id = rig_checkpoint(rig, 0)->id;
    if (rig_write_and_commit(rig, "job", id) == CODE_OK)
        return rig->status;
    struct status failure = rig->status;
    assert_int_equal(rig_run(rig, KIND(ABANDON), "job", id), CODE_OK);
    return failure;
}

/* Only the newest checkpoint is kept, so each save goes on to delete the one before it. A failure
 * of that deletion goes only to the log. A save that fails at its very end may still leave a whole
 * checkpoint. */
static void sweep_saves(struct storage_rig *rig, enum swept_call call)
{
    uint64_t step = 1;
    rig_set_retention(rig, 0, 0, 1);
    assert_int_equal(save(rig, step).code, CODE_OK);
    for (int turn = 1;; turn++) {
        uint64_t next = step + 1;
        rig->log[0] = '\0';
        arm(call, turn);
        struct status outcome = save(rig, next);
        if (!disarm()) {
            assert_int_equal(outcome.code, CODE_OK);
            assert_true(turn > 2);
            return;
        }
        /* A failed allocation may have been for a log line, and then leaves no trace. */
        if (outcome.code || call != ALLOCATE)
            assert_names_cause(outcome.code ? outcome.message : rig->log, call);
        assert_null(strchr(rig_list(rig, "job"), '!'));
        assert_int_equal(restore(rig, &step), CODE_OK);
        assert_in_range(step, outcome.code ? next - 1 : next, next);
        assert_int_equal(save(rig, ++step).code, CODE_OK);
    }
}

/* A file that cannot be read just now is not damaged, and no reason to take an older one. */
static void sweep_restores(struct storage_rig *rig, enum swept_call call)
{
    assert_int_equal(save(rig, 1).code, CODE_OK);
    assert_int_equal(save(rig, 2).code, CODE_OK);
    for (int turn = 1;; turn++) {
        uint64_t step = 2;
        arm(call, turn);
        enum code code = restore(rig, &step);
        assert_int_equal(step, 2);
        if (!disarm()) {
            assert_int_equal(code, CODE_OK);
            assert_true(turn > 2);
            return;
        }
        assert_int_equal(code, call == ALLOCATE ? CODE_EXHAUSTED : CODE_UNAVAILABLE);
        assert_names_cause(rig->status.message, call);
    }
}

static void a_save_that_the_disk_fails_names_the_file_and_spares_the_last(void **state)
{
    for (enum swept_call call = WRITE; call <= RENAME; call++)
        sweep_saves(*state, call);
}

static void a_save_without_memory_says_so_and_spares_the_last(void **state)
{
    sweep_saves(*state, ALLOCATE);
}

static void a_restore_that_the_disk_fails_names_the_file(void **state)
{
    sweep_restores(*state, READ);
}

static void a_restore_without_memory_says_so(void **state)
{
    sweep_restores(*state, ALLOCATE);
}

static void a_deletion_that_is_cut_short_is_no_damage_and_is_finished_later(void **state)
{
    struct storage_rig *rig = *state;
    rig_set_retention(rig, 0, 0, 1);
    for (int turn = 1;; turn++) {
        uint64_t id = rig_save(rig, "job");
        struct path folder = layout_checkpoint("storage/job", (struct checkpoint_name){id, 1});
        arm(UNLINK, turn);
        enum code code = rig_run(rig, KIND(DELETE), "job", id);
        if (!disarm()) {
            assert_int_equal(code, CODE_OK);
            assert_true(turn > 5);
            return;
        }
        assert_int_equal(code, CODE_UNAVAILABLE);
        assert_int_equal(rig_run(rig, KIND(VERIFY), "job", 0), CODE_OK);
        for (size_t i = 0; i < rig->answer_count; i++)
            assert_string_equal(rig_checkpoint(rig, i)->damage, "");
        rig_save(rig, "job");
        assert_false(file_exists(folder.text));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_save_that_the_disk_fails_names_the_file_and_spares_the_last),
        RIG_TEST(a_save_without_memory_says_so_and_spares_the_last),
        RIG_TEST(a_restore_that_the_disk_fails_names_the_file),
        RIG_TEST(a_restore_without_memory_says_so),
        RIG_TEST(a_deletion_that_is_cut_short_is_no_damage_and_is_finished_later),
    };
    is_main_thread = true;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
