/* OpenBLAS, which is loaded when a job first needs it, so that no other job depends on it. */
#pragma once

#include <stdint.h>

#include "common/base/status.h"

/* CBLAS's constants. */
enum {
    BLAS_ROW_MAJOR = 101,
    BLAS_NO_TRANSPOSE = 111,
    BLAS_TRANSPOSE = 112,
    BLAS_LOWER = 122,
};

struct blas {
    /* cblas_sgemm() and cblas_ssyrk(). A call runs on the calling thread alone. */
    void (*sgemm)(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                  const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc);
    void (*ssyrk)(int order, int triangle, int transpose, int n, int k, float alpha, const float *a,
                  int lda, float beta, float *c, int ldc);
    uint32_t max_callers; /* how many threads may call them at once */
};

/* Sets the environment variables that OpenBLAS reads as it is loaded. A program calls this before
 * it starts any thread. Otherwise OpenBLAS starts idle threads of its own, and may be slow. */
void blas_prepare_environment(void);

/* Loads the library, which then stays for the life of the process. An error is a clause with a
 * remedy. */
bool blas_load(struct blas *blas, struct status *status);
