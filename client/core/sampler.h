/* The trainer's side of the job's sampler: its share of the data, and the batches that it holds.
 *
 * The trainer may hold a position only if the last Assignment gave it that position, or listed it
 * as drawn because the trainer's own Ready had. So nothing may be drawn between a Ready and its
 * Decision. A batch that is returned stays the trainer's until the next Assignment, and is the
 * first to be drawn again, so that a caller who only peeks does not change the order. */
#pragma once

#include "client/core/share.h"
#include "common/model/data_cursor.h"

/* A sampler starts as zero, and then wants no share. */
struct sampler {
    Wire__DataOrder order;
    uint64_t batch_size; /* 0 if the trainer wants no share */

    /* What the last Assignment said. */
    struct data_cursor cursor;
    struct share share;
    bool others_have_shares;

    /* The batches, oldest first: the used ones, then the other drawn ones, then the returned. */
    struct sample_batch *batches;
    size_t used_end;
    size_t drawn_end;
    size_t count;
    size_t capacity;

    /* As in Batches. */
    struct position_set used;
    struct position_set drawn;
    struct position_set reduced;
    /* The `reduced` of a Decision, until every member is known to have received that mean. */
    struct position_set unconfirmed;
};

void sampler_free(struct sampler *sampler);

/* ---- For the caller. A function that fails has changed nothing. */

/* These do the work of stepwell_set_sampler(), stepwell_draw_batch(), stepwell_use_batch() and
 * stepwell_return_batches(). `order` is NULL for no share. */
bool sampler_set(struct sampler *sampler, const Wire__DataOrder *order, uint64_t batch_size,
                 struct status *status);
bool sampler_draw(struct sampler *sampler, uint64_t last_data_epoch, uint64_t *indices,
                  size_t *count, struct status *status);
bool sampler_use(struct sampler *sampler, struct status *status);
void sampler_return(struct sampler *sampler, bool used_too);

/* Forgets the used batches and the reduced positions, and keeps the other batches. If no step has
 * used them, the next Assignment gives them out again. */
void sampler_forget_used(struct sampler *sampler);

/* ---- For the rounds */

/* Fills `batches`, which borrows from the sampler. Returns false if there is nothing to tell the
 * lead. */
bool sampler_describe(struct sampler *sampler, Wire__Batches *batches);

/* Takes the positions from a reduce's Decision, in place of any from an earlier attempt. They count
 * once sampler_confirm_reduced() is called. */
bool sampler_on_reduced(struct sampler *sampler, struct position_set reduced,
                        struct status *status);
bool sampler_confirm_reduced(struct sampler *sampler, struct status *status);

/* Takes the checked Assignment that ends a round for which the trainer has sent a Ready. If it is
 * NULL, nobody has a share. */
bool sampler_on_assignment(struct sampler *sampler, const Wire__Assignment *assignment,
                           uint32_t rank, struct status *status);

/* Takes the cursor of a checked Assignment that is not this trainer's to draw from, or no cursor if
 * it is NULL. The trainer keeps the batches that it has drawn, and has no share. */
bool sampler_take_cursor(struct sampler *sampler, const Wire__Assignment *assignment,
                         struct status *status);

/* Returns whether the sampler has the same cursor as a checked Assignment, which may be NULL. */
bool sampler_has_cursor(const struct sampler *sampler, const Wire__Assignment *assignment);

/* Returns whether the drawn and used batches are the same samples, and still unused, under the
 * cursor of a checked Assignment, which may be NULL. */
bool sampler_can_keep_batches(const struct sampler *sampler, const Wire__Assignment *assignment);

/* Gives up the share and every batch, as the job may have given them to other members. */
void sampler_give_up(struct sampler *sampler);
