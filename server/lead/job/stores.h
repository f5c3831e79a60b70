/* A *store* is a kind of round that writes some of one member's tensors into the job between steps:
 * a frozen tensor that the member has changed, or its edits when it saves or leaves.
 *
 * The other members may be anywhere in their scripts, so a store gets an attempt of its own in
 * which only that member takes part. It is not an outcome, because the other members must not think
 * that the job has moved without them. A trainer that is unsure whether its store was made asks
 * again.
 *
 * A member that loses a connection while it collects a step's weights pulls them again, and must
 * not get stored values in their place. So a store waits until every member has sent Collected. */
#pragma once

#include "server/lead/cluster.h"

struct job;
struct member;

enum store_phase {
    STORE_NONE,
    STORE_DUE,  /* the next attempt will be for the store */
    STORE_OPEN, /* the open attempt is for the store */
};

/* Starts zeroed. */
struct stores {
    enum store_phase phase;
    uint32_t rank;        /* of the member whose store is due or open */
    uint64_t last_digest; /* of the last store since the last outcome, or 0 */
    /* The unanimous store that is being agreed on, and the ranks that have asked for it. */
    uint64_t proposed_digest;
    uint8_t proposers[MAX_TRAINERS / 8];
};

/* Returns the member of the lowest rank that has asked to store, or NULL. */
struct member *stores_find_requester(const struct job *job);

/* Returns whether a store must wait for this member to collect the last outcome's weights. */
bool stores_wait_for(const struct job *job, const struct member *member);

/* Returns whether the open attempt is for a store, and has not been given up. */
bool stores_is_open(const struct job *job);

/* Returns whether the open attempt can take this request. A store's takes only that store. */
bool stores_allow_request(const struct job *job, const struct member *member,
                          const Wire__Ready *request);

/* Takes a member's request to store one stage further: answers it, calls for an attempt of its own,
 * or makes it that attempt's plan. Returns false if the request must wait instead. */
bool stores_advance(struct job *job, struct member *requester);

/* Runs as each attempt is opened. A store gets one attempt; if that fails, its member asks again.
 */
void stores_begin_attempt(struct job *job);

/* Each of these notes a change of the job's state. A load may keep the outcome that the job had. */
void stores_note_store(struct job *job, const Wire__Store *store);
void stores_note_outcome(struct job *job);
void stores_note_load(struct job *job, bool has_same_outcome);
