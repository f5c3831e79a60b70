/* What all of the lead's jobs share: the shards, the time, the storage, and a short memory of what
 * went wrong. */
#pragma once

#include <sys/queue.h>

#include "common/base/limits.h"
#include "common/wire/frame.h"
#include "server/lead/backoff.h"
#include "server/lead/lead.h"

enum {
    MAX_PROBLEMS = 16,
    WAITING_TEXT_BYTES = 256,
};

/* A shard as the lead knows it. */
struct shard_peer {
    struct link *link; /* NULL until the shard registers, and while it is lost */
    uint64_t process;  /* as in RegisterShard */
    bool draining;
    char address[MAX_ADDRESS_BYTES + 1];
    char device[128];
    char gpu[MAX_GPU_ID_BYTES + 1];
};

/* The shards that have been told to stop, and wait for the jobs to be saved. See drain.h. */
struct cluster_drain {
    uint32_t count;
    uint64_t deadline_ms;    /* when the first of them stops waiting */
    uint64_t last_notice_ms; /* when they were last sent DrainPending */
    struct status failure;   /* why some job was not saved for them, or CODE_OK */
};

struct problem {
    char job[MAX_JOB_NAME_BYTES + 1];
    char message[STATUS_MESSAGE_BYTES];
    uint64_t time_ms;
};

struct cluster {
    struct lead_setup setup;
    uint64_t now_ms;

    struct shard_peer *peers; /* by shard */
    const char **addresses;   /* as in JoinResponse */
    uint32_t registered;      /* how many peers have a link */
    uint64_t incomplete_ms;   /* when the cluster last went from having all its shards to not */
    struct cluster_drain drain;

    TAILQ_HEAD(job_list, job) jobs;
    size_t job_count;

    LIST_HEAD(, pending_rpc) pending_rpcs;
    size_t pending_rpc_count;
    LIST_HEAD(, orphan_lease) orphan_leases;
    uint64_t orphan_grace_ends_ms; /* until then, an orphan whose call has broken may call again */
    struct backoff searches;       /* of the storage, for jobs that the lead does not have */

    struct problem problems[MAX_PROBLEMS]; /* the latest ones, in a ring */
    uint64_t problem_count;
};

static inline bool cluster_has_all_shards(const struct cluster *cluster)
{
    return cluster->registered == cluster->setup.shards;
}

/* The cluster is *whole* when it has all its shards and none is draining. Only then does any job's
 * state change. */
static inline bool cluster_is_whole(const struct cluster *cluster)
{
    return cluster_has_all_shards(cluster) && cluster->drain.count == 0;
}

/* Returns a random number that is never 0, for an id, an epoch or a ticket. */
static inline uint64_t cluster_random_id(const struct cluster *cluster)
{
    return cluster->setup.entropy.next(cluster->setup.entropy.context);
}

bool cluster_check_registration(const struct cluster *cluster,
                                const Wire__RegisterShard *registration, struct status *status);

/* Takes the link of a shard that has none. */
void cluster_register_shard(struct cluster *cluster, struct link *link,
                            const Wire__RegisterShard *registration);

/* Ends a shard's link, if it has one, with `reason`. */
void cluster_dismiss_shard(struct cluster *cluster, uint32_t shard, const struct status *reason);

/* Sends a frame to every shard that has a link. */
void cluster_broadcast(const struct cluster *cluster, struct round_id round_id,
                       const ProtobufCMessage *body);

/* Logs a problem and keeps it for status. `job` is empty for a problem of the whole cluster. */
__attribute__((format(printf, 3, 4))) void cluster_report(struct cluster *cluster, const char *job,
                                                          const char *format, ...);

/* A set of shards, such as those that have voted. It starts zeroed. */
struct shard_set {
    uint8_t bits[MAX_SHARDS / 8];
    uint32_t count;
};

bool shard_set_has(const struct shard_set *set, uint32_t shard);

/* Returns false if the shard was in the set already. */
bool shard_set_add(struct shard_set *set, uint32_t shard);
void shard_set_remove(struct shard_set *set, uint32_t shard);

/* Names the shards that are not in the set, as in "shard 2 (10.0.0.7:7470)". */
void cluster_name_absent(const struct cluster *cluster, const struct shard_set *set, char *text,
                         size_t size);

/* Names the shards that are *away*: lost, draining or yet to register. */
void cluster_name_away(const struct cluster *cluster, char *text, size_t size);

/* Returns "was" or "were", to follow the names from cluster_name_away(). */
const char *cluster_away_verb(const struct cluster *cluster);

/* Fills `status` from an error that a shard sent. */
void status_from_shard(struct status *status, uint32_t shard, const Wire__Error *error);

/* These apply the limits that the lead's flags set: to a name, to a model's tensors, and to the
 * optimizer state, which may be NULL, of a model that has `model_count` tensors. */
bool cluster_check_name(const struct cluster *cluster, const char *name, struct status *status);
bool cluster_check_model(const struct cluster *cluster, Wire__Tensor *const *tensors, size_t count,
                         struct status *status);
bool cluster_check_optimizer_state(const struct cluster *cluster, size_t model_count,
                                   const Wire__OptimizerState *state, struct status *status);
