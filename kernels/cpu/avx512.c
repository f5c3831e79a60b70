/* The passes, compiled for AVX-512. */
#include <immintrin.h>

#include "kernels/cpu/passes.h"
#include "kernels/cpu/stage_loops.h"

static inline void stream_line(char *to, const char *from)
{
    _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
}

static void fence(void)
{
    _mm_sfence();
}

const struct isa isa_avx512 = {"avx512",        combine_range,     measure_range, update_range,
                               checksum_blocks, elementwise_range, reduce_range,  fence};
