/* Takes a call through one attempt at a round, alone or in a team: it sends the Ready and pushes,
 * and finishes the call once the result has been collected. decisions.c handles the Decision that
 * comes in between.
 *
 * The trainer never changes the caller's gradients. So whenever the lead opens another attempt, it
 * can simply start again from them. */
#pragma once

#include "client/core/trainer_state.h"

/* Moves a call that is past joining to its next phase, if it can. `channels_idle` says whether this
 * poll has found every channel idle. */
void attempt_poll(struct trainer *trainer, bool channels_idle, uint64_t now_ms, bool *active);

/* Starts the team's reduce-scatter of the tensors that the Plan names. */
bool attempt_on_plan(struct trainer *trainer, const Wire__Frame *frame, struct status *status);

/* Starts the upload of a load, for which the lead has chosen this member. */
bool attempt_on_transfer_grant(struct trainer *trainer, const Wire__Frame *frame,
                               struct status *status);

/* Has a call that was declined, and has now sat its round out, go on to pull every weight. The
 * round may have written only some tensors, and the rest still hold the caller's own values. So
 * may the weights of a declined step, if the trainer has stepped some tensors itself. */
void attempt_pull_if_declined(struct trainer *trainer);
