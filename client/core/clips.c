#include "client/core/clips.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/bits.h"
#include "common/limits.h"

bool clips_init(struct clips *clips, size_t tensor_count, struct status *status)
{
    *clips = (struct clips){.tensor_count = tensor_count,
                            .scales = calloc(tensor_count, sizeof *clips->scales),
                            .unmeasured = calloc(bits_bytes(tensor_count), 1),
                            .asked = calloc(bits_bytes(tensor_count), 1)};
    if (!clips->scales || !clips->unmeasured || !clips->asked)
        return fail_memory(status);
    for (size_t i = 0; i < tensor_count; i++)
        clips->scales[i] = 1;
    return true;
}

void clips_free(struct clips *clips)
{
    clips_clear(clips);
    free(clips->list);
    free(clips->scales);
    free(clips->unmeasured);
    free(clips->asked);
}

struct clip *clips_add(struct clips *clips, double max_norm, double norm_type,
                       struct status *status)
{
    if (clips->count == MAX_CLIPS) {
        status_set(status, CODE_INVALID,
                   "a step may be clipped at most %u times; make the step, or discard it",
                   MAX_CLIPS);
        return NULL;
    }
    struct clip **list = reallocarray(clips->list, clips->count + 1, sizeof(struct clip *));
    if (list)
        clips->list = list;
    struct clip *clip = list ? calloc(1, sizeof *clip + bits_bytes(clips->tensor_count)) : NULL;
    if (!clip) {
        status_set_memory(status);
        return NULL;
    }
    clip->max_norm = max_norm;
    clip->norm_type = norm_type;
    list[clips->count++] = clip;
    return clip;
}

void clips_remove_last(struct clips *clips)
{
    free(clips->list[--clips->count]);
    if (clips->applied > clips->count)
        clips->applied = clips->count;
    clips->measuring = false;
}

void clips_clear(struct clips *clips)
{
    while (clips->count > 0)
        clips_remove_last(clips);
    clips_rewind(clips);
}

void clips_rewind(struct clips *clips)
{
    for (size_t i = 0; clips->shortens && i < clips->tensor_count; i++)
        clips->scales[i] = 1;
    clips->applied = 0;
    clips->shortens = clips->overflow = clips->measuring = false;
}

/* A factor that is not a number, from a norm that is not finite, has the step skipped. */
static void apply(struct clips *clips, double factor)
{
    const struct clip *clip = clips->list[clips->applied++];
    clips->measuring = false;
    clips->overflow |= isnan(factor) != 0;
    for (size_t i = 0; factor < 1 && i < clips->tensor_count; i++) {
        if (bits_has(clip->tensors, i)) {
            clips->scales[i] *= factor;
            clips->shortens = true;
        }
    }
}

/* The scale of the first tensor in the set; 1 if there is none. */
static double first_scale(const struct clips *clips, const uint8_t *set)
{
    for (size_t i = 0; i < clips->tensor_count; i++)
        if (bits_has(set, i))
            return clips->scales[i];
    return 1;
}

const struct clip *clips_advance(struct clips *clips)
{
    while (clips->applied < clips->count && clips->list[clips->applied]->norm_type == 0)
        apply(clips, clips->list[clips->applied]->max_norm);
    if (clips->applied == clips->count)
        return NULL;
    const struct clip *clip = clips->list[clips->applied];
    size_t bytes = bits_bytes(clips->tensor_count);
    if (!clips->measuring) {
        memcpy(clips->unmeasured, clip->tensors, bytes);
        clips->norm = 0;
        clips->measuring = true;
    }
    double scale = first_scale(clips, clips->unmeasured);
    memset(clips->asked, 0, bytes);
    for (size_t i = 0; i < clips->tensor_count; i++)
        if (bits_has(clips->unmeasured, i) && clips->scales[i] == scale)
            bits_add(clips->asked, i);
    return clip;
}

/* The norm of two disjoint parts together. */
static double join_norms(double a, double b, double norm_type)
{
    if (isnan(a) || isnan(b))
        return NAN;
    if (norm_type == 1)
        return a + b;
    return norm_type == 2 ? hypot(a, b) : fmax(a, b);
}

void clips_hear_norm(struct clips *clips, double norm, const uint8_t *measured)
{
    struct clip *clip = clips->list[clips->applied];
    clips->norm = join_norms(clips->norm, first_scale(clips, measured) * norm, clip->norm_type);
    bits_add_all(clip->tensors, measured, clips->tensor_count);
    bool is_whole = true;
    for (size_t i = 0; i < bits_bytes(clips->tensor_count); i++) {
        clips->unmeasured[i] &= (uint8_t)~clips->asked[i] & (uint8_t)~measured[i];
        is_whole &= clips->unmeasured[i] == 0;
    }
    /* torch's clip_grad_norm_ adds the same small term. */
    if (is_whole)
        apply(clips, isfinite(clips->norm) ? clip->max_norm / (clips->norm + 1e-6) : NAN);
}
