/* Checks and reads records. A record describes one state of a job: everything but the elements of
 * its arrays. */
#pragma once

#include "common/model/tensor_rules.h"
#include "common/wire/message.h"
#include "stepwell/v1/training.pb-c.h"

static inline const Wire__Record *message_record(const struct message *message)
{
    return (const Wire__Record *)message->body;
}

static inline const struct rule *record_rule(const Wire__Record *record, size_t tensor)
{
    return rule_at(record->rules.data[tensor]);
}

static inline float record_scalar(const Wire__Record *record, size_t tensor, uint32_t index)
{
    return record->n_scalars ? record->scalars[tensor * RULE_MAX_SCALARS + index] : 0;
}

/* Returns whether a tensor has anything that only its own rule can go on from. */
bool record_has_state(const Wire__Record *record, size_t tensor);

/* Checks a whole record from a peer or a file, and works out each tensor's `elements`. A NULL
 * record fails, but a record with no map is allowed. */
bool record_check(Wire__Record *record, struct status *status);

/* Checks only `rules`, the step counts, `arrays` and `scalars`, against a model that is known to be
 * valid. */
bool record_check_counters(const Wire__Record *record, const struct model *model,
                           struct status *status);

/* Returns a model that borrows a checked record's tensors, without those of any optimizer state.
 * The caller must not free it. */
struct model record_model(const Wire__Record *record);

/* Returns the rule that a header or a manifest names, for a checked record. It is that of every
 * tensor that names none of its own. */
const struct rule *record_first_rule(const Wire__Record *record);

/* Checks a progress's names and sizes. NULL is allowed. */
bool progress_check(const Wire__Progress *progress, struct status *status);
