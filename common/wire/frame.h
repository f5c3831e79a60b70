/* Frames, the messages of the training streams, and the stamps that place them in time. */
#pragma once

#include "common/wire/link.h"
#include "stepwell/v1/training.pb-c.h"

/* Names a round. */
struct round_id {
    uint64_t epoch;
    uint64_t step;
    uint64_t attempt;
};

static inline struct round_id frame_round_id(const Wire__Frame *frame)
{
    return (struct round_id){frame->epoch, frame->step, frame->attempt};
}

/* Negative, zero or positive as `a` is before, at or after `b`. Another epoch is always before. */
int round_id_compare(struct round_id a, struct round_id b);

static inline bool round_id_equal(struct round_id a, struct round_id b)
{
    return round_id_compare(a, b) == 0;
}

/* All zero for NULL. */
static inline struct round_id outcome_round_id(const Wire__Outcome *outcome)
{
    return outcome ? (struct round_id){outcome->epoch, outcome->step, outcome->attempt}
                   : (struct round_id){0};
}

/* Makes it the outcome of that round, as yet with no members. */
static inline void outcome_set(Wire__Outcome *outcome, struct round_id round_id)
{
    outcome->epoch = round_id.epoch;
    outcome->step = round_id.step;
    outcome->attempt = round_id.attempt;
    outcome->skipped = false;
    outcome->n_ranks = 0;
}

/* The round that follows a decided one. */
struct round_id round_id_after(struct round_id round_id, Wire__Goal goal);

/* Sends `body`, one of a Frame's alternatives, in a frame. */
void frame_send(struct link *link, struct round_id round_id, const ProtobufCMessage *body,
                const struct payload *payload);

static inline const Wire__Frame *message_frame(const struct message *message)
{
    return (const Wire__Frame *)message->body;
}

/* The frame has no business arriving `when`, such as "in place of Join". */
void status_set_unexpected(struct status *status, const Wire__Frame *frame, const char *when);
#define fail_unexpected(...) (status_set_unexpected(__VA_ARGS__), false)

/* Checks that a trainer makes at once, and that the lead makes again. */
bool protocol_check(uint32_t version, struct status *status);
bool rank_check(uint32_t rank, uint32_t world_size, uint32_t min_trainers, struct status *status);
bool norm_type_check(double norm_type, struct status *status);

/* Whether the members push gradients to a round with this goal. */
static inline bool goal_takes_gradients(Wire__Goal goal)
{
    return goal == WIRE__GOAL__GOAL_STEP || goal == WIRE__GOAL__GOAL_MEASURE ||
           goal == WIRE__GOAL__GOAL_REDUCE;
}

/* Whether one member pushes weights to a round with this goal. */
static inline bool goal_assigns(Wire__Goal goal)
{
    return goal == WIRE__GOAL__GOAL_ASSIGN || goal == WIRE__GOAL__GOAL_STORE;
}

/* Fails unless the frame's decision skips a step, or applies a plan that the shards vote on. */
bool decision_check_final(const Wire__Frame *frame, struct status *status);

/* Says whose gradient a step was skipped for. */
void decision_explain_skip(const Wire__Decision *decision, char *text, size_t size);

/* The error borrows the status's message. */
Wire__Error error_from_status(const struct status *status);
void status_from_error(struct status *status, const Wire__Error *error);
