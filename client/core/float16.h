/* Detects weights that have outgrown float16.
 *
 * A master weight is float32, and can grow past the largest float16. The trainer would then be
 * given an infinity, and every later step would be skipped with no explanation. */
#pragma once

#include "client/core/trainer_state.h"

/* Fails if a weight that arrived as float16 is infinite. It looks once after each step, even a
 * skipped one, and does nothing at other times. */
bool float16_check_weights(struct trainer *trainer, struct status *status);
