/* One run of the simulator: the real cores of a cluster and its trainers, in one thread, on a fake
 * clock. A seed decides the scenario, every delay and every fault.
 *
 * The files form layers, and each calls only those that are listed after it.
 *
 * The run
 *   simulation.c     draws the scenario, polls the processes, and requires progress after faults
 *   faults.c         decides what goes wrong, and when
 * The processes
 *   trainers.c       a trainer's process, with its lease thread
 *   script.c         the calls that a trainer makes
 *   script_checks.c  checks what each of those calls returns
 *   loader.c         draws a trainer's batches, and holds them until a step takes them
 *   schedule.c       lists the calls of each step
 *   callers.c        readers, and an operator who saves, restores and deletes
 *   checked_query.c  a read or a save through the library
 *   servers.c        runs a shard, and the lead, as server/server.c does
 *   fake_storage.c   a checkpoint storage in memory
 * The serial model that the processes are checked against
 *   call_checks.c    checks the errors, waits and reads of any call
 *   reference.c      every state that the job should have had
 *   answers.c        the answers that change no state, such as norms
 *   gradients.c      sums, means, norms and clips
 *   intents.c        what each trainer asked of each round
 *   checkpoints.c    the checkpoints that are stored
 *   samples.c        the data set, and sets of its samples
 *   state.c          the model, and one state of it
 * The base
 *   network.c        carries links as gRPC does, with packet.c and clone.c
 *   world.c          the clock, the random source, the trace and violations */
#pragma once

#include "tests/simulator/world.h"

/* Resets the world and draws `world.scenario`, which the caller may change before the run. */
void simulation_begin(uint64_t seed, bool tracing);

/* Runs the scenario. Returns whether every check passed; if not, `world.violation` says why. */
bool simulation_run(void);
