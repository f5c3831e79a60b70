/* Multiplies float32 matrices on the CPU device's threads. */
#pragma once

#include "kernels/cpu/blas.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/stage.h"

/* Loads the BLAS and checks some of its products. On failure `blas` is left as it was. */
bool products_load(struct blas *blas, struct thread_pool *pool, struct status *status);

/* As `multiply` in device.h. */
bool products_multiply(const struct blas *blas, struct thread_pool *pool,
                       const struct matrix_product *product, uint64_t *position,
                       uint64_t *queued_elements);
