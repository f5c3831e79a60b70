/* The serial model's arithmetic on gradients: their sums, means, norms and clips.
 *
 * A sum or a mean is kept as the weights of a state, whose `arrays` says which tensors have one. */
#pragma once

#include "tests/simulator/intents.h"

/* Beside this weight, a gradient that is to overflow is itself finite. */
#define HUGE_WEIGHT 0x1p40F

/* A reduce that the lead has decided. */
struct reduce_round {
    struct round_id round_id;
    uint64_t calls[RANKS];
    bool finite;
    uint64_t samples; /* whose gradients are in the mean */
    struct model_state mean;
};

void gradients_begin(void);

/* Returns whether the gradient has the tensor, and if so writes its elements. */
bool gradient_fill(const struct gradient *gradient, size_t tensor, float *elements);

/* Returns whether the gradient goes into sums, which one of weight 0 does not. */
static inline bool gradient_counts(const struct gradient *gradient)
{
    return !gradient->weighted || gradient->weight > 0;
}

/* Returns what the participants' sum is divided by. */
double gradients_total_weight(const struct participants *participants);

/* Returns the samples that the participants' gradients were computed from, by their own trainers or
 * by those whose mean they hold. Requires that no two trainers have computed the same one. */
uint64_t gradients_samples(const struct participants *participants);

/* Sums a set of tensors in rank order. Returns whether no gradient overflowed. */
bool gradients_sum(const struct participants *participants, unsigned tensors,
                   struct model_state *sums);

/* Finds what a gradient's first `count` clips multiply each tensor's mean by. Returns false if one
 * of their factors is not a number. */
bool gradients_clip(const struct gradient *gradient, size_t count, const struct model_state *sums,
                    double total_weight, double scales[static TENSORS]);

/* Returns the norm that a clip finds, after earlier clips have left these scales. */
double gradients_norm(const struct clip_intent *clip, const struct model_state *sums,
                      double total_weight, const double scales[static TENSORS]);

/* Works out a reduce, which becomes the latest. */
void gradients_reduce(const struct participants *participants, struct round_id round_id);

/* Reductions count from 1, up to the latest. */
size_t gradients_latest_reduction(void);
const struct reduce_round *gradients_reduction(size_t index);
