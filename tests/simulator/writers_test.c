/* Runs the world of several writers, and requires that it finds each fault that is planted in the
 * storage's code. WRITERS_SEEDS in the environment asks for a longer run. */
#include <stdlib.h>

#include "storage/catalog.h"
#include "storage/retention.h"
#include "tests/check.h"
#include "tests/simulator/writers.h"

enum {
    SEEDS = 300,
    SEEDS_PER_FAULT = 2000,
};

static enum storage_fault {
    NOTHING,
    HIGHEST_IDS_KEPT,
    HEALTH_IGNORED,
    CLAIM_UNCHECKED,
    CLEARING_UNCHECKED,
} planted;

WRAP(retention_decide);
WRAP(catalog_load);
WRAP(stored_list_again);

bool __wrap_retention_decide(struct retention counts, struct summaries whole,
                             const struct summary *saved, bool *deletable)
{
    for (size_t i = 0; planted == HEALTH_IGNORED && i < whole.count; i++)
        ((struct summary *)whole.items)[i].health = HEALTH_SOUND;
    bool ok = __real_retention_decide(counts, whole, saved, deletable);
    for (size_t i = 0; planted == HIGHEST_IDS_KEPT && i < whole.count; i++)
        deletable[i] = i + counts.trial_latest < whole.count;
    return ok;
}

/* The catalogue misses the folders that hold nothing but a claim. */
bool __wrap_catalog_load(struct catalog *catalog, const struct blob_store *blobs,
                         struct status *status)
{
    bool ok = __real_catalog_load(catalog, blobs, status);
    while (ok && planted == CLAIM_UNCHECKED && catalog->count > 0 &&
           catalog->checkpoints[catalog->count - 1].file_count <= 2) {
        catalog->count--;
        catalog->last_id =
            catalog->count > 0 ? catalog->checkpoints[catalog->count - 1].name.id : 0;
    }
    return ok;
}

/* The second listing misses a manifest that has been written since the job's folder was listed. */
bool __wrap_stored_list_again(const struct stored_checkpoint *stored,
                              const struct blob_store *blobs, struct listing *listing,
                              struct stored_checkpoint *again, struct status *status)
{
    bool ok = __real_stored_list_again(stored, blobs, listing, again, status);
    if (planted != CLEARING_UNCHECKED || stored_is_finished(stored))
        return ok;
    const char *const signs_of_commit[] = {MANIFEST_FILE, FINISHED_FILE};
    for (size_t i = 0; i < 2; i++) {
        struct listing_item *file = (struct listing_item *)stored_file(again, signs_of_commit[i]);
        if (file)
            file->name[0] = '.';
    }
    return ok;
}

static void saved_work_stays_saved(void **state)
{
    (void)state;
    const char *asked = getenv("WRITERS_SEEDS");
    uint64_t seeds = asked ? strtoull(asked, NULL, 10) : SEEDS;
    for (uint64_t seed = 1; seed <= seeds; seed++) {
        const char *violation = writers_run(seed);
        if (violation)
            fail_msg("seed %llu: %s", (unsigned long long)seed, violation);
    }
    const struct writers_seen *seen = &writers_seen;
    const uint64_t counts[] = {seen->saves,    seen->reruns,          seen->stale_saves,
                               seen->refusals, seen->restores,        seen->deletes,
                               seen->outages,  seen->unhealthy_saves, seen->cleared_saves};
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
        assert_in_range(counts[i], 10, UINT32_MAX);
}

static void assert_found(enum storage_fault fault, const char *words)
{
    const char *violation = NULL;
    planted = fault;
    for (uint64_t seed = 1; !(violation && strstr(violation, words)) && seed <= SEEDS_PER_FAULT;
         seed++)
        violation = writers_run(seed);
    planted = NOTHING;
    assert_non_null(violation);
    assert_contains(violation, words);
}

static void retention_that_trusts_the_highest_ids_is_found(void **state)
{
    (void)state;
    assert_found(HIGHEST_IDS_KEPT, "is lost");
}

static void retention_that_lets_a_diverged_state_count_is_found(void **state)
{
    (void)state;
    assert_found(HEALTH_IGNORED, "is lost");
}

static void an_id_that_is_taken_twice_is_found(void **state)
{
    (void)state;
    assert_found(CLAIM_UNCHECKED, "two checkpoints have the id");
}

static void clearing_that_misses_a_commit_is_found(void **state)
{
    (void)state;
    assert_found(CLEARING_UNCHECKED, "is lost");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(saved_work_stays_saved),
        cmocka_unit_test(retention_that_trusts_the_highest_ids_is_found),
        cmocka_unit_test(retention_that_lets_a_diverged_state_count_is_found),
        cmocka_unit_test(an_id_that_is_taken_twice_is_found),
        cmocka_unit_test(clearing_that_misses_a_commit_is_found),
    };
#ifdef __SANITIZE_ADDRESS__
    /* Planted faults test the simulator's checks, so a sanitizer would add only time. */
    cmocka_set_skip_filter("*_is_found");
#endif
    return cmocka_run_group_tests(tests, NULL, NULL);
}
