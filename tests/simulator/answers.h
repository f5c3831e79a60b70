/* The answers that change no state: norms, comparisons, objections and means. Each is checked
 * against the pledges when the lead gives it, and each call must return one that was given to it.
 */
#pragma once

#include "tests/simulator/pledges.h"

#define OBJECTION "an objection"

void answers_begin(void);

/* The lead has sent a norm, a comparison or an error that it has just worked out. */
void answers_on(const struct crew *crew, const Wire__Decision *decision);

/* Notes an answer to these calls, by rank. Its fingerprint stands for all that they may return. */
void answers_add(const uint64_t calls[static RANKS], uint64_t fingerprint);

uint64_t fingerprint_norm(double norm);
uint64_t fingerprint_comparison(const Wire__Comparison *comparison);
uint64_t fingerprint_error(const char *message);

/* A call has returned this answer or, with a fingerprint of 0, has returned with none. Unless the
 * run has been rough, it must be the one that any other member has returned for that call. */
void answers_check_return(const char *name, uint32_t rank, uint64_t call, uint64_t fingerprint);
