#include "common/wire/goal.h"

static const struct goal_traits GOALS[] = {
    [WIRE__GOAL__GOAL_UNSPECIFIED] = {.call = NULL},
    [WIRE__GOAL__GOAL_MEASURE] = {"clip_grad_norm", .payload = GOAL_PUSHES_GRADIENTS},
    [WIRE__GOAL__GOAL_STEP] = {"step", GOAL_PUSHES_GRADIENTS, .is_applied = true,
                               .is_outcome = true},
    [WIRE__GOAL__GOAL_ASSIGN] = {"push_weights", GOAL_PUSHES_WEIGHTS, .is_applied = true,
                                 .is_outcome = true},
    [WIRE__GOAL__GOAL_LOAD] = {"load_state_dict", .is_outcome = true},
    [WIRE__GOAL__GOAL_SIT_OUT] = {"sit_out", .is_outcome = true}, /* if all members ask for it */
    [WIRE__GOAL__GOAL_REDUCE] = {"reduce_gradients", GOAL_PUSHES_GRADIENTS, .is_applied = true},
    [WIRE__GOAL__GOAL_COMPARE] = {"a comparison", .payload = GOAL_PUSHES_NOTHING},
    [WIRE__GOAL__GOAL_STORE] = {"a store", GOAL_PUSHES_WEIGHTS, .is_applied = true},
};

const struct goal_traits *goal_traits(Wire__Goal goal)
{
    bool is_known = (unsigned)goal < sizeof GOALS / sizeof *GOALS;
    return &GOALS[is_known ? goal : WIRE__GOAL__GOAL_UNSPECIFIED];
}
