/* The real cores of a cluster and of its trainers, in one thread, on a fake clock, joined by tapped
 * links. Its storage is the shelf. There is one at a time. */
#pragma once

#include "client/core/query.h"
#include "client/core/trainer.h"
#include "tests/fuzz/fuzz.h"

enum {
    STAGE_SHARDS = 2,
    STAGE_ACTORS = 4,
};

/* ---- stage.c */

extern struct stage {
    uint64_t now_ms;
    struct device *device;
} stage;

/* The bits of `setting` choose the shards, the storage, the tuning and the length of a poll. */
void stage_begin(uint8_t setting);
void stage_end(void);

/* Puts new seats and tickets beyond any guess that still waits, as real, random ones are. */
void stage_outrun_early_pushes(void);

/* A dialler's function. */
struct link *stage_dial(void *context, const char *address, const struct rpc_method *method);
fd_passing_function stage_hand_over;

/* Polls everything once, or until nothing has more to do. The clock stands still. */
bool stage_turn(void);
void stage_settle(void);

/* A shard that ends is replaced at once. */
void stage_kill(uint32_t shard);
void stage_retire(uint32_t shard);

/* ---- actors.c: trainers, each of which does nothing if it cannot do as it is told */

enum deed {
    DEED_STEP,
    DEED_CLIP,
    DEED_ASSIGN,
    DEED_LOAD,
    DEED_SIT_OUT,
    DEED_SCALE,
    DEED_REDUCE,
    DEED_COMPARE,
    DEED_STORE,
    DEED_OFFER, /* gradients, ahead of their step */
    DEED_DISCARD,
    DEED_PROGRESS,
    DEED_READ,
    DEED_SAVE,
    DEED_FREEZE, /* or thaw */
    DEED_LEAVE,
    DEED_DIE,
    DEEDS,
};

/* The bits of `setting` choose the rule, the world, the transport and the types. */
void actor_join(size_t index, const char *job, uint32_t rank, uint8_t setting);
void actor_do(size_t index, enum deed deed, uint8_t manner);
bool actors_poll(void);

/* NULL if it is absent. */
const struct trainer *actor_trainer(size_t index);
