/* The trainers and readers of cluster_fuzz, which use their cores as libstepwell does. */
#pragma once

#include "client/core/trainer.h"

enum {
    FUZZ_TRAINERS = 4
};

enum trainer_command {
    COMMAND_STEP,
    COMMAND_CLIP,
    COMMAND_ASSIGN,
    COMMAND_LOAD,
    COMMAND_SIT_OUT,
    COMMAND_SCALE,
    COMMAND_REDUCE,
    COMMAND_COMPARE,
    COMMAND_STORE,
    COMMAND_OFFER, /* offers gradients ahead of their step */
    COMMAND_DISCARD,
    COMMAND_PROGRESS,
    COMMAND_WEIGH,  /* sets the weight of the later calls */
    COMMAND_SAMPLE, /* sets a sampler, and draws, uses and returns batches */
    COMMAND_READ,
    COMMAND_SAVE,
    COMMAND_FREEZE, /* or thaws a frozen trainer */
    COMMAND_LEAVE,
    COMMAND_DIE,
    COMMANDS,
};

/* Replaces trainer `index` with one that begins to join. The bits of `options` choose the rule, the
 * world size, the transport and the types. */
void trainers_join(size_t index, const char *job, uint32_t rank, uint8_t options);

/* Has a trainer begin a command, whose arguments the bits of `variant` choose. A trainer that
 * cannot do that just now does nothing. */
void trainers_command(size_t index, enum trainer_command command, uint8_t variant);

/* Polls every trainer that is not frozen. Returns whether there was anything to do. */
bool trainers_poll(void);

/* Returns a trainer's core, or NULL if the trainer is absent. */
const struct trainer *trainers_core(size_t index);
