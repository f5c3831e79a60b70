/* Helpers for frames, the messages of the training streams, and for the round ids that they
 * carry. */
#pragma once

#include "common/wire/goal.h"
#include "common/wire/link.h"
#include "stepwell/v1/training.pb-c.h"

struct round_id {
    uint64_t epoch;
    uint64_t step;
    uint64_t attempt;
};

static inline struct round_id frame_round_id(const Wire__Frame *frame)
{
    return (struct round_id){frame->epoch, frame->step, frame->attempt};
}

/* Returns a negative number, zero or a positive number as `a` is before, the same as or after `b`.
 * If the epochs differ, `a` always counts as before, so that a frame of another epoch is dropped as
 * stale. */
int round_id_compare(struct round_id a, struct round_id b);

static inline bool round_id_equal(struct round_id a, struct round_id b)
{
    return round_id_compare(a, b) == 0;
}

/* Returns the round that an outcome names, or all zeros for NULL. */
static inline struct round_id outcome_round_id(const Wire__Outcome *outcome)
{
    return outcome ? (struct round_id){outcome->epoch, outcome->step, outcome->attempt}
                   : (struct round_id){0};
}

/* Resets `outcome` to name that round, with no members as yet. */
static inline void outcome_set(Wire__Outcome *outcome, struct round_id round_id)
{
    outcome->epoch = round_id.epoch;
    outcome->step = round_id.step;
    outcome->attempt = round_id.attempt;
    outcome->skipped = false;
    outcome->n_ranks = 0;
}

/* Returns the round that follows a decided round with this goal. */
struct round_id round_id_after(struct round_id round_id, Wire__Goal goal);

/* Sends `body`, one of a Frame's alternatives, in a frame. */
void frame_send(struct link *link, struct round_id round_id, const ProtobufCMessage *body,
                const struct payload *payload);

/* As frame_send(), with the first `bytes` of a buffer as the payload. It releases the caller's
 * reference to the buffer. */
void frame_send_buffer(struct link *link, struct round_id round_id, const ProtobufCMessage *body,
                       struct counted_buffer *buffer, size_t bytes);

static inline const Wire__Frame *message_frame(const struct message *message)
{
    return (const Wire__Frame *)message->body;
}

/* Reports a frame that breaks the protocol by arriving `when`, such as "in place of Join". */
void status_set_unexpected(struct status *status, const Wire__Frame *frame, const char *when);
#define fail_unexpected(...) (status_set_unexpected(__VA_ARGS__), false)

/* A trainer makes these checks before it sends anything, and the lead makes them again. */
bool protocol_check(uint32_t version, struct status *status);
bool rank_check(uint32_t rank, uint32_t world_size, uint32_t min_trainers, struct status *status);
bool norm_type_check(double norm_type, struct status *status);

/* Checks that the frame's Decision is one that ends a round: it either skips a step, or applies a
 * plan of a kind that the shards vote on. */
bool decision_check_final(const Wire__Frame *frame, struct status *status);

/* Writes why a step was skipped, naming the ranks whose gradients were at fault. */
void decision_explain_skip(const Wire__Decision *decision, char *text, size_t size);

/* These convert between a status and an Error in a frame. The Error borrows the status's
 * message. */
Wire__Error error_from_status(const struct status *status);
void status_from_error(struct status *status, const Wire__Error *error);
