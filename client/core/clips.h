/* The clips of the current step, and the factor that they leave for each tensor's gradient.
 *
 * The cluster only measures norms and applies factors. The trainer keeps the clips themselves, so
 * that it can work them out again for each attempt. Another attempt may have other members, and so
 * another mean gradient. */
#pragma once

#include "common/model/model.h"

struct clip {
    double max_norm;   /* or, if `norm_type` is 0, the factor itself */
    double norm_type;  /* 1, 2 or infinity; 0 for a clip that needs no measuring */
    uint8_t tensors[]; /* the set of tensors that the clip covers */
};

struct clips {
    size_t tensor_count;
    struct clip **list;
    size_t count;

    /* The factors of the first `applied` clips have been multiplied into `scales`. */
    size_t applied;
    double *scales;  /* by tensor */
    bool any_scaled; /* some scale is not 1 */
    bool overflow;   /* some norm was not finite */
};

/* Starts with no clips. On failure the struct still needs freeing. */
bool clips_init(struct clips *clips, size_t tensor_count, struct status *status);
void clips_free(struct clips *clips);

/* Adds a clip with an empty set of tensors, for the caller to fill. Returns NULL on failure. */
struct clip *clips_add(struct clips *clips, double max_norm, double norm_type,
                       struct status *status);

/* Removes the last clip, which must not have been applied. */
void clips_remove_last(struct clips *clips);
void clips_clear(struct clips *clips);

/* Forgets every norm, for a new attempt. */
void clips_rewind(struct clips *clips);

/* Applies as many clips as it can. Returns the clip that needs its norm next, or NULL if all are
 * applied. */
const struct clip *clips_advance(struct clips *clips);

/* Applies the clip that clips_advance() returned. `norm` is that of the gradient times `scales`. */
void clips_apply_norm(struct clips *clips, double norm);
