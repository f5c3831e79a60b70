/* A store writes some of one member's tensors into the job between steps: a frozen tensor that it
 * has changed, or its edits when it saves or leaves.
 *
 * The other members may be anywhere in their scripts, so a store is a round of that member alone.
 * It is not an outcome: the others have no part in it, and must not think that the job has moved
 * without them. A trainer that is unsure whether its store was made simply asks again.
 *
 * A member that loses a connection while it collects a step's weights pulls them, and must not get
 * stored values in their place. So a store waits until every member has said that it has them. */
#pragma once

#include "server/lead/cluster.h"

struct member;

enum store_phase {
    STORE_NONE,
    STORE_DUE,  /* the next attempt is to be the store */
    STORE_OPEN, /* the open attempt is */
};

/* Starts zeroed. */
struct stores {
    enum store_phase phase;
    uint32_t rank;        /* of the member whose store that is */
    uint64_t last_digest; /* of the last store since the last outcome; 0 if there was none */
    /* The unanimous store that is being agreed on, and the ranks that have asked for it. */
    uint64_t proposed_digest;
    uint8_t proposers[MAX_TRAINERS / 8];
};

/* The member of the lowest rank that asks to store, or NULL. */
struct member *stores_find_asker(const struct job *job);

/* Whether a store must wait for this member, which may be NULL. */
bool stores_wait_for(const struct job *job, const struct member *member);

/* Answers the asker's request, has the next attempt opened for it, or makes it that attempt's plan.
 * Returns false if it must wait instead. */
bool stores_advance(struct job *job, struct member *asker);

/* Call as each attempt is opened. A store has one attempt, after which its member asks again. */
void stores_begin_attempt(struct job *job);

/* Whether the open round can take this request: a store's takes nothing but that store. */
bool stores_allow_request(const struct job *job, const struct member *member,
                          const Wire__Ready *request);

/* Each notes a change of the job's state. A load may leave the job with the outcome that it had. */
void stores_note_store(struct job *job, const Wire__Store *store);
void stores_note_outcome(struct job *job);
void stores_note_load(struct job *job, bool has_same_outcome);
