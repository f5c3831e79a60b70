/* The passes, compiled for AVX2. */
#include <immintrin.h>

#include "kernels/cpu/passes.h"
#include "kernels/cpu/stage_loops.h"

static inline void stream_line(char *to, const char *from)
{
    for (size_t i = 0; i < CACHE_LINE_BYTES; i += sizeof(__m256i))
        _mm256_stream_si256((void *)(to + i), _mm256_loadu_si256((const void *)(from + i)));
}

static void fence(void)
{
    _mm_sfence();
}

const struct isa isa_avx2 = {"avx2",          combine_range,     measure_range, update_range,
                             checksum_blocks, elementwise_range, reduce_range,  fence};
