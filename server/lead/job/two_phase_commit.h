/* Decides a job's rounds. Each is a two-phase commit, with the lead as its coordinator and the
 * shards as its participants:
 *
 *   1. Every member sends the lead a request (Ready), and pushes its gradient to the shards.
 *   2. The lead merges the requests into one plan (agreement.c), and sends it to the shards.
 *   3. A shard votes once it has the plan, every member's whole push and the memory to apply them.
 *   4. With every shard's vote, the lead sends its decision to the shards and to the members.
 *
 * No shard changes its state before the decision. Until then any change of members gives the
 * attempt up (attempts.c), and after it nothing can. */
#pragma once

#include "server/lead/job/job.h"

/* Does the next thing that the open round needs. The cluster must be whole, the job's partitions
 * ready, and no new attempt called for. Returns whether there was anything to do. */
bool two_phase_commit_advance(struct job *job);
