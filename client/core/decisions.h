/* Handles the lead's Decisions. A Decision is the commit or the abort of a round, the norm for a
 * clip, the answer to a comparison, or word that the lead declines the call. */
#pragma once

#include "client/core/trainer_state.h"

/* Handles the Decision that is waiting in the lead's link, and removes it from there. */
bool decisions_on_decision(struct trainer *trainer, struct status *status);

/* join.c also uses the next three functions, for a round whose Decision the trainer has missed. */

/* Counts the current step. `skip_reason` is NULL if the step was applied. Fails if too many steps
 * in a row have been skipped. */
bool decisions_count_step(struct trainer *trainer, const char *skip_reason, struct status *status);

/* Makes the trainer an established member, now that the round of its call has had an outcome.
 * Sitting out does not count, and nor does an assignment of edits. */
void decisions_earn_standing(struct trainer *trainer);

/* Returns whether the trainer has sat out a round, in the middle of a step, after which its
 * gradient would repeat samples. `assignment` is the checked one that follows that round, or NULL.
 */
bool decisions_spoil_gradient(const struct trainer *trainer, const Wire__Assignment *assignment);
