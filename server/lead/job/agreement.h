/* Turns the members' requests into the plan of a round.
 *
 * The most senior member's request is the plan, and a member that disagrees with it is removed with
 * an error that says how. There are two exceptions. A norm is measured for whoever asks while the
 * members that would step wait, since a script may log a norm on one rank only, and a newcomer may
 * have a clip to catch up on. And a member that has just joined, and is out of step with the rest,
 * has its call declined but stays in the job. */
#pragma once

#include "server/lead/job/job.h"

/* Gives the open round its plan. Every member must have made a request, and at least one must be
 * working. If the requests disagree, it instead declines or removes some members, calls for another
 * attempt, and returns false. */
bool agreement_make_plan(struct job *job);
