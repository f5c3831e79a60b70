#include "tests/simulator/gradients.h"

#include <math.h>

enum {
    MAX_REDUCTIONS = 1024
};

static struct reduction reductions[MAX_REDUCTIONS];
static size_t latest;

void gradients_begin(void)
{
    latest = 0;
}

/* Tenths make the order of a sum show. Adding zero turns a negative zero into a positive one. */
bool gradient_fill(const struct gradient *gradient, size_t tensor, float *elements)
{
    size_t count = tensor_elements(tensor);
    if (gradient->means[tensor]) {
        const struct state *mean = &reductions[gradient->means[tensor]].mean;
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
    if ((bits >> 8) % (16 * world.setting.variety) == tensor)
        elements[0] = INFINITY;
    return true;
}

bool gradients_sum(const struct crew *crew, unsigned tensors, struct state *sums)
{
    bool finite = true;
    state_clear(sums);
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        if (!crew->pledges[rank])
            continue;
        const struct gradient *gradient = &crew->pledges[rank]->gradient;
        finite &= !gradient->overflowed;
        for (size_t i = 0; i < TENSORS; i++) {
            float *elements = state_array(sums, i, 1);
            float *sum = state_array(sums, i, 0);
            if (!(tensors >> i & 1) || !gradient_fill(gradient, i, elements))
                continue;
            sums->arrays[i] = ARRAYS_WEIGHTS;
            finite &= isfinite(elements[0]) != 0;
            for (size_t k = 0, count = tensor_elements(i); k < count; k++)
                sum[k] += elements[k];
        }
    }
    return finite;
}

static double norm_of_sums(const struct state *sums, unsigned tensors, double type)
{
    double total = 0;
    for (size_t i = 0; i < TENSORS; i++) {
        const float *sum = state_array(sums, i, 0);
        for (size_t k = 0, count = tensors >> i & 1 ? tensor_elements(i) : 0; k < count; k++) {
            double size = fabsf(sum[k]);
            total = type == 1 ? total + size : type == 2 ? total + size * size : fmax(total, size);
        }
    }
    return type == 2 ? sqrt(total) : total;
}

/* The tensors are taken a scale at a time, from the least up, which fixes the norm's last bits. */
double gradients_norm(const struct pledged_clip *clip, const struct state *sums, uint32_t members,
                      const double scales[static TENSORS])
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
        double part = least * (1.0 / members * norm_of_sums(sums, tensors, type));
        if (!isfinite(part))
            return part;
        norm = type == 1 ? norm + part : type == 2 ? hypot(norm, part) : fmax(norm, part);
        left &= ~tensors;
    }
    return norm;
}

bool gradients_clip(const struct gradient *gradient, size_t count, const struct state *sums,
                    uint32_t members, double scales[static TENSORS])
{
    bool sound = true;
    for (size_t i = 0; i < TENSORS; i++)
        scales[i] = 1;
    for (const struct pledged_clip *clip = gradient->clips; clip < gradient->clips + count;
         clip++) {
        double factor = clip->max_norm;
        if (clip->norm_type != 0) {
            double norm = gradients_norm(clip, sums, members, scales);
            factor = isfinite(norm) ? clip->max_norm / (norm + 1e-6) : NAN;
        }
        sound &= !isnan(factor);
        for (size_t i = 0; factor < 1 && i < TENSORS; i++)
            scales[i] *= clip->tensors >> i & 1 ? factor : 1;
    }
    return sound;
}

void gradients_reduce(const struct crew *crew, struct round_id round_id)
{
    require(latest + 1 < MAX_REDUCTIONS, "no progress in %d reduces", MAX_REDUCTIONS);
    latest += latest + 1 < MAX_REDUCTIONS;
    struct reduction *reduction = &reductions[latest];
    reduction->round_id = round_id;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        const struct pledge *pledge = crew->pledges[rank];
        reduction->calls[rank] = pledge ? pledge->call : 0;
        require(!pledge || (pledge->goal == WIRE__GOAL__GOAL_REDUCE &&
                            pledge->selected == crew->lowest->selected),
                "rank %u did not ask for the reduce", rank);
    }
    reduction->finite = gradients_sum(crew, crew->lowest->selected, &reduction->mean);
    float factor = (float)(1.0 / crew->count);
    for (float *mean = reduction->mean.values; mean < state_array(&reduction->mean, BUFFER, 0);
         mean++)
        *mean *= factor;
    note(SEEN_REDUCE);
}

size_t gradients_latest_reduction(void)
{
    return latest;
}

const struct reduction *gradients_reduction(size_t index)
{
    return &reductions[index];
}
