/* The answers that change no state: norms, comparisons, objections and means. Each is checked
 * against the intents when the lead gives it, and each call must return one that was given to it.
 */
#pragma once

#include "tests/simulator/intents.h"

#define OBJECTION "an objection"

void answers_begin(void);

/* Checks and records a norm, a comparison or an error that the lead has just worked out. */
void answers_on_decision(const struct participants *participants, const Wire__Decision *decision);

/* Records an answer to these calls, by rank. Its fingerprint stands for all that they may return.
 */
void answers_add(const uint64_t calls[static RANKS], uint64_t fingerprint);

uint64_t fingerprint_norm(double norm);
uint64_t fingerprint_comparison(const Wire__Comparison *comparison);
uint64_t fingerprint_error(const char *message);

/* Checks that a call has returned an answer that was given to it. A fingerprint of 0 means that it
 * returned none. Unless the run has been disrupted, the answer must also be the one that any other
 * member has returned for that call. */
void answers_check_return(const char *name, uint32_t rank, uint64_t call, uint64_t fingerprint);
