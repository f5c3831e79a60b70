/* What the lead, the shards and the trainers must all know of each kind of round. */
#pragma once

#include <stdbool.h>

#include "stepwell/v1/training.pb-c.h"

enum goal_payload {
    GOAL_PUSHES_NOTHING,
    GOAL_PUSHES_GRADIENTS, /* from every working member */
    GOAL_PUSHES_WEIGHTS,   /* from one member */
};

struct goal_traits {
    const char *call; /* by which a training script asks for it, for errors; NULL if unknown */
    enum goal_payload payload;
    bool is_applied; /* the shards vote on it, and then get a Decision */
    bool is_outcome; /* it gives the job's state a new name; see Outcome in training.proto */
};

/* Returns the goal's row of the table. A goal from a peer may be unknown, and gets an empty row. */
const struct goal_traits *goal_traits(Wire__Goal goal);

static inline bool goal_takes_gradients(Wire__Goal goal)
{
    return goal_traits(goal)->payload == GOAL_PUSHES_GRADIENTS;
}

/* Returns whether the round may replace the optimizer state, which is then pushed with it. */
static inline bool goal_pushes_optimizer_state(Wire__Goal goal)
{
    return goal == WIRE__GOAL__GOAL_STEP || goal_traits(goal)->payload == GOAL_PUSHES_WEIGHTS;
}

static inline bool goal_assigns(Wire__Goal goal)
{
    return goal_traits(goal)->payload == GOAL_PUSHES_WEIGHTS;
}
