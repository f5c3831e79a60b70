#include "tests/simulator/gradients.h"

#include <math.h>

enum {
    MAX_REDUCTIONS = 1024
};

static struct reduce_round reductions[MAX_REDUCTIONS];
static size_t latest;

void gradients_begin(void)
{
    latest = 0;
}

/* The elements are tenths, which round, so that a sum in the wrong order gives other bits. Adding
 * zero turns a negative zero into a positive one. */
bool gradient_fill(const struct gradient *gradient, size_t tensor, float *elements)
{
    size_t count = tensor_elements(tensor);
    if (gradient->means[tensor]) {
        const struct model_state *mean = &reductions[gradient->means[tensor]].mean;
        const float *values = state_array(mean, tensor, 0);
        for (size_t i = 0; mean->arrays[tensor] && i < count; i++)
            elements[i] = gradient->whole ? truncf(values[i]) + 0.0F : values[i];
        return mean->arrays[tensor];
    }
    uint64_t bits = mix(gradient->nonce);
    if (tensor == BUFFER || (tensor >= RARE && bits >> tensor & 1))
        return false;
    nonce_fill(gradient->nonce, tensor, 1, elements);
    for (size_t i = 0; !gradient->whole && i < count; i++)
        elements[i] *= 0.1F;
    if ((bits >> 8) % (16 * world.scenario.unusual_odds) == tensor)
        elements[0] = gradient->weight == HUGE_WEIGHT ? 0x1p100F : INFINITY;
    return true;
}

double gradients_total_weight(const struct participants *participants)
{
    double total = 0;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        const struct intent *intent = participants->intents[rank];
        if (intent)
            total += intent->gradient.weighted ? (double)intent->gradient.weight : 1;
    }
    return total;
}

uint64_t gradients_samples(const struct participants *participants)
{
    uint64_t own = 0;
    uint64_t reduced = 0;
    uint64_t unreduced = 0;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        if (!participants->intents[rank])
            continue;
        const struct gradient *gradient = &participants->intents[rank]->gradient;
        require(!(own & gradient->samples), "rank %u has a sample that a lower rank has", rank);
        own |= gradient->samples;
        uint64_t in_means = 0;
        for (size_t i = 0; i < TENSORS; i++)
            in_means |= gradient->means[i] ? reductions[gradient->means[i]].samples : 0;
        /* An optimizer in the trainer steps by the mean, whatever the trainer's weight. */
        if (gradient_counts(gradient) || world.scenario.trainer_tensors)
            reduced |= in_means;
        unreduced |= gradient->samples & ~in_means;
    }
    require(!(reduced & unreduced), "a sample is in one rank's gradient and in another's mean");
    return own | reduced;
}

bool gradients_sum(const struct participants *participants, unsigned tensors,
                   struct model_state *sums)
{
    bool finite = true;
    state_clear(sums);
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        if (!participants->intents[rank] ||
            !gradient_counts(&participants->intents[rank]->gradient))
            continue;
        const struct gradient *gradient = &participants->intents[rank]->gradient;
        float weight = gradient->weighted ? gradient->weight : 1;
        finite &= !gradient->overflowed;
        for (size_t i = 0; i < TENSORS; i++) {
            float *elements = state_array(sums, i, 1);
            float *sum = state_array(sums, i, 0);
            if (!(tensors >> i & 1) || !gradient_fill(gradient, i, elements))
                continue;
            sums->arrays[i] = ARRAYS_WEIGHTS;
            finite &= isfinite(weight * elements[0]) != 0;
            for (size_t k = 0, count = tensor_elements(i); k < count; k++)
                sum[k] += weight * elements[k];
        }
    }
    return finite;
}

/* Returns the norm of two parts together, given the norm of each. */
static double join_norms(double a, double b, double type)
{
    if (type == 1)
        return a + b;
    return type == 2 ? hypot(a, b) : fmax(a, b);
}

static double norm_of_sums(const struct model_state *sums, unsigned tensors, double type)
{
    double total = 0;
    for (size_t i = 0; i < TENSORS; i++) {
        if (!(tensors >> i & 1))
            continue;
        const float *sum = state_array(sums, i, 0);
        for (size_t k = 0, count = tensor_elements(i); k < count; k++) {
            double size = fabsf(sum[k]);
            if (type == 1)
                total += size;
            else if (type == 2)
                total += size * size;
            else
                total = fmax(total, size);
        }
    }
    return type == 2 ? sqrt(total) : total;
}

/* Like the trainer, this takes the tensors one scale at a time, from the least up. That order
 * decides the norm's last bits. */
double gradients_norm(const struct clip_intent *clip, const struct model_state *sums,
                      double total_weight, const double scales[static TENSORS])
{
    double type = clip->norm_type;
    double norm = 0;
    for (unsigned left = clip->tensors & state_assigned(sums); left;) {
        double least = 1;
        for (size_t i = 0; i < TENSORS; i++)
            least = left >> i & 1 ? fmin(least, scales[i]) : least;
        unsigned tensors = 0;
        for (size_t i = 0; i < TENSORS; i++)
            tensors |= scales[i] == least ? left & 1U << i : 0;
        double part = least * (1.0 / total_weight * norm_of_sums(sums, tensors, type));
        if (!isfinite(part))
            return part;
        norm = join_norms(norm, part, type);
        left &= ~tensors;
    }
    return norm;
}

bool gradients_clip(const struct gradient *gradient, size_t count, const struct model_state *sums,
                    double total_weight, double scales[static TENSORS])
{
    bool sound = true;
    for (size_t i = 0; i < TENSORS; i++)
        scales[i] = 1;
    for (const struct clip_intent *clip = gradient->clips; clip < gradient->clips + count; clip++) {
        double factor = clip->max_norm;
        if (clip->norm_type != 0) {
            double norm = gradients_norm(clip, sums, total_weight, scales);
            factor = isfinite(norm) ? clip->max_norm / (norm + 1e-6) : NAN;
        }
        sound &= !isnan(factor);
        for (size_t i = 0; factor < 1 && i < TENSORS; i++)
            scales[i] *= clip->tensors >> i & 1 ? factor : 1;
    }
    return sound;
}

void gradients_reduce(const struct participants *participants, struct round_id round_id)
{
    require(latest + 1 < MAX_REDUCTIONS, "no progress in %d reduces", MAX_REDUCTIONS);
    if (latest + 1 < MAX_REDUCTIONS)
        latest++;
    struct reduce_round *reduction = &reductions[latest];
    reduction->round_id = round_id;
    /* The members' selections may differ in the tensors that none of them pushes. */
    bool any_pushes = false;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        any_pushes |=
            participants->intents[rank] && gradient_counts(&participants->intents[rank]->gradient);
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        const struct intent *intent = participants->intents[rank];
        reduction->calls[rank] = intent ? intent->call : 0;
        require(!intent || (intent->goal == WIRE__GOAL__GOAL_REDUCE &&
                            (!any_pushes || intent->selected == participants->lowest->selected)),
                "rank %u did not ask for the reduce", rank);
    }
    reduction->finite =
        gradients_sum(participants, participants->lowest->selected, &reduction->mean);
    reduction->samples = gradients_samples(participants);
    float factor = (float)(1.0 / gradients_total_weight(participants));
    for (float *mean = reduction->mean.values; mean < state_array(&reduction->mean, BUFFER, 0);
         mean++)
        *mean *= factor;
    count_event(SEEN_REDUCE);
}

size_t gradients_latest_reduction(void)
{
    return latest;
}

const struct reduce_round *gradients_reduction(size_t index)
{
    return &reductions[index];
}
