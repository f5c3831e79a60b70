/* Resolves a trainer's options: it checks them, and fills in the gaps from the environment and from
 * the defaults. */
#pragma once

#include <limits.h>

#include "common/base/limits.h"
#include "common/model/model.h"
#include "kernels/rule.h"
#include "stepwell.h"

struct config {
    const struct rule *rule;             /* NULL for a reader */
    char address[MAX_ADDRESS_BYTES + 1]; /* empty for a private shard */
    char private_storage[PATH_MAX];      /* where a private shard saves; empty if it does not */
    char job[MAX_JOB_NAME_BYTES + 1];
    uint32_t rank;
    uint32_t world_size;
    const char *world_size_variable; /* the variable that gave the world size, or NULL */
    uint32_t min_trainers;
    char device[32];
    bool resume;
    bool anonymous; /* as in Join */
    uint64_t run;   /* as in Join */
    bool grpc_only;
    struct wire_dtypes dtypes;
    uint64_t timeout_ms;
};

bool config_resolve(struct config *config, const stepwell_options *options, struct status *status);
