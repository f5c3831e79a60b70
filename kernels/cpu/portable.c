/* The passes in plain C, for any processor. Arm's cores stream whole lines without being told. */
#include "kernels/cpu/passes.h"
#include "kernels/cpu/stage_loops.h"

static inline void stream_line(char *to, const char *from)
{
    memcpy(to, from, CACHE_LINE_BYTES);
}

static void fence(void)
{
    /* Plain stores are ordered by whatever the caller publishes them with. */
}

const struct isa isa_portable = {"portable",      combine_range,     measure_range, update_range,
                                 checksum_blocks, elementwise_range, reduce_range,  fence};
