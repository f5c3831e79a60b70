/* Products of bfloat16 matrices by cuBLAS, which is loaded when a job first needs it, so that no
 * other job depends on it. The GPU must be current for all of this. */
#pragma once

#include <library_types.h>

#include "kernels/cuda/queue.h"
#include "kernels/stage.h"

/* The functions are declared here, since a toolkit that can build Stepwell need not have cuBLAS.
 * The tests' stand-in implements them from NVIDIA's header. All but the last return a status. */
struct cublas_functions {
    int (*create)(void **handle);
    int (*destroy)(void *handle);
    int (*set_math_mode)(void *handle, int mode);
    int (*set_stream)(void *handle, cudaStream_t stream);
    int (*set_workspace)(void *handle, void *workspace, size_t bytes);
    int (*gemm)(void *handle, int transpose_a, int transpose_b, int m, int n, int k,
                const void *alpha, const void *a, cudaDataType a_type, int lda, const void *b,
                cudaDataType b_type, int ldb, const void *beta, void *c, cudaDataType c_type,
                int ldc, int compute_type, int algorithm);
    const char *(*status_string)(int status);
};

/* This starts zeroed. */
struct cublas {
    struct cublas_functions functions;
    void *handle; /* NULL until it is open */
    void *workspace;
};

/* Does nothing if it is open already. An error is a clause with a remedy, and leaves it closed. */
bool cublas_open(struct cublas *cublas, struct launch_queue *queue, struct status *status);
void cublas_close(struct cublas *cublas, struct launch_queue *queue);

/* Puts a product on the queue's stream. A failure breaks the GPU. */
void cublas_multiply(struct cublas *cublas, struct launch_queue *queue,
                     const struct matrix_product *product);
