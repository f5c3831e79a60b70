/* The trainers' processes. As in client/driver.c, a trainer's core is polled during a call, and
 * quietly between calls, while its lease is renewed beside it as client/lease.c does. A trainer
 * that ends is replaced after a while. */
#pragma once

#include "tests/simulator/world.h"

void trainers_begin(void);
void trainers_end(void);
struct process *trainer_process(uint32_t rank);

/* Each of these returns false if the rank has no trainer. */
bool trainers_kill(uint32_t rank);
bool trainers_interrupt(uint32_t rank);

/* Starts a second trainer under a rank. Returns false if the rank has no trainer, or if no process
 * is free to be the duplicate. */
bool trainers_duplicate(uint32_t rank);

/* Kills every trainer, and starts them again with a newly drawn world size. */
void trainers_resize(void);

/* Returns whether every rank has a state of this round of the reference, or of a later one. */
bool trainers_have_reached(size_t round);
bool trainers_have_left(void);

/* Has each rank join the job again as soon as it has finished and left. */
void trainers_reopen_after_leaving(void);
