#include "client/core/share.h"

#include <string.h>

#include "common/model/data_cursor.h"

/* A batch, as a run of the free positions of its data epoch. */
struct free_run {
    uint64_t skipped; /* how many free positions come before it */
    uint64_t count;
};

/* Returns how many samples the ranks below `end` take, if none takes more than `limit`. */
static uint64_t sum_batch_sizes(const struct share *share, uint32_t end, uint64_t limit)
{
    uint64_t sum = 0;
    for (uint32_t rank = 0; rank < end; rank++)
        sum += share->batch_sizes[rank] < limit ? share->batch_sizes[rank] : limit;
    return sum;
}

/* Returns the member's part of a row of `samples`, which is shorter than a full one. */
static struct free_run split_short_row(const struct share *share, uint64_t samples)
{
    /* Bisection finds the highest limit on every batch under which the row is long enough. */
    uint64_t limit = 0;
    uint64_t too_high = MAX_BATCH_SIZE;
    while (limit + 1 < too_high) {
        uint64_t middle = (limit + too_high) / 2;
        if (sum_batch_sizes(share, share->rank_count, middle) <= samples)
            limit = middle;
        else
            too_high = middle;
    }
    /* The rest go to the lowest ranks that have room, one to each. */
    uint64_t rest = samples - sum_batch_sizes(share, share->rank_count, limit);
    struct free_run run = {0};
    for (uint32_t rank = 0; rank <= share->rank; rank++) {
        run.skipped += run.count;
        run.count = share->batch_sizes[rank] < limit ? share->batch_sizes[rank] : limit;
        if (rest > 0 && share->batch_sizes[rank] > limit) {
            run.count++;
            rest--;
        }
    }
    return run;
}

/* Returns the member's part of the current row, in a data epoch that has `free_count` free
 * positions. */
static struct free_run locate_batch(const struct share *share, uint64_t free_count)
{
    uint64_t row_samples = sum_batch_sizes(share, share->rank_count, MAX_BATCH_SIZE);
    uint64_t before = share->row * row_samples;
    if (before >= free_count)
        return (struct free_run){0};
    struct free_run run = {sum_batch_sizes(share, share->rank, MAX_BATCH_SIZE),
                           share->batch_sizes[share->rank]};
    if (free_count - before < row_samples)
        run = split_short_row(share, free_count - before);
    run.skipped += before;
    return run;
}

/* Returns the free position that has `skipped` others between it and the current epoch's start. */
static uint64_t find_free_position(const struct share *share, uint64_t skipped)
{
    const uint64_t *bounds = share->taken.bounds;
    uint64_t position = share->epoch_first + skipped;
    for (size_t i = 0; i < share->taken.bound_count && bounds[i] <= position; i += 2) {
        uint64_t first = bounds[i] > share->epoch_first ? bounds[i] : share->epoch_first;
        if (first < bounds[i + 1])
            position += bounds[i + 1] - first;
    }
    return position;
}

/* Moves on to the next data epoch that has a free position. */
static void leave_data_epoch(struct share *share)
{
    uint64_t epochs = (find_free_position(share, 0) - share->epoch_first) / share->length;
    if (epochs == 0)
        epochs = 1;
    share->data_epoch += epochs;
    share->epoch_first += epochs * share->length;
    share->row = 0;
}

bool assignment_check(const Wire__Assignment *assignment, struct status *status)
{
    if (!assignment)
        return true;
    bool is_valid = assignment->cursor && assignment->n_batch_sizes <= MAX_TRAINERS;
    for (size_t i = 0; i < assignment->n_batch_sizes; i++)
        is_valid &= assignment->batch_sizes[i] <= MAX_BATCH_SIZE;
    if (!is_valid)
        return fail(status, CODE_INVALID,
                    "the lead's Assignment has no cursor, or batch sizes beyond the limits");
    if (!data_cursor_check(assignment->cursor, status))
        return false;
    return position_set_check(POSITIONS(assignment, drawn), "drawn", status);
}

bool share_make(struct share *share, const Wire__Assignment *assignment, uint32_t rank,
                struct status *status)
{
    const Wire__DataCursor *cursor = assignment->cursor;
    if (rank >= assignment->n_batch_sizes)
        return true;
    share->rank = rank;
    share->rank_count = (uint32_t)assignment->n_batch_sizes;
    memcpy(share->batch_sizes, assignment->batch_sizes, share->rank_count * sizeof(uint64_t));
    share->data_epoch = cursor->data_epoch;
    share->epoch_first = cursor->first;
    share->row = 0;
    /* A member that gets nothing of a whole data epoch would search for ever. */
    if (locate_batch(share, cursor->order->length).count == 0)
        return true;
    if (!position_set_copy(&share->taken, POSITIONS(cursor, used)))
        return fail_memory(status);
    if (!position_set_add(&share->taken, POSITIONS(assignment, drawn)))
        return fail_memory(status);
    share->length = cursor->order->length;
    return true;
}

void share_free(struct share *share)
{
    position_set_free(&share->taken);
    share->length = 0;
}

bool share_find_batch(struct share *share, uint64_t last_data_epoch, struct sample_batch *batch,
                      struct status *status)
{
    *batch = (struct sample_batch){0};
    for (; share->length > 0 && share->data_epoch <= last_data_epoch; leave_data_epoch(share)) {
        uint64_t epoch_end = share->epoch_first + share->length;
        if (epoch_end > MAX_POSITION)
            return fail(status, CODE_EXHAUSTED,
                        "the job's data epochs would pass 2^55 samples in all; start a new job");
        uint64_t taken = position_set_count(share->taken, share->epoch_first, epoch_end);
        struct free_run run = locate_batch(share, share->length - taken);
        if (run.count == 0)
            continue;
        uint64_t first = find_free_position(share, run.skipped);
        uint64_t last = find_free_position(share, run.skipped + run.count - 1);
        bool ok = position_set_add_range(&batch->positions, first, last + 1);
        if (ok)
            ok = position_set_remove(&batch->positions, share->taken);
        if (!ok) {
            position_set_free(&batch->positions);
            return fail_memory(status);
        }
        batch->data_epoch = share->data_epoch;
        batch->epoch_first = share->epoch_first;
        return true;
    }
    return true;
}
