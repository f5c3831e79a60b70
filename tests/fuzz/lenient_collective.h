/* A stand-in for NCCL, for trainers that may have been told different things about their team. As
 * in NCCL, members whose calls do not match wait for ever. tests/core/fake_collective.c would fail
 * its test instead. */
#pragma once

#include "client/core/collective.h"

enum {
    LENIENT_MEMBERS = 4
};

/* Resets the collective in a slot, and returns it. Its memory is static. */
struct collective *lenient_collective_open(size_t slot);
bool lenient_collective_is_waiting(size_t slot);
