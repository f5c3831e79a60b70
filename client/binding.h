/* What libstepwell exports for its Python package alone. These are not in stepwell.h, and may
 * change with any release. They follow that header's rules. */
#pragma once

#include "stepwell.h"

#include "common/base/byte_range.h"
#include "common/base/limits.h"

/* The answer to a comparison. Its pointers are valid until the next call. */
struct binding_comparison {
    /* The first few distinct values of the trainers that count, each with the lowest rank that gave
     * it. A trainer that has just joined does not count, unless none has stepped. */
    struct {
        uint32_t rank;
        struct byte_range value;
    } values[MAX_DISTINCT_VALUES];
    uint32_t value_count;
    uint32_t rank_count; /* of those that count and gave a value */
    int32_t silent_rank; /* the lowest that counts and made another call; -1 if none did */
    bool counts;         /* this trainer does */
};

/* Whether the trainer is this process's, has joined, and has not failed. A call may be pending. */
bool stepwellpy_is_member(stepwell_trainer *trainer);

/* Sends a value to be compared under `topic`, which is not 0, and waits until every trainer is in
 * some call. With an `objection`, all those calls fail with it instead, this one too. */
stepwell_code stepwellpy_compare(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                 uint32_t topic, const void *value, size_t bytes,
                                 const char *objection, stepwell_status *status);
stepwell_code stepwellpy_get_comparison(stepwell_trainer *trainer,
                                        struct binding_comparison *comparison,
                                        stepwell_status *status);

/* Writes the selected weights into the job, and drops its values of the `dropped` tensors. No other
 * trainer takes part or is told. `digest` names the values. If `unanimous`, the store is declined
 * unless every other trainer of the last step has asked for the same digest. */
stepwell_code stepwellpy_store(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                               const bool *dropped, uint64_t digest, bool unanimous,
                               stepwell_status *status);

/* A clip of the selected gradients whose factor is known, so it waits for nobody. */
stepwell_code stepwellpy_scale_gradients(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                         double factor, stepwell_status *status);

/* The ranges lie on the trainer's device, and `stream` is as in stepwell_arrays. */
stepwell_code stepwellpy_checksums(stepwell_trainer *trainer, const struct byte_range *ranges,
                                   size_t count, void *stream, uint64_t *checksums,
                                   stepwell_status *status);

/* The functions of common/shm/private_view.h, for the memory of stepwell_share_weights(). The first
 * returns how far the view lies from that memory, or 0 if there can be none. */
ptrdiff_t stepwellpy_map_private_view(stepwell_memory *memory);
void stepwellpy_find_written(const struct byte_range *ranges, size_t count, bool *written);
void stepwellpy_revert(const void *data, uint64_t bytes);

/* Has the process exit with 1 where it would exit with 0. Python ignores an exception at exit. */
void stepwellpy_fail_at_exit(void);
