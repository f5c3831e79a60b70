/* Runs the ranks of `stepwell local --trainers`, and restarts those that fail.
 *
 * In an elastic job a failed rank restarts alone. A process group takes no new member, so that rank
 * gets no MASTER_ADDR, and an attempt to form a group fails at once instead of hanging. In every
 * other case all ranks are stopped and restarted together, as torchrun does it. */
#pragma once

#include "client/cli/command.h"
#include "common/process/local_cluster.h"

/* Returns once no rank is left, with the program's exit status: 0 if the last run of every rank
 * succeeded. The signals that it handles stay blocked. */
int launcher_run(const struct arguments *arguments, struct local_cluster *cluster,
                 struct status *status);
