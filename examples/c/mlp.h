/* A small classifier that learns which of three spirals a point lies on. It knows nothing of
 * Stepwell: put your own model in its place. */
#pragma once

#include <stdint.h>

enum {
    MLP_LAYERS = 3,
    MLP_MAX_WIDTH = 64,
};

/* The first `outputs` * `inputs` weights are a dense, row-major matrix. */
struct layer {
    int inputs;
    int outputs;
    float weight[MLP_MAX_WIDTH * MLP_MAX_WIDTH];
    float bias[MLP_MAX_WIDTH];
    float weight_gradient[MLP_MAX_WIDTH * MLP_MAX_WIDTH];
    float bias_gradient[MLP_MAX_WIDTH];
};

struct mlp {
    struct layer layers[MLP_LAYERS];
};

/* Means over a batch. */
struct score {
    double loss;
    double accuracy;
};

/* `random` is the state of a generator: start it at any number. */
void mlp_initialise(struct mlp *mlp, uint64_t *random);

/* Draws a batch of points, and sets the gradients to those of its mean loss. */
struct score mlp_backward(struct mlp *mlp, int points, uint64_t *random);

/* Draws a batch of points, and only scores it. */
struct score mlp_evaluate(const struct mlp *mlp, int points, uint64_t *random);

/* Returns a checksum of every bit of every weight and bias. */
uint64_t mlp_checksum(const struct mlp *mlp);
