/* The checkpoints that the fake storage has, and which state of the reference each one is. */
#pragma once

#include "tests/simulator/state.h"

enum {
    MAX_CHECKPOINTS = 512
};

struct saved_checkpoint {
    struct message *record; /* NULL unless it is committed */
    size_t state;           /* its index in the reference */
    uint32_t files;         /* a bit for each shard whose file is complete */
    bool damaged;
    bool deleted;
    bool is_stale; /* a stale lead saved it */
    struct model_state contents;
};

struct saved_checkpoints {
    uint64_t last_id;    /* ids count from 1 */
    uint64_t retired_id; /* the checkpoints up to this id are retired */
    uint64_t listed_id;  /* `last_id` when a lead last began to look for one to resume from */
    struct saved_checkpoint by_id[MAX_CHECKPOINTS + 1];
};

extern struct saved_checkpoints checkpoints;

/* Adds an empty checkpoint that is not yet committed, and returns its id. */
uint64_t checkpoints_add(void);
void checkpoints_clear(void);

/* Returns whether the checkpoint is committed and has not been deleted. */
bool checkpoints_has(uint64_t id);

/* Returns the newest checkpoint that is whole and not retired, or 0 if there is none. */
uint64_t checkpoints_newest(void);

/* Returns whether a lead's last search for a whole checkpoint should have found one. It need not
 * see what a stale lead has saved since it began. */
bool checkpoints_can_be_found(void);

/* Returns the checkpoint's index in the reference, or NO_STATE unless it was committed. */
size_t checkpoints_state(uint64_t id);

/* Returns false if there is no checkpoint to damage. */
bool checkpoints_damage_newest(void);

/* Requires that the checkpoint which the job has gone back to is the right one. */
void checkpoints_check_choice(uint64_t id);
