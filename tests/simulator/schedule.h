/* The calls that make up a step. They follow from the seed and the step, so every rank works out
 * the same list, and makes the calls in it that name that rank. */
#pragma once

#include "tests/simulator/intents.h"

enum schedule_action {
    ACTION_STORE,
    ACTION_OPEN, /* sit the step out, or replace the job's state, as the schedule says */
    ACTION_COMPARE,
    ACTION_OBJECT,
    ACTION_REDUCE,
    ACTION_CLIP,
    ACTION_EDIT,
    ACTION_STEP,
    ACTION_LEAVE,
};

/* The bits of a scenario's `call_kinds`. */
enum call_kind {
    CALLS_STORE,
    CALLS_COMPARE,
    CALLS_OBJECT,
    CALLS_REDUCE,
    CALLS_SUBSET_CLIP,
    CALLS_EDIT,
    CALL_KINDS,
};

enum {
    MAX_ENTRIES = 20
};

struct schedule_entry {
    enum schedule_action action;
    unsigned ranks;   /* a bit for each rank that makes the call */
    unsigned tensors; /* that the call stores, reduces, clips or edits */
    double max_norm;  /* these two are as in a clip_intent */
    double norm_type;
    uint32_t topic;
    uint64_t shared_nonce; /* of the values that every rank stores; 0 if each has its own */
    bool unanimous;
};

struct schedule {
    unsigned sitting_out; /* a bit for each rank */
    bool assigns;
    bool loads;
    bool loads_cursor;
    bool weighted;
    bool weighs_late;      /* the step gives another weight than its clips did */
    bool clips_plain_mean; /* those gave none at all */
    bool measures;         /* the step takes a norm, so its gradients must be whole numbers */
    bool own_lists;        /* a rank's clips leave out the tensors for which it has no gradient */
    bool keeps_optimizer_state; /* the step gives no list */
    bool may_repeat;            /* a rank may take back its clips and make them again by itself */
    size_t first_clip;
    size_t count;
    struct schedule_entry entries[MAX_ENTRIES];
};

void schedule_make(struct schedule *schedule, uint64_t step);
