#include "client/core/sampler.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/core/permutation.h"

/* Gives up all that is the trainer's only until the next Assignment. */
static void drop_share(struct sampler *sampler)
{
    share_free(&sampler->share);
    while (sampler->count > sampler->drawn_end)
        position_set_free(&sampler->batches[--sampler->count].positions);
}

void sampler_give_up(struct sampler *sampler)
{
    sampler_return(sampler, true);
    drop_share(sampler);
}

void sampler_free(struct sampler *sampler)
{
    sampler_give_up(sampler);
    position_set_free(&sampler->unconfirmed);
    data_cursor_free(&sampler->cursor);
    free(sampler->batches);
}

/* ---- For the caller */

bool sampler_set(struct sampler *sampler, const Wire__DataOrder *order, uint64_t batch_size,
                 struct status *status)
{
    if (!order) {
        sampler_return(sampler, false);
        drop_share(sampler);
        sampler->batch_size = 0;
        return true;
    }
    if (!data_order_check(order, status))
        return false;
    if (batch_size == 0 || batch_size > MAX_BATCH_SIZE)
        return fail(status, CODE_INVALID, "the batch size is %" PRIu64 "; make it from 1 to 2^24",
                    batch_size);
    bool is_new_order = !data_order_equal(order, &sampler->order);
    if (is_new_order && sampler->used_end > 0)
        return fail(status, CODE_INVALID,
                    "the next step is to use batches of %s; make that step, or return them, before "
                    "changing to %s",
                    data_order_describe(&sampler->order).text, data_order_describe(order).text);
    if (is_new_order)
        sampler_return(sampler, false);
    if (is_new_order || batch_size != sampler->batch_size)
        drop_share(sampler);
    sampler->order = *order;
    sampler->batch_size = batch_size;
    return true;
}

/* Makes the empty `sum` the union of two sets, unless that is too large to send. */
static bool make_union(struct position_set *sum, struct position_set set, struct position_set other,
                       struct status *status)
{
    bool ok = position_set_copy(sum, set);
    if (ok)
        ok = position_set_add(sum, other);
    bool fits = sum->bound_count / 2 <= MAX_POSITION_RANGES;
    if (ok && fits)
        return true;
    position_set_free(sum);
    if (!ok)
        return fail_memory(status);
    return fail(status, CODE_EXHAUSTED,
                "the trainer's batches would cover over %u ranges of samples; draw fewer batches "
                "ahead of the step that uses them",
                MAX_POSITION_RANGES);
}

static void replace_set(struct position_set *set, struct position_set with)
{
    position_set_free(set);
    *set = with;
}

/* Moves the share's next batch, if there is one, to the end of the list as a returned batch. */
static bool fetch_batch(struct sampler *sampler, uint64_t last_data_epoch, struct status *status)
{
    if (sampler->count == sampler->capacity) {
        size_t capacity = 2 * sampler->capacity + 4;
        struct sample_batch *batches = reallocarray(sampler->batches, capacity, sizeof *batches);
        if (!batches)
            return fail_memory(status);
        sampler->batches = batches;
        sampler->capacity = capacity;
    }
    struct sample_batch *batch = &sampler->batches[sampler->count];
    if (!share_find_batch(&sampler->share, last_data_epoch, batch, status))
        return false;
    if (batch->positions.bound_count > 0) {
        share_advance(&sampler->share);
        sampler->count++;
    }
    return true;
}

/* Writes the indices of a batch's samples, and returns their count. */
static size_t list_indices(const struct sample_batch *batch, const Wire__DataOrder *order,
                           uint64_t *indices)
{
    const uint64_t *bounds = batch->positions.bounds;
    size_t count = 0;
    for (size_t i = 0; i < batch->positions.bound_count; i += 2)
        for (uint64_t position = bounds[i]; position < bounds[i + 1]; position++)
            indices[count++] =
                permutation_index(order, batch->data_epoch, position - batch->epoch_first);
    return count;
}

bool sampler_draw(struct sampler *sampler, uint64_t last_data_epoch, uint64_t *indices,
                  size_t *count, struct status *status)
{
    if (sampler->batch_size == 0)
        return fail(status, CODE_INVALID,
                    "the trainer has no sampler to draw from; call stepwell_set_sampler() first");
    if (sampler->drawn_end == sampler->count && !fetch_batch(sampler, last_data_epoch, status))
        return false;
    const struct sample_batch *batch = &sampler->batches[sampler->drawn_end];
    if (sampler->drawn_end == sampler->count || batch->data_epoch > last_data_epoch) {
        *count = 0;
        return true;
    }
    /* A batch that was drawn before the batch size shrank would not fit the caller's list. */
    if (position_set_count(batch->positions, 0, MAX_POSITION) > sampler->batch_size) {
        drop_share(sampler);
        *count = 0;
        return true;
    }
    struct position_set drawn = {0};
    if (!make_union(&drawn, sampler->drawn, batch->positions, status))
        return false;
    replace_set(&sampler->drawn, drawn);
    sampler->drawn_end++;
    *count = list_indices(batch, &sampler->order, indices);
    return true;
}

bool sampler_use(struct sampler *sampler, struct status *status)
{
    if (sampler->used_end == sampler->drawn_end)
        return fail(status, CODE_INVALID,
                    "no batch is drawn and not yet used; draw one first, and again after "
                    "STEPWELL_REJOINED or a restore, which return every batch");
    struct position_set positions = sampler->batches[sampler->used_end].positions;
    struct position_set used = {0};
    if (!make_union(&used, sampler->used, positions, status))
        return false;
    if (!position_set_remove(&sampler->drawn, positions)) {
        position_set_free(&used);
        return fail_memory(status);
    }
    replace_set(&sampler->used, used);
    sampler->used_end++;
    return true;
}

void sampler_return(struct sampler *sampler, bool used_too)
{
    position_set_free(&sampler->drawn);
    if (used_too) {
        position_set_free(&sampler->used);
        sampler->used_end = 0;
    }
    sampler->drawn_end = sampler->used_end;
    if (used_too && sampler->reduced.bound_count > 0) {
        /* Another member may yet step by the mean that these samples are in. */
        position_set_free(&sampler->reduced);
        drop_share(sampler);
    }
}

void sampler_forget_used(struct sampler *sampler)
{
    size_t finished = sampler->used_end;
    position_set_free(&sampler->used);
    position_set_free(&sampler->reduced);
    if (finished == 0)
        return;
    for (size_t i = 0; i < finished; i++)
        position_set_free(&sampler->batches[i].positions);
    sampler->used_end = 0;
    sampler->drawn_end -= finished;
    sampler->count -= finished;
    memmove(sampler->batches, sampler->batches + finished,
            sampler->count * sizeof *sampler->batches);
}

/* ---- For the rounds */

bool sampler_describe(struct sampler *sampler, Wire__Batches *batches)
{
    *batches = (Wire__Batches)WIRE__BATCHES__INIT;
    batches->batch_size = sampler->batch_size;
    batches->order = sampler->batch_size > 0 ? &sampler->order : sampler->cursor.wire.order;
    batches->used = sampler->used.bounds;
    batches->n_used = sampler->used.bound_count;
    batches->drawn = sampler->drawn.bounds;
    batches->n_drawn = sampler->drawn.bound_count;
    batches->reduced = sampler->reduced.bounds;
    batches->n_reduced = sampler->reduced.bound_count;
    bool has_news = batches->batch_size > 0 || batches->n_used > 0 || batches->n_reduced > 0;
    return has_news && batches->order;
}

bool sampler_on_reduced(struct sampler *sampler, struct position_set reduced, struct status *status)
{
    if (!position_set_check(reduced, "reduced", status))
        return false;
    if (!position_set_copy(&sampler->unconfirmed, reduced))
        return fail_memory(status);
    return true;
}

bool sampler_confirm_reduced(struct sampler *sampler, struct status *status)
{
    if (!position_set_add(&sampler->reduced, sampler->unconfirmed))
        return fail_memory(status);
    return true;
}

/* Forgets all that lasts only from one Assignment to the next. */
static void end_assignment(struct sampler *sampler)
{
    drop_share(sampler);
    position_set_free(&sampler->reduced);
    sampler->others_have_shares = false;
}

bool sampler_take_cursor(struct sampler *sampler, const Wire__Assignment *assignment,
                         struct status *status)
{
    end_assignment(sampler);
    if (!data_cursor_copy(&sampler->cursor, assignment ? assignment->cursor : NULL))
        return fail_memory(status);
    return true;
}

bool sampler_on_assignment(struct sampler *sampler, const Wire__Assignment *assignment,
                           uint32_t rank, struct status *status)
{
    if (!assignment) {
        end_assignment(sampler);
        return true;
    }
    if (!sampler_take_cursor(sampler, assignment, status))
        return false;
    for (size_t other = 0; other < assignment->n_batch_sizes; other++)
        sampler->others_have_shares |= other != rank && assignment->batch_sizes[other] > 0;
    bool is_as_asked = rank < assignment->n_batch_sizes &&
                       assignment->batch_sizes[rank] == sampler->batch_size &&
                       data_order_equal(assignment->cursor->order, &sampler->order);
    return is_as_asked ? share_make(&sampler->share, assignment, rank, status) : true;
}

bool sampler_has_cursor(const struct sampler *sampler, const Wire__Assignment *assignment)
{
    const Wire__DataCursor *ours = &sampler->cursor.wire;
    if (!assignment || !ours->order)
        return !assignment && !ours->order;
    const Wire__DataCursor *theirs = assignment->cursor;
    if (!data_order_equal(ours->order, theirs->order) || ours->data_epoch != theirs->data_epoch ||
        ours->first != theirs->first || ours->n_used != theirs->n_used)
        return false;
    return ours->n_used == 0 ||
           memcmp(ours->used, theirs->used, ours->n_used * sizeof *ours->used) == 0;
}

bool sampler_can_keep_batches(const struct sampler *sampler, const Wire__Assignment *assignment)
{
    if (sampler->drawn_end == 0)
        return true;
    if (!assignment || !data_order_equal(assignment->cursor->order, &sampler->order))
        return false;
    const Wire__DataCursor *cursor = assignment->cursor;
    for (size_t i = 0; i < sampler->drawn_end; i++) {
        const struct sample_batch *batch = &sampler->batches[i];
        uint64_t epochs_ahead = batch->data_epoch - cursor->data_epoch;
        if (data_cursor_has_used(cursor, batch->positions, NULL) ||
            batch->epoch_first != cursor->first + epochs_ahead * cursor->order->length)
            return false;
    }
    return true;
}
