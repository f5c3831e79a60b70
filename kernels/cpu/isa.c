/* Chooses an instruction set at run time. */
#include "kernels/cpu/isa.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

enum isa_level {
    LEVEL_PORTABLE,
    LEVEL_AVX2,
    LEVEL_AVX512,
    LEVEL_COUNT,
};

static const struct isa *best_up_to(enum isa_level cap)
{
#ifdef __x86_64__
    if (cap >= LEVEL_AVX512 && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return &isa_avx512;
    if (cap >= LEVEL_AVX2 && __builtin_cpu_supports("avx2"))
        return &isa_avx2;
#else
    (void)cap;
#endif
    return &isa_portable;
}

const struct isa *isa_choose(struct status *status)
{
    static const char *const names[LEVEL_COUNT] = {"portable", "avx2", "avx512"};
    const char *cap = getenv("STEPWELL_CPU_ISA");
    if (!cap || !*cap)
        return best_up_to(LEVEL_COUNT);
    for (enum isa_level level = 0; level < LEVEL_COUNT; level++) {
        if (strcmp(cap, names[level]) == 0)
            return best_up_to(level);
    }
    char shown[64];
    text_escape(shown, sizeof shown, cap);
    status_set(status, CODE_INVALID,
               "STEPWELL_CPU_ISA is \"%s\"; set it to portable, avx2 or avx512, or unset it",
               shown);
    return NULL;
}
