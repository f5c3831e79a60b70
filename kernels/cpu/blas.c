#include "kernels/cpu/blas.h"

#include <stdlib.h>

#include "common/base/dynamic_library.h"

enum {
    /* OpenBLAS lends each call a buffer from a table, which has 50 in the smallest build. */
    MAX_CALLERS = 48,
};

#define BLAS_LIBRARY "libopenblas.so.0"
/* The wheel has its own copy here. */
#define OWN_BLAS_LIBRARY "$ORIGIN/../lib/" BLAS_LIBRARY

void blas_prepare_environment(void)
{
    setenv("OPENBLAS_NUM_THREADS", "1", true);
#ifdef __x86_64__
    /* An OpenBLAS that is older than the processor does not know its model number, and may pick
     * slow or faulty kernels. So its kernels are chosen here, by the instructions that they use. */
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        setenv("OPENBLAS_CORETYPE", "SkylakeX", false);
    else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        setenv("OPENBLAS_CORETYPE", "Haswell", false);
#endif
}

static bool fail_to_load(struct status *status)
{
    return fail(status, CODE_PRECONDITION,
                "OpenBLAS cannot be loaded (%s); install it where the shards run (on Debian or "
                "Ubuntu, apt-get install libopenblas0), or use Stepwell's wheel or image, which "
                "have it",
                dynamic_library_error().text);
}

bool blas_load(struct blas *blas, struct status *status)
{
    void (*set_threads)(int count);
    int (*is_threaded)(void);
    void *library = dlopen(OWN_BLAS_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        library = dlopen(BLAS_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail_to_load(status);
    if (!dynamic_library_find(library, "openblas_set_num_threads", &set_threads))
        return fail_to_load(status);
    if (!dynamic_library_find(library, "openblas_get_parallel", &is_threaded))
        return fail_to_load(status);
    if (!dynamic_library_find(library, "cblas_ssyrk", &blas->ssyrk))
        return fail_to_load(status);
    if (!dynamic_library_find(library, "cblas_sgemm", &blas->sgemm))
        return fail_to_load(status);
    set_threads(1);
    /* A build that has no threads of its own may have no locks either. */
    blas->max_callers = is_threaded() ? MAX_CALLERS : 1;
    return true;
}
