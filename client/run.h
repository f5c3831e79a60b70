/* Names the run of a launcher that restarts its trainers, so that a restarted trainer can go on
 * with its own job, and with no other. */
#pragma once

#include <stdint.h>

/* Returns Join.run for the next trainer that this process opens with this job and rank. It is 0 if
 * the environment names no run. */
uint64_t run_identify(const char *job, uint32_t rank);

/* Notes that such a trainer has left a job that had stepped. The next one then gets another name,
 * so that the second trial of a sweep in one process does not resume the first. */
void run_note_finished(const char *job, uint32_t rank);
