/* Compares a small value among a job's members, for the checks that PyTorch trainers make of each
 * other, such as which weights each has edited. The values are opaque to the lead, and no shard
 * takes part.
 *
 * A member that has asked for something else is counted as silent and goes on waiting, so a
 * comparison that only some ranks make cannot hang. */
#pragma once

#include "server/lead/job/job.h"

/* Answers the comparison with the lowest topic. Every member must have made a request. Returns
 * false if none of the requests is for a comparison. */
bool comparison_answer(struct job *job);
