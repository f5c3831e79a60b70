/* Checks and reads records. A record describes one state of a job: everything but the elements of
 * its arrays. */
#pragma once

#include "common/model/model.h"
#include "common/wire/message.h"
#include "kernels/rule.h"
#include "stepwell/v1/training.pb-c.h"

static inline const Wire__Record *message_record(const struct message *message)
{
    return (const Wire__Record *)message->body;
}

static inline float record_scalar(const Wire__Record *record, size_t tensor)
{
    return record->n_scalars ? record->scalars[tensor] : 0;
}

/* Checks a whole record from a peer or a file, and works out each tensor's `elements`. A NULL
 * record fails, but a record with no map is allowed. */
bool record_check(Wire__Record *record, struct status *status);

/* Checks only the step counts, `arrays` and `scalars`, against a model and a rule that are known to
 * be valid. */
bool record_check_counters(const Wire__Record *record, const struct model *model,
                           const struct rule *rule, struct status *status);

/* Returns a model that borrows a checked record's tensors. The caller must not free it. */
struct model record_model(const Wire__Record *record);

/* Checks a progress's names and sizes. NULL is allowed. */
bool progress_check(const Wire__Progress *progress, struct status *status);

/* Finds the number of a moment's array, given torch.optim's name for the moment. The moments'
 * arrays count from 1, since array 0 is the weights. */
bool rule_find_array(const struct rule *rule, const char *moment, uint32_t *array,
                     struct status *status);
