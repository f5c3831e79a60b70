#include "mlp.h"

#include <math.h>
#include <stddef.h>
#include <string.h>

#define TWO_PI 6.2831853F

enum {
    SPIRALS = 3
};

/* One point on its way through: values[i] goes into layer i, and the last holds probabilities. */
struct activations {
    int spiral;
    float values[MLP_LAYERS + 1][MLP_MAX_WIDTH];
};

/* Returns a number from 0 up to 1, by Knuth's MMIX generator. */
static float uniform(uint64_t *random)
{
    *random = *random * 6364136223846793005U + 1442695040888963407U;
    return (float)(*random >> 40) / (1 << 24);
}

static void draw_point(struct activations *pass, uint64_t *random)
{
    pass->spiral = (int)(uniform(random) * SPIRALS);
    float along = 0.1F + 0.9F * uniform(random);
    float noise = 0.2F * (uniform(random) - 0.5F);
    float angle = TWO_PI * ((float)pass->spiral / SPIRALS + along + noise);
    pass->values[0][0] = 2 * along * cosf(angle);
    pass->values[0][1] = 2 * along * sinf(angle);
}

void mlp_initialise(struct mlp *mlp, uint64_t *random)
{
    static const int widths[MLP_LAYERS + 1] = {2, MLP_MAX_WIDTH, MLP_MAX_WIDTH, SPIRALS};
    for (int i = 0; i < MLP_LAYERS; i++) {
        struct layer *layer = &mlp->layers[i];
        layer->inputs = widths[i];
        layer->outputs = widths[i + 1];
        float bound = 1 / sqrtf((float)layer->inputs);
        for (int j = 0; j < layer->outputs * layer->inputs; j++)
            layer->weight[j] = bound * (2 * uniform(random) - 1);
        for (int j = 0; j < layer->outputs; j++)
            layer->bias[j] = bound * (2 * uniform(random) - 1);
    }
}

/* Turns scores into probabilities, in place, and returns the index of the largest. */
static int softmax(float *values)
{
    int best = 0;
    for (int i = 1; i < SPIRALS; i++)
        best = values[i] > values[best] ? i : best;
    float largest = values[best];
    float total = 0;
    for (int i = 0; i < SPIRALS; i++) {
        values[i] = expf(values[i] - largest);
        total += values[i];
    }
    for (int i = 0; i < SPIRALS; i++)
        values[i] /= total;
    return best;
}

/* Adds the point's share of a batch of `points` to `score`. Hidden layers end in a ReLU. */
static void forward(const struct mlp *mlp, struct activations *pass, int points,
                    struct score *score)
{
    for (int i = 0; i < MLP_LAYERS; i++) {
        const struct layer *layer = &mlp->layers[i];
        for (int out = 0; out < layer->outputs; out++) {
            float sum = layer->bias[out];
            for (int in = 0; in < layer->inputs; in++)
                sum += layer->weight[out * layer->inputs + in] * pass->values[i][in];
            pass->values[i + 1][out] = i + 1 < MLP_LAYERS && sum < 0 ? 0 : sum;
        }
    }
    float *probabilities = pass->values[MLP_LAYERS];
    score->accuracy += (softmax(probabilities) == pass->spiral ? 1.0 : 0.0) / points;
    score->loss -= log((double)probabilities[pass->spiral]) / points;
}

/* `slope` is the loss's derivative by the layer's outputs, and becomes that by its inputs. */
static void backward_layer(struct layer *layer, const float *inputs, float slope[MLP_MAX_WIDTH])
{
    float below[MLP_MAX_WIDTH] = {0};
    for (int out = 0; out < layer->outputs; out++) {
        layer->bias_gradient[out] += slope[out];
        for (int in = 0; in < layer->inputs; in++) {
            layer->weight_gradient[out * layer->inputs + in] += slope[out] * inputs[in];
            below[in] += slope[out] * layer->weight[out * layer->inputs + in];
        }
    }
    for (int in = 0; in < layer->inputs; in++)
        slope[in] = inputs[in] > 0 ? below[in] : 0;
}

static void backward(struct mlp *mlp, const struct activations *pass, int points)
{
    float slope[MLP_MAX_WIDTH] = {0};
    for (int i = 0; i < SPIRALS; i++)
        slope[i] = (pass->values[MLP_LAYERS][i] - (float)(i == pass->spiral)) / (float)points;
    for (int i = MLP_LAYERS - 1; i >= 0; i--)
        backward_layer(&mlp->layers[i], pass->values[i], slope);
}

struct score mlp_backward(struct mlp *mlp, int points, uint64_t *random)
{
    for (int i = 0; i < MLP_LAYERS; i++) {
        struct layer *layer = &mlp->layers[i];
        memset(layer->weight_gradient, 0, sizeof layer->weight_gradient);
        memset(layer->bias_gradient, 0, sizeof layer->bias_gradient);
    }
    struct score score = {0};
    struct activations pass = {0};
    for (int i = 0; i < points; i++) {
        draw_point(&pass, random);
        forward(mlp, &pass, points, &score);
        backward(mlp, &pass, points);
    }
    return score;
}

struct score mlp_evaluate(const struct mlp *mlp, int points, uint64_t *random)
{
    struct score score = {0};
    struct activations pass = {0};
    for (int i = 0; i < points; i++) {
        draw_point(&pass, random);
        forward(mlp, &pass, points, &score);
    }
    return score;
}

/* Adds the values' bytes to an FNV-1a hash. */
static uint64_t hash_floats(uint64_t hash, const float *values, int count)
{
    const unsigned char *bytes = (const unsigned char *)values;
    for (size_t i = 0; i < (size_t)count * sizeof *values; i++)
        hash = (hash ^ bytes[i]) * 0x100000001b3U;
    return hash;
}

uint64_t mlp_checksum(const struct mlp *mlp)
{
    uint64_t hash = 0xcbf29ce484222325U;
    for (int i = 0; i < MLP_LAYERS; i++) {
        const struct layer *layer = &mlp->layers[i];
        hash = hash_floats(hash, layer->weight, layer->outputs * layer->inputs);
        hash = hash_floats(hash, layer->bias, layer->outputs);
    }
    return hash;
}
