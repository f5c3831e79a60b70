/* Answers that end a member's call without changing the job: declining the call, and passing on an
 * answer that the member lost with its connection.
 *
 * A norm, a comparison or an error ends several members' calls at once. A member that misses it
 * asks again, but by then the other members have gone on to their next calls, so the answer cannot
 * be worked out again. The lead cannot keep it either, since the lead may be restarted. So every
 * member keeps its last answer, and sends it with its next request. */
#pragma once

#include "server/lead/job/job.h"

/* Tells one member that its call is not made, and calls for another attempt. `others_goal` is the
 * goal of the members that go on. `error` is NULL if the member is only out of step with them. */
void answers_decline(struct job *job, struct member *member, Wire__Goal others_goal,
                     Wire__Error *error);

/* Fails the call of every working member with `reason`, and calls for another attempt. */
void answers_decline_plan(struct job *job, const struct status *reason);

/* Checks a Ready's `last_answer`, which may be NULL. */
bool answers_check(const Wire__Decision *answer, struct status *status);

/* Gives each member that has lost the answer to its call the copy that another member kept. Every
 * member must have made a request. Returns whether any had lost one, in which case another attempt
 * is called for. */
bool answers_pass_on(struct job *job);
