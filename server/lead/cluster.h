/* What all of the lead's jobs share: the shards, the time, the storage, and a short memory of what
 * went wrong.
 */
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

struct shard_peer {
    struct link *link; /* NULL until it enlists, and while it is lost */
    uint64_t process;
    bool draining;
    char address[MAX_ADDRESS_BYTES + 1];
    char device[128];
    char gpu[MAX_GPU_ID_BYTES + 1];
};

struct problem {
    char job[MAX_JOB_NAME_BYTES + 1];
    char message[STATUS_MESSAGE_BYTES];
    uint64_t time_ms;
};

struct cluster {
    struct lead_setup setup;
    uint64_t now_ms;
    struct problem problems[MAX_PROBLEMS]; /* a ring */
    uint64_t problem_count;
    uint32_t registered;
    uint32_t draining;
    uint64_t lost_ms;         /* when the last whole cluster lost a shard */
    uint64_t beat_ms;         /* when retiring shards last had a Heartbeat */
    uint64_t orphan_due_ms;   /* until when a busy trainer whose renewals broke may call again */
    uint64_t stop_by_ms;      /* when the first of the retiring shards stops waiting for a save */
    struct backoff searches;  /* of the storage, for jobs that the lead does not have */
    struct status unsaved;    /* why a job was not saved for them */
    struct shard_peer *peers; /* by shard */
    const char **addresses;   /* as in JoinResponse */
    TAILQ_HEAD(job_list, job) jobs;
    size_t job_count;
    LIST_HEAD(, pending_rpc) pending_rpcs;
    size_t pending_rpc_count;
};

/* Only then does any job's state change. */
static inline bool cluster_is_whole(const struct cluster *cluster)
{
    return cluster->registered == cluster->setup.shards && cluster->draining == 0;
}

/* Unpredictable and never 0. */
static inline uint64_t cluster_draw(const struct cluster *cluster)
{
    return cluster->setup.entropy.next(cluster->setup.entropy.context);
}

bool cluster_check_registration(const struct cluster *cluster,
                                const Wire__RegisterShard *registration, struct status *status);

/* Takes the link, into a place that is free. */
void cluster_register_shard(struct cluster *cluster, struct link *link,
                            const Wire__RegisterShard *registration);
void cluster_dismiss(struct cluster *cluster, uint32_t shard, const struct status *reason);

void cluster_broadcast(const struct cluster *cluster, struct round_id round_id,
                       const ProtobufCMessage *body);

/* Logs a problem and keeps it for status. `job` is empty for the cluster's own. */
__attribute__((format(printf, 3, 4))) void cluster_report(struct cluster *cluster, const char *job,
                                                          const char *format, ...);

/* The shards that have answered one question. Starts zeroed. */
struct shard_set {
    uint8_t answered[MAX_SHARDS / 8];
    uint32_t count;
};

/* False if the shard had answered already. */
bool shard_set_add(struct shard_set *set, uint32_t shard);

/* Writes, say, "shard 2 (10.0.0.7:7470)" for those that have not answered. */
void cluster_name_absent(const struct cluster *cluster, const struct shard_set *set, char *text,
                         size_t size);

/* The same for those that are lost or retiring. */
void cluster_name_away(const struct cluster *cluster, char *text, size_t size);

/* Fills `status` from an error that a shard sent. */
void status_from_shard(struct status *status, uint32_t shard, const Wire__Error *error);
