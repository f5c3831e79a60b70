/* Tells the lead what the current call wants, with a Ready, and when the trainer has collected a
 * round's weights, with a Collected. */
#pragma once

#include "client/core/trainer_state.h"

/* Gives the current call an id that no earlier Decision has in its `calls`. */
void requests_new_call_id(struct trainer *trainer);

/* Sends the call's Ready for the open round. If one of the step's clips has not been measured in
 * this attempt, the Ready asks for that norm first. */
void requests_send_ready(struct trainer *trainer);

/* Sends a Collected, if one is owed and the trainer awaits no weights. */
void requests_send_collected(struct trainer *trainer);

/* Turns a reduce whose mean has arrived into a comparison, which shows whether every member has
 * received the same mean. No member may return, and overwrite its gradient with the mean, before
 * that. A member that has lost a connection needs the rest to push the same gradients again. */
void requests_confirm_mean(struct trainer *trainer);

/* Frees the Decisions that were kept for the lead to pass on, once every member has had them. */
void requests_forget_answers(struct trainer *trainer);
