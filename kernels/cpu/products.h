/* Multiplies float32 matrices on the CPU device's threads. */
#pragma once

#include "kernels/cpu/blas.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/stage.h"

/* As `multiply` in device.h. */
bool products_multiply(const struct blas *blas, struct thread_pool *pool,
                       const struct matrix_product *product, uint64_t *position,
                       uint64_t *queued_elements);
