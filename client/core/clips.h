/* The clips of the step in hand, and the factor that they leave for each tensor.
 *
 * The cluster only measures norms and applies factors. A trainer keeps the clips themselves, so
 * that it can work them out again for each attempt, whose members, and so whose mean, may be
 * others.
 */
#pragma once

#include "common/model/model.h"

struct clip {
    double max_norm;  /* or, if `norm_type` is 0, the factor itself */
    double norm_type; /* 1, 2 or infinity; 0 for a clip that needs no measuring */
    uint8_t tensors[];
};

struct clips {
    size_t tensor_count;
    struct clip **list;
    size_t count;

    /* The first `applied` clips are in `scales`. */
    size_t applied;
    double *scales; /* by tensor */
    bool shortens;  /* some scale is not 1 */
    bool overflow;  /* some norm was not finite */
};

/* On failure they still need freeing. */
bool clips_init(struct clips *clips, size_t tensor_count, struct status *status);
void clips_free(struct clips *clips);

/* Adds a clip of no tensors, for the caller to fill. NULL if it fails. */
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

/* Applies that clip. Its norm is of the gradient as `scales` has left it. */
void clips_apply_norm(struct clips *clips, double norm);
