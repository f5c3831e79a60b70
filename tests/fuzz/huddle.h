/* A collective for trainers that may have been told different things. As in NCCL, members whose
 * calls do not match wait for ever; the rig's relay would fail its test instead. */
#pragma once

#include "client/core/collective.h"

enum {
    HUDDLE_PLACES = 4
};

struct collective *huddle_collective(size_t place);
bool huddle_is_waiting(size_t place);
