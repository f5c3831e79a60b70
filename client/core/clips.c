#include "client/core/clips.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/bits.h"
#include "common/base/limits.h"

bool clips_init(struct clips *clips, size_t tensor_count, struct status *status)
{
    *clips = (struct clips){.tensor_count = tensor_count,
                            .scales = calloc(tensor_count, sizeof *clips->scales)};
    if (!clips->scales)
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
    if (!list) {
        status_set_memory(status);
        return NULL;
    }
    clips->list = list;
    struct clip *clip = calloc(1, sizeof *clip + bits_bytes(clips->tensor_count));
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
}

void clips_clear(struct clips *clips)
{
    while (clips->count > 0)
        clips_remove_last(clips);
    clips_rewind(clips);
}

void clips_rewind(struct clips *clips)
{
    for (size_t i = 0; clips->any_scaled && i < clips->tensor_count; i++)
        clips->scales[i] = 1;
    clips->applied = 0;
    clips->any_scaled = false;
    clips->overflow = false;
}

/* Applies the next clip. A factor of NaN, which comes from a norm that is not finite, has the step
 * skipped. A factor of 1 or more changes nothing. */
static void apply_factor(struct clips *clips, double factor)
{
    const struct clip *clip = clips->list[clips->applied++];
    clips->overflow |= isnan(factor) != 0;
    for (size_t i = 0; factor < 1 && i < clips->tensor_count; i++) {
        if (bits_has(clip->tensors, i)) {
            clips->scales[i] *= factor;
            clips->any_scaled = true;
        }
    }
}

const struct clip *clips_advance(struct clips *clips)
{
    while (clips->applied < clips->count && clips->list[clips->applied]->norm_type == 0)
        apply_factor(clips, clips->list[clips->applied]->max_norm);
    return clips->applied < clips->count ? clips->list[clips->applied] : NULL;
}

void clips_apply_norm(struct clips *clips, double norm)
{
    /* torch's clip_grad_norm_ adds the same small term. */
    apply_factor(clips,
                 isfinite(norm) ? clips->list[clips->applied]->max_norm / (norm + 1e-6) : NAN);
}
