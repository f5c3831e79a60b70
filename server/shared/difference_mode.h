/* What --differences means, which the lead applies to readers and each shard to trainers. */
#pragma once

#include "common/wire/frame.h"

/* Returns whether a mode allows differences for the peer of a link that was accepted. */
static inline bool difference_mode_suits(Wire__DifferenceMode mode, const struct link *link)
{
    if (mode == WIRE__DIFFERENCE_MODE__DIFFERENCE_MODE_AUTO)
        return !link->loopback;
    return mode == WIRE__DIFFERENCE_MODE__DIFFERENCE_MODE_ON;
}
