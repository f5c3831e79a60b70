/* The failure detector, which tells living members from dead ones.
 *
 * A member has two streams to the lead: its control stream, and one on which a background thread
 * only renews the lease. Any message on either renews the lease, so a slow trainer is waited for,
 * while a frozen or unreachable one is removed when its lease runs out. A member whose streams have
 * both closed has most likely been killed, so it gets only the moment that a living one needs to
 * call again. */
#pragma once

#include "server/lead/cluster.h"

struct job;
struct member;

enum {
    /* How long a member of a job with min_trainers may take to call again. */
    ELASTIC_GRACE_MS = 300
};

/* Starts zeroed. */
struct member_lease {
    struct link *renewals; /* the member's second stream, or NULL */
    uint64_t renewed_ms;
    uint64_t last_control_ms; /* of the last control message, which it sends only during a call of
                                 its API */
    uint64_t disconnected_ms; /* since when both streams have been closed, or 0 */
    uint64_t blocking_ms; /* since when it has held the others up by not reaching a shard, or 0 */
};

/* A stream that renews the lease of a member which the lead does not know. After a restart, these
 * are how the lead learns of a trainer that is busy computing, and will join again with its next
 * call. rpc/lease_rpc.c keeps them in the cluster's list. */
struct orphan_lease {
    LIST_ENTRY(orphan_lease) entry;
    uint64_t member;
    char job[MAX_JOB_NAME_BYTES + 1];
};

/* Takes a stream on which the member renews its lease. */
void lease_set_renewals(struct member *member, struct link *link);

/* Renews the lease of a member that has sent something on its control stream. */
void lease_note_control_message(struct job *job, struct member *member);

/* Takes a waiting renewal. Fails, with what to tell the member, if the member must be removed. */
bool lease_poll(struct job *job, struct member *member, struct status *status);

/* Takes a Heartbeat's word on whether the member has yet to reach some shard. Fails, as
 * lease_poll() does, if it has held up an elastic job in that way for too long. */
bool lease_check_reach(const struct job *job, struct member *member, bool attaching,
                       struct status *status);

/* Removes the member, with no grace, if its connections have closed. */
void lease_remove_if_disconnected(struct job *job, struct member *member);

/* Returns whether a trainer of this job is known to be alive but has yet to join again. */
bool leases_expect_more(const struct job *job);
