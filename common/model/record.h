/* A record describes one state of a job: all of it but the elements. */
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

/* Checks all of a record from a peer or a file; either it or its map may be NULL, but only the
 * second passes. Works out each tensor's `elements`. */
bool record_check(Wire__Record *record, struct status *status);

/* Checks only `steps`, `arrays` and `scalars`, against a model and a rule known to be sound. */
bool record_check_counters(const Wire__Record *record, const struct model *model,
                           const struct rule *rule, struct status *status);

/* A view of a checked record's tensors. It is not to be freed. */
struct model record_model(const Wire__Record *record);

/* NULL passes. */
bool progress_check(const Wire__Progress *progress, struct status *status);

/* A moment's array, from 1, by torch.optim's name for it. */
bool rule_find_array(const struct rule *rule, const char *moment, uint32_t *array,
                     struct status *status);
