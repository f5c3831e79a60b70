/* Decides whether a trainer may join a job, and when a member is admitted to the job's rounds. */
#pragma once

#include "server/lead/job/job.h"

/* Checks all that can be checked of a Join without its job. */
bool admission_check_join(const struct cluster *cluster, const Wire__Join *join,
                          struct status *status);

/* Checks that a Join may start a job that has no state. A returning trainer may not, since that
 * would silently reset its training. */
bool admission_check_fresh_start(const struct cluster *cluster, const Wire__Join *join,
                                 struct status *status);

/* Returns whether the sender may go on with the job if that has stepped. It may if it asks to, or
 * if it is of the run that made the job's last step and so has only been restarted. */
bool admission_may_resume(const struct job *job, const Wire__Join *join);

/* Makes the sender of a checked Join a member, or gives a member that has called again its new
 * link. Takes the link if it succeeds. */
bool admission_join(struct job *job, struct link *link, const Wire__Join *join,
                    struct status *status);

/* Returns whether enough members have come for the job to start. */
bool admission_has_gathered(const struct job *job);

/* Returns whether a new member must wait for those of an earlier run to leave or to go on. */
bool admission_awaits_closes(const struct job *job, const struct member *member);

/* Returns whether a new member may be admitted although the job has not gathered. Its rounds then
 * wait until the job has. */
bool admission_is_early(const struct job *job, const struct member *member);

/* Returns whether the member needs a JoinResponse and can be given one now. */
bool admission_can_admit(const struct job *job, const struct member *member);
