/* A whole cluster and its trainers in one thread: the real cores, joined in memory, on a fake
 * clock. A seed picks the order in which they are polled. */
#pragma once

#include "client/core/trainer.h"
#include "common/wire/methods.h"
#include "server/lead/lead.h"
#include "server/shard/shard.h"
#include "stepwell/v1/state.pb-c.h"
#include "tests/check.h"
#include "tests/core/relay.h"

enum {
    RIG_SHARDS = 5,
    RIG_TRAINERS = RELAY_MEMBERS,
    RIG_TENSORS = 4,
    RIG_LEASE_MS = 1000,
    RIG_TIMEOUT_MS = 60000,
};

/* Sets of the tensors below have a bit for each. */
enum {
    RIG_LARGE = 1,
    RIG_ODD = 2,
    RIG_ALL = (1 << RIG_TENSORS) - 1,
};

/* The model: several buckets, an odd length, a scalar, and nothing. */
static const uint64_t RIG_ELEMENTS[RIG_TENSORS] = {300000, 1031, 1, 0};

struct pupil {
    struct optimizer_spec spec;
    struct trainer *trainer;
    bool frozen; /* not polled */
    float *weights[RIG_TENSORS];
    float *storage[RIG_TENSORS];
    float *room[RIG_TENSORS]; /* for a reduce's means; NULL until it makes one */
    void *means[RIG_TENSORS];
    const void *gradients[RIG_TENSORS];
    struct arrays arrays;
};

struct rig {
    uint64_t random;
    uint64_t now_ms;
    struct device *device;
    struct lead *lead;
    uint32_t shard_count;
    struct shard *shards[RIG_SHARDS]; /* NULL once killed */
    bool unreachable;                 /* a new call to a shard is never answered */
    struct link *unanswered[RIG_SHARDS];
    /* If set, each frame that the lead or a shard sends on a call of this method is edited. */
    const struct rpc_method *tampered;
    void (*tamper)(Wire__Frame *frame);
    size_t pupil_count;
    struct pupil pupils[RIG_TRAINERS];
    struct relay relays[RIG_TRAINERS];
    char log[1 << 14];
};

struct enrolment {
    uint32_t rank;
    uint32_t world_size;
    bool shared;
    bool resume;
    uint32_t min_trainers;
    const char *place; /* NULL to join no team */
    bool withholds;    /* the odd tensor is frozen, and has no weights */
    uint64_t longer;   /* elements added to the declared length of the empty tensor */
};

struct rig *rig_new(uint32_t shards, uint64_t seed);
void rig_free(struct rig *rig);

/* Begins a trainer's join, with SGD at a learning rate of 1 and weights that show its rank. */
struct pupil *rig_enrol(struct rig *rig, struct enrolment enrolment);

/* Joins ranks 0 to count - 1; bit r of `shared` gives rank r a region. */
void rig_enrol_all(struct rig *rig, uint32_t count, unsigned shared);

/* Polls everything once. */
bool rig_turn(struct rig *rig);

/* Polls until nothing has anything to do. The clock stands still. */
void rig_settle(struct rig *rig);
void rig_pass_time(struct rig *rig, uint64_t ms);

/* Sets every element of a pupil's gradients. */
void pupil_fill(struct pupil *pupil, float gradient);
void pupil_step(struct rig *rig, struct pupil *pupil);
void pupil_clip(struct rig *rig, struct pupil *pupil, double max_norm, double norm_type);
void pupil_kill(struct pupil *pupil);

/* These take a set of tensors. A clip is by the largest element; the weights are set first. */
void pupil_clip_some(struct rig *rig, struct pupil *pupil, unsigned tensors, double max_norm);
void pupil_scale(struct pupil *pupil, unsigned tensors, double factor);
void pupil_reduce(struct rig *rig, struct pupil *pupil, unsigned tensors);
void pupil_edit(struct rig *rig, struct pupil *pupil, unsigned tensors, float weight);
void pupil_store(struct rig *rig, struct pupil *pupil, unsigned tensors, float weight);

/* Under topic 1. `objection` may be empty. */
void pupil_compare(struct rig *rig, struct pupil *pupil, const char *value, const char *objection);

void assert_all(const float *values, uint64_t count, float expected);
void assert_pupil_holds(const struct pupil *pupil, uint64_t step_count, float weight);

/* Calls that a test speaks for itself. The caller closes the link. */
struct link *rig_call_lead(struct rig *rig, const struct rpc_method *method,
                           const ProtobufCMessage *request);
struct link *rig_call_shard(struct rig *rig, uint32_t shard);

/* The caller frees the message. */
struct message *rig_status(struct rig *rig);

/* Reads the first tensor's masters through the lead. */
void assert_job_holds(struct rig *rig, uint64_t step_count, float weight);
