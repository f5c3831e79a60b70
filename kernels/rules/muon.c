/* torch.optim.Muon: momentum, made nearly orthogonal by a Newton-Schulz iteration. */
#include "kernels/rules/muon.h"

#include "kernels/stages.h"

enum muon_option {
    MUON_LR,
    MUON_WEIGHT_DECAY,
    MUON_MOMENTUM_FACTOR,
    MUON_NESTEROV,
    MUON_NS_A,
    MUON_NS_B,
    MUON_NS_C,
    MUON_EPS,
    MUON_NS_STEPS,
    MUON_ADJUST_LR_FN,
    MUON_OPTIONS,
};

enum muon_adjustment {
    MUON_ORIGINAL,
    MUON_MATCH_RMS_ADAMW,
    MUON_SPECTRAL_UNCLAMPED,
};

enum {
    MUON_DEFAULT_NS_STEPS = 5,
    MUON_MAX_NS_STEPS = 99,
    /* The elementwise stages and the norm take about as long as this many AdamW updates. */
    MUON_WORK_PER_ELEMENT = 2,
};

static double adjusted_lr(const double *options, double rows, double columns)
{
    switch ((enum muon_adjustment)options[MUON_ADJUST_LR_FN]) {
    case MUON_MATCH_RMS_ADAMW:
        return options[MUON_LR] * 0.2 * sqrt(fmax(rows, columns));
    case MUON_SPECTRAL_UNCLAMPED:
        return options[MUON_LR] * sqrt(rows / columns);
    case MUON_ORIGINAL:
        break;
    }
    return options[MUON_LR] * sqrt(fmax(1, rows / columns));
}

/* Lists the iteration, which starts from `x` and takes turns between it and `spare`. Returns the
 * one that holds the result. For a wide X, one step is
 *
 *     A = X * X',   B = b * A + c * A * A,   X = a * X + B * X.
 *
 * For a tall X it is the transpose of that, so that A is always the smaller of the two squares. */
static void *orthogonalize(struct stages *stages, void *x, void *spare)
{
    const struct tensor_update *update = stages->update;
    const double *options = update->options;
    uint64_t rows = update->shape.sizes[0];
    uint64_t columns = update->shape.sizes[1];
    bool tall = rows > columns;
    uint64_t side = tall ? columns : rows;
    uint64_t element_bytes = dtype_bytes(update->device->product_dtype);
    void *gram = stages_take(stages, side * side, element_bytes);
    void *polynomial = stages_take(stages, side * side, element_bytes);

    for (int i = 0; i < (int)options[MUON_NS_STEPS]; i++) {
        struct matrix_product square = {.rows = side, .columns = side, .symmetric = true};
        square.depth = tall ? rows : columns;
        square.alpha = 1;
        square.left = (struct matrix_operand){x, .transposed = tall};
        square.right = (struct matrix_operand){x, .transposed = !tall};
        square.result = gram;
        stages_multiply(stages, square);

        /* A is its own transpose. */
        square.depth = side;
        square.alpha = (float)options[MUON_NS_C];
        square.left = (struct matrix_operand){gram, .transposed = false};
        square.right = (struct matrix_operand){gram, .transposed = true};
        square.beta = (float)options[MUON_NS_B];
        square.addend = gram;
        square.result = polynomial;
        stages_multiply(stages, square);

        struct matrix_product next = {.rows = rows, .columns = columns, .depth = side, .alpha = 1};
        next.left.data = tall ? x : polynomial;
        next.right.data = tall ? polynomial : x;
        next.beta = (float)options[MUON_NS_A];
        next.addend = x;
        next.result = spare;
        stages_multiply(stages, next);
        spare = x;
        x = next.result;
    }
    return x;
}

static void list_stages(struct stages *stages)
{
    const struct tensor_update *update = stages->update;
    const double *options = update->options;
    const uint64_t *sizes = update->shape.sizes;
    uint64_t count = sizes[0] * sizes[1];
    enum dtype dtype = update->device->product_dtype;
    struct muon_step step = {
        .weights = update->weights,
        .buffer = update->moments[0],
        .direction = update->workspace,
        .least_norm = fmax(options[MUON_EPS], (double)FLT_MIN),
        .momentum = (float)options[MUON_MOMENTUM_FACTOR],
        .one_minus_momentum = (float)(1 - options[MUON_MOMENTUM_FACTOR]),
        .decay = (float)(1 - options[MUON_LR] * options[MUON_WEIGHT_DECAY]),
        .step_size = (float)adjusted_lr(options, (double)sizes[0], (double)sizes[1]),
        .nesterov = options[MUON_NESTEROV] != 0,
        .narrow = dtype == DTYPE_BF16,
    };
    /* Once it has been normalized, the direction's memory is free to hold the second matrix. */
    void *spare = stages_reuse_gradient(stages);
    step.matrix = stages_take(stages, count, dtype_bytes(dtype));
    step.scale = stages_take(stages, 1, sizeof *step.scale);

    stages_elementwise(stages, MUON_MOMENTUM, &step, 1, count);
    step.squares = stages_sum(stages, REDUCE_SQUARES, step.direction, 1, count, 1);
    stages_elementwise(stages, MUON_FIND_SCALE, &step, 1, 1);
    stages_elementwise(stages, MUON_NORMALIZE, &step, 1, count);
    step.matrix = orthogonalize(stages, step.matrix, spare);
    stages_elementwise(stages, MUON_APPLY, &step, 1, count);
}

static bool check_shape(struct tensor_shape shape, struct status *status)
{
    if (shape.dimensions != 2)
        return fail(status, CODE_INVALID,
                    "muon steps only matrices, and this tensor has %zu dimension%s; give it to "
                    "another optimizer, such as AdamW",
                    shape.dimensions, shape.dimensions == 1 ? "" : "s");
    if (shape.sizes[0] > MAX_MATRIX_SIDE || shape.sizes[1] > MAX_MATRIX_SIDE)
        return fail(status, CODE_INVALID,
                    "muon steps matrices of fewer than 2^31 rows and columns; split this tensor, "
                    "or give it to another optimizer, such as AdamW");
    return true;
}

/* This assumes the default number of steps, since a map must not depend on the options. */
static uint64_t work(struct tensor_shape shape)
{
    uint64_t count = tensor_shape_elements(shape);
    uint64_t side = shape.sizes[0] < shape.sizes[1] ? shape.sizes[0] : shape.sizes[1];
    /* Only half of each of the two symmetric products is worked out. */
    uint64_t multiplications = side * count / 2 + side * side * side / 2 + side * count;
    return MUON_WORK_PER_ELEMENT * count +
           multiplications / CPU_MULTIPLICATIONS_PER_ELEMENT * MUON_DEFAULT_NS_STEPS;
}

static bool is_whole_up_to(double value, int most)
{
    return value <= most && value == floor(value);
}

static bool check(const double *options, struct status *status)
{
    if (!is_whole_up_to(options[MUON_NS_STEPS], MUON_MAX_NS_STEPS))
        return fail(status, CODE_INVALID,
                    "muon's ns_steps is %.15g; it must be a whole number from 0 to %d",
                    options[MUON_NS_STEPS], MUON_MAX_NS_STEPS);
    if (!is_whole_up_to(options[MUON_ADJUST_LR_FN], MUON_SPECTRAL_UNCLAMPED))
        return fail(status, CODE_INVALID,
                    "muon's adjust_lr_fn is %.15g; it must be 0 (original), 1 (match_rms_adamw) or "
                    "2 (spectral_unclamped)",
                    options[MUON_ADJUST_LR_FN]);
    return true;
}

static const struct rule_option muon_options[MUON_OPTIONS] = {
    [MUON_LR] = {"lr", 1e-3, RULE_NOT_NEGATIVE},
    [MUON_WEIGHT_DECAY] = {"weight_decay", 0.1, RULE_NOT_NEGATIVE},
    [MUON_MOMENTUM_FACTOR] = {"momentum", 0.95, RULE_NOT_NEGATIVE},
    [MUON_NESTEROV] = {"nesterov", 1, RULE_FLAG},
    [MUON_NS_A] = {"ns_coefficient1", 3.4445, RULE_FINITE},
    [MUON_NS_B] = {"ns_coefficient2", -4.7750, RULE_FINITE},
    [MUON_NS_C] = {"ns_coefficient3", 2.0315, RULE_FINITE},
    [MUON_EPS] = {"eps", 1e-7, RULE_NOT_NEGATIVE},
    [MUON_NS_STEPS] = {"ns_steps", MUON_DEFAULT_NS_STEPS, RULE_NOT_NEGATIVE},
    [MUON_ADJUST_LR_FN] = {"adjust_lr_fn", MUON_ORIGINAL, RULE_NOT_NEGATIVE},
};

static const struct whole_rule muon_whole = {
    .multiplies = true,
    .check_shape = check_shape,
    .work = work,
    .list_stages = list_stages,
};

const struct rule muon_rule = {
    .name = "muon",
    .option_count = MUON_OPTIONS,
    .options = muon_options,
    .moments = {"momentum_buffer"},
    .check = check,
    .whole = &muon_whole,
};
