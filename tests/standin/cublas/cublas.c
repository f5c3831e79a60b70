/* A strict stand-in for the cuBLAS calls that Stepwell makes, over the stand-in for CUDA. It is for
 * tests alone, and nothing that passes on it counts as a result on a GPU.
 *
 * It is written against NVIDIA's header, and multiplies column-major matrices of bfloat16 with sums
 * in float32. Where cuBLAS would return an error, so does this. It says why and aborts where cuBLAS
 * would go silently wrong, would allocate memory in the middle of a step, or might give bits that
 * depend on where the matrices lie.
 *
 *   STANDIN_CUBLAS_FAIL=CALL   that function, such as cublasGemmEx, fails while this is set */
#include <stdlib.h>
#include <string.h>

#include <cublas_v2.h>

#include "kernels/convert.h"
#include "tests/standin/settings.h"
#include "tests/standin/standin.h"

enum {
    ALIGNMENT = 256,
    GARBAGE_BYTE = 0x5a,
    SCRIBBLED_WORKSPACE_BYTES = 4096,
};

struct cublasContext {
    int gpu;
    cublasMath_t math_mode;
    cudaStream_t stream;
    void *workspace;
    size_t workspace_bytes;
    struct gemm_call *calls; /* the newest; each has the one before in its `context` */
};

/* A column-major matrix as it is stored. */
struct stored_matrix {
    const uint16_t *data;
    size_t rows;
    size_t columns;
    size_t stride;
};

/* One call of cublasGemmEx(). It is freed with its handle, since a broken GPU never runs it. */
struct gemm_call {
    struct cublasContext context;
    bool transpose_a;
    bool transpose_b;
    size_t depth;
    float alpha;
    float beta;
    struct stored_matrix a;
    struct stored_matrix b;
    struct stored_matrix c;
};

static void *allocate(size_t count, size_t bytes)
{
    void *memory = calloc(count, bytes);
    if (!memory)
        misuse("the host is out of memory");
    return memory;
}

static bool told_to_fail(const char *call)
{
    const char *failing = getenv("STANDIN_CUBLAS_FAIL");
    return failing && strcmp(failing, call) == 0;
}

static void require_own_gpu(cublasHandle_t handle)
{
    int gpu;
    if (cudaGetDevice(&gpu) == cudaSuccess && gpu != handle->gpu)
        misuse("a cuBLAS handle of GPU %d was used while GPU %d was current", handle->gpu, gpu);
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle)
{
    int gpu;
    if (told_to_fail(__func__) || cudaGetDevice(&gpu) != cudaSuccess)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = allocate(1, sizeof **handle);
    (*handle)->gpu = gpu;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle)
{
    require_own_gpu(handle);
    cudaDeviceSynchronize();
    while (handle->calls) {
        struct gemm_call *call = handle->calls;
        handle->calls = call->context.calls;
        free(call);
    }
    free(handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode)
{
    if (told_to_fail(__func__))
        return CUBLAS_STATUS_INVALID_VALUE;
    handle->math_mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t streamId)
{
    handle->stream = streamId;
    handle->workspace = NULL;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace,
                                     size_t workspaceSizeInBytes)
{
    if ((uintptr_t)workspace % ALIGNMENT != 0)
        return CUBLAS_STATUS_INVALID_VALUE;
    handle->workspace = workspace;
    handle->workspace_bytes = workspaceSizeInBytes;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status)
{
    switch (status) {
    case CUBLAS_STATUS_NOT_INITIALIZED:
        return "the library was not initialized";
    case CUBLAS_STATUS_INVALID_VALUE:
        return "a value is invalid";
    case CUBLAS_STATUS_EXECUTION_FAILED:
        return "the kernel did not launch";
    default:
        return "the call is not supported";
    }
}

static size_t matrix_bytes(struct stored_matrix matrix)
{
    return ((matrix.columns - 1) * matrix.stride + matrix.rows) * sizeof *matrix.data;
}

static bool overlap(struct stored_matrix left, struct stored_matrix right)
{
    uintptr_t distance = (uintptr_t)right.data - (uintptr_t)left.data;
    return distance < matrix_bytes(left) || -distance < matrix_bytes(right);
}

/* Returns the matrix, or its transpose, as contiguous columns of float32. The caller frees it. */
static float *widen(struct stored_matrix matrix, bool transpose)
{
    const uint16_t *data = standin_reach(matrix.data, matrix_bytes(matrix));
    float *wide = allocate(matrix.rows * matrix.columns, sizeof *wide);
    for (size_t column = 0; column < matrix.columns; column++) {
        for (size_t row = 0; row < matrix.rows; row++) {
            size_t to = transpose ? row * matrix.columns + column : column * matrix.rows + row;
            wide[to] = bf16_widen(data[column * matrix.stride + row]);
        }
    }
    return wide;
}

static bool run_gemm(void *context)
{
    struct gemm_call *call = context;
    char *workspace = standin_reach(call->context.workspace, call->context.workspace_bytes);
    if (call->context.workspace_bytes >= SCRIBBLED_WORKSPACE_BYTES)
        memset(workspace, GARBAGE_BYTE, SCRIBBLED_WORKSPACE_BYTES);
    float *a = widen(call->a, call->transpose_a);
    float *b = widen(call->b, call->transpose_b);
    uint16_t *c = standin_reach(call->c.data, matrix_bytes(call->c));
    size_t rows = call->c.rows;
    float *sums = allocate(rows, sizeof *sums);
    for (size_t column = 0; column < call->c.columns; column++, c += call->c.stride) {
        memset(sums, 0, rows * sizeof *sums);
        for (size_t k = 0; k < call->depth; k++) {
            float factor = b[column * call->depth + k];
            for (size_t row = 0; row < rows; row++)
                sums[row] += a[k * rows + row] * factor;
        }
        /* With a beta of 0, C is not read. */
        for (size_t row = 0; row < rows; row++) {
            float old = call->beta == 0 ? 0 : call->beta * bf16_widen(c[row]);
            c[row] = bf16_narrow(call->alpha * sums[row] + old);
        }
    }
    free(sums);
    free(a);
    free(b);
    return true;
}

/* Describes the matrix that is `rows` by `columns` once the operation has been applied to it. */
static struct stored_matrix stored(const void *data, cublasOperation_t operation, int rows,
                                   int columns, int stride)
{
    if ((uintptr_t)data % ALIGNMENT != 0)
        misuse("cuBLAS may choose another method for a matrix at %p", data);
    if (operation == CUBLAS_OP_N)
        return (struct stored_matrix){data, (size_t)rows, (size_t)columns, (size_t)stride};
    if (operation != CUBLAS_OP_T)
        misuse("cuBLAS's operation %d is not simulated", operation);
    return (struct stored_matrix){data, (size_t)columns, (size_t)rows, (size_t)stride};
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo)
{
    require_own_gpu(handle);
    if (told_to_fail(__func__))
        return CUBLAS_STATUS_EXECUTION_FAILED;
    if (Atype != CUDA_R_16BF || Btype != CUDA_R_16BF || Ctype != CUDA_R_16BF ||
        computeType != CUBLAS_COMPUTE_32F || algo != CUBLAS_GEMM_DEFAULT)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (m <= 0 || n <= 0 || k <= 0 || lda <= 0 || ldb <= 0 || ldc <= 0)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (handle->math_mode != CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
        misuse("in math mode %d, cuBLAS may round partial sums to bfloat16", handle->math_mode);
    if (!handle->workspace)
        misuse("cuBLAS has had no workspace since its stream was set, and would allocate one");

    struct gemm_call call = {
        .context = *handle,
        .transpose_a = transa == CUBLAS_OP_T,
        .transpose_b = transb == CUBLAS_OP_T,
        .depth = (size_t)k,
        .alpha = *(const float *)alpha,
        .beta = *(const float *)beta,
        .a = stored(A, transa, m, k, lda),
        .b = stored(B, transb, k, n, ldb),
        .c = stored(C, CUBLAS_OP_N, m, n, ldc),
    };
    if (call.a.stride < call.a.rows || call.b.stride < call.b.rows || call.c.stride < call.c.rows)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (overlap(call.a, call.c) || overlap(call.b, call.c))
        misuse("the result of a product overlaps one of its operands");
    handle->calls = memcpy(allocate(1, sizeof call), &call, sizeof call);
    standin_enqueue(handle->stream, run_gemm, handle->calls);
    return CUBLAS_STATUS_SUCCESS;
}
