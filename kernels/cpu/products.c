/* A product's result is cut into tiles, and its depth into panels. One call of the BLAS, on one
 * thread, adds one panel's part to one tile, and takes a few milliseconds at most. The cuts depend
 * only on the product's sides, and each tile gets its panels in order. So the bits do not depend on
 * the threads. Of a symmetric result, what lies above the diagonal is copied from below. */
#include "kernels/cpu/products.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/integers.h"
#include "kernels/cpu/float_mode.h"
#include "kernels/rule.h"

enum {
    /* Smaller tiles would spend more of their time on the copies that a BLAS makes of operands. */
    TILE_SIDE = 256,
    PANEL_DEPTH = 2048,
    MIRROR_BLOCK_SIDE = 16,
};

/* Some tiles of one panel. This lies on the caller's stack, and threads change only `next_tile`. */
struct panel_call {
    const struct blas *blas;
    const struct matrix_product *product;
    uint64_t first_depth;
    uint64_t depth;
    uint64_t end_tile;
    _Atomic uint64_t next_tile;
};

struct result_tile {
    uint64_t row;
    uint64_t column;
    uint64_t rows;
    uint64_t columns;
};

static uint64_t count_tiles(const struct matrix_product *product)
{
    uint64_t down = divide_up(product->rows, TILE_SIDE);
    return product->symmetric ? down * (down + 1) / 2
                              : down * divide_up(product->columns, TILE_SIDE);
}

/* Tiles are numbered row by row. A symmetric result's rows end at the diagonal. */
static struct result_tile find_tile(const struct matrix_product *product, uint64_t number)
{
    uint64_t row = 0;
    uint64_t column = number;
    if (product->symmetric) {
        while (column > row)
            column -= ++row;
    } else {
        row = number / divide_up(product->columns, TILE_SIDE);
        column = number % divide_up(product->columns, TILE_SIDE);
    }
    return (struct result_tile){row * TILE_SIDE, column * TILE_SIDE,
                                least(TILE_SIDE, product->rows - row * TILE_SIDE),
                                least(TILE_SIDE, product->columns - column * TILE_SIDE)};
}

/* Returns the address of an element of a `rows` by `columns` operand, and the distance between the
 * rows that are stored. */
static const float *locate(struct matrix_operand operand, uint64_t rows, uint64_t columns,
                           uint64_t row, uint64_t column, int *stride)
{
    *stride = (int)(operand.transposed ? rows : columns);
    uint64_t index = operand.transposed ? column * rows + row : row * columns + column;
    return (const float *)operand.data + index;
}

/* Copies a tile's elements that are below the diagonal to their places above it. */
static void mirror(float *matrix, uint64_t side, struct result_tile tile)
{
    for (uint64_t first = tile.row; first < tile.row + tile.rows; first += MIRROR_BLOCK_SIDE) {
        uint64_t end = least(first + MIRROR_BLOCK_SIDE, tile.row + tile.rows);
        for (uint64_t column = tile.column; column < tile.column + tile.columns; column++) {
            for (uint64_t row = first > column ? first : column + 1; row < end; row++)
                matrix[column * side + row] = matrix[row * side + column];
        }
    }
}

static int transposition(struct matrix_operand operand)
{
    return operand.transposed ? BLAS_TRANSPOSE : BLAS_NO_TRANSPOSE;
}

static void multiply_tile(const struct panel_call *call, struct result_tile tile)
{
    const struct matrix_product *product = call->product;
    uint64_t offset = tile.row * product->columns + tile.column;
    float *result = (float *)product->result + offset;
    float beta = 1;
    if (call->first_depth == 0) {
        beta = product->addend ? product->beta : 0;
        for (uint64_t row = 0; product->addend && row < tile.rows; row++)
            memcpy(result + row * product->columns,
                   (const float *)product->addend + offset + row * product->columns,
                   tile.columns * sizeof *result);
    }

    int left_stride;
    int right_stride;
    const float *left = locate(product->left, product->rows, product->depth, tile.row,
                               call->first_depth, &left_stride);
    const float *right = locate(product->right, product->depth, product->columns, call->first_depth,
                                tile.column, &right_stride);
    if (product->symmetric && tile.row == tile.column)
        call->blas->ssyrk(BLAS_ROW_MAJOR, BLAS_LOWER, transposition(product->left), (int)tile.rows,
                          (int)call->depth, product->alpha, left, left_stride, beta, result,
                          (int)product->columns);
    else
        call->blas->sgemm(BLAS_ROW_MAJOR, transposition(product->left),
                          transposition(product->right), (int)tile.rows, (int)tile.columns,
                          (int)call->depth, product->alpha, left, left_stride, right, right_stride,
                          beta, result, (int)product->columns);

    if (product->symmetric && call->first_depth + call->depth == product->depth)
        mirror(product->result, product->columns, tile);
}

/* Takes tiles until none is left. The caller's thread and each helper run this. */
static void take_tiles(void *context)
{
    struct panel_call *call = context;
    struct float_mode previous = float_mode_enter();
    uint64_t number;
    while ((number = atomic_fetch_add(&call->next_tile, 1)) < call->end_tile)
        multiply_tile(call, find_tile(call->product, number));
    float_mode_restore(previous);
}

/* `*position` counts the calls of the BLAS so far. This makes one more on each thread. */
bool products_multiply(const struct blas *blas, struct thread_pool *pool,
                       const struct matrix_product *product, uint64_t *position,
                       uint64_t *queued_elements)
{
    uint64_t tile_count = count_tiles(product);
    uint64_t first_tile = *position % tile_count;
    uint64_t threads = least(thread_pool_size(pool), blas->max_callers);
    uint64_t tiles = least(threads, tile_count - first_tile);
    struct panel_call call = {
        .blas = blas,
        .product = product,
        .first_depth = *position / tile_count * PANEL_DEPTH,
        .end_tile = first_tile + tiles,
        .next_tile = first_tile,
    };
    call.depth = least(PANEL_DEPTH, product->depth - call.first_depth);
    thread_pool_run(pool, tiles - 1, take_tiles, &call);

    /* The second term is for a thin product, whose time goes on moving its matrices. */
    uint64_t rows = least(TILE_SIDE, product->rows);
    uint64_t columns = least(TILE_SIDE, product->columns);
    uint64_t elements = rows * columns * call.depth / CPU_MULTIPLICATIONS_PER_ELEMENT +
                        (rows + columns) * (call.depth + 2) / 2;
    /* A thread that had no tile was idle for just as long. */
    *queued_elements += thread_pool_size(pool) * elements;
    *position += tiles;
    return *position == tile_count * divide_up(product->depth, PANEL_DEPTH);
}

/* ---- Loading. Some releases of OpenBLAS have given wrong results on processors that were newer
 * than they were. So each way in which it is called is tried on small whole numbers, whose sums are
 * exact in any order. */

enum {
    TRIAL_SIDE = TILE_SIDE + 37,
    TRIAL_ELEMENTS = TRIAL_SIDE * TRIAL_SIDE,
};

struct product_trial {
    float operand[TRIAL_ELEMENTS];
    float result[TRIAL_ELEMENTS];
};

/* Multiplies a square matrix, or its transpose, by a vector. */
static void times_vector(struct matrix_operand matrix, const double *vector, double *result)
{
    for (uint64_t row = 0; row < TRIAL_SIDE; row++) {
        result[row] = 0;
        for (uint64_t column = 0; column < TRIAL_SIDE; column++) {
            int stride;
            const float *element = locate(matrix, TRIAL_SIDE, TRIAL_SIDE, row, column, &stride);
            result[row] += (double)*element * vector[column];
        }
    }
}

/* This is Freivalds' test: the result times a vector must equal left * (right * vector). */
static bool product_is_right(const struct matrix_product *product)
{
    double vector[TRIAL_SIDE];
    double partial[TRIAL_SIDE];
    double expected[TRIAL_SIDE];
    double actual[TRIAL_SIDE];
    for (size_t i = 0; i < TRIAL_SIDE; i++)
        vector[i] = (double)i + 1;
    times_vector(product->right, vector, partial);
    times_vector(product->left, partial, expected);
    times_vector((struct matrix_operand){.data = product->result}, vector, actual);
    for (size_t i = 0; i < TRIAL_SIDE; i++) {
        if (actual[i] != expected[i])
            return false;
    }
    return true;
}

static bool passes_trials(const struct blas *blas, struct thread_pool *pool,
                          struct product_trial *trial)
{
    static const bool transposed[][2] = {{false, false}, {false, true}, {true, false}};
    for (uint32_t i = 0; i < TRIAL_ELEMENTS; i++)
        trial->operand[i] = (float)(i * 2654435761U >> 28) - 8;
    for (size_t i = 0; i < sizeof transposed / sizeof *transposed; i++) {
        struct matrix_product product = {
            .rows = TRIAL_SIDE,
            .columns = TRIAL_SIDE,
            .depth = TRIAL_SIDE,
            .alpha = 1,
            .left = {trial->operand, transposed[i][0]},
            .right = {trial->operand, transposed[i][1]},
            .result = trial->result,
            .symmetric = transposed[i][0] != transposed[i][1],
        };
        uint64_t position = 0;
        bool finished = false;
        while (!finished)
            finished = products_multiply(blas, pool, &product, &position, &(uint64_t){0});
        if (!product_is_right(&product))
            return false;
    }
    return true;
}

bool products_load(struct blas *blas, struct thread_pool *pool, struct status *status)
{
    struct blas loaded;
    if (!blas_load(&loaded, status))
        return false;
    struct product_trial *trial = calloc(1, sizeof *trial);
    if (!trial)
        return fail_memory(status);
    bool passed = passes_trials(&loaded, pool, trial);
    free(trial);
    if (!passed)
        return fail(status, CODE_PRECONDITION,
                    "OpenBLAS gives a wrong result on this processor; install a newer one, or have "
                    "it use other kernels by setting OPENBLAS_CORETYPE, such as to Haswell, and "
                    "start the shards again");
    *blas = loaded;
    return true;
}
