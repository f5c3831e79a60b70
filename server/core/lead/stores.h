/* A store writes some of one member's tensors into the job between steps: a frozen tensor that it
 * has changed, or its edits when it saves or leaves.
 *
 * The other members may be anywhere in their scripts, so a store is a round of that member alone.
 * It is not an outcome: the others have no part in it, and must not think that the job has moved
 * without them. A trainer that is unsure whether its store was made simply asks again. */
#pragma once

#include "server/core/lead/cluster.h"

struct member;

/* Starts zeroed. */
struct stores {
    uint64_t storer;      /* the id of the member whose store the open round is; 0 if it is none */
    uint64_t last_digest; /* of the last store since the last outcome; 0 if there was none */
    /* The unanimous store that is being agreed on, and the ranks that have asked for it. */
    uint64_t proposed_digest;
    uint8_t proposers[MAX_TRAINERS / 8];
};

/* The member whose store the open round is, or NULL. */
struct member *stores_storer(const struct job *job);

/* Whether the open round can take this request: a store's takes nothing but that store. */
bool stores_allow_request(const struct job *job, const struct member *member,
                          const Wire__Ready *request);

/* Deals with a member's request to store, if there is one: it answers the request, opens a round
 * for it, or makes it that round's plan. Returns whether there was one. */
bool stores_advance(struct job *job);

/* Notes that the shards have been told to apply the store that is the plan. */
void stores_finish(struct job *job);

/* Forgets the digests, once the job's state has changed in any other way. */
void stores_forget(struct job *job);
