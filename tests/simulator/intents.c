#include "tests/simulator/intents.h"

#include <string.h>

enum {
    /* With this many, an expelled trainer cannot crowd out the intent of its successor. */
    KEPT_INTENTS = 8,
    KEPT_PROPOSALS = 8,
};

/* Each rank's latest intents and proposed digests are kept in rings. */
static struct {
    struct round_id round_ids[KEPT_INTENTS];
    size_t count;
    uint64_t proposals[KEPT_PROPOSALS];
    size_t proposal_count;
} ranks[RANKS];

static struct intent intents[RANKS][KEPT_INTENTS];

void intents_begin(void)
{
    memset(ranks, 0, sizeof ranks);
}

bool intents_have_proposed(uint32_t rank, uint64_t digest)
{
    for (size_t i = 0; i < KEPT_PROPOSALS; i++)
        if (ranks[rank].proposals[i] == digest)
            return true;
    return false;
}

void intents_record(uint32_t rank, struct round_id round_id, const struct intent *intent)
{
    size_t slot = ranks[rank].count++ % KEPT_INTENTS;
    ranks[rank].round_ids[slot] = round_id;
    intents[rank][slot] = *intent;
    if (intent->unanimous && !intents_have_proposed(rank, intent->digest))
        ranks[rank].proposals[ranks[rank].proposal_count++ % KEPT_PROPOSALS] = intent->digest;
}

static const struct intent *find_intent(uint32_t rank, struct round_id round_id)
{
    for (size_t age = 1; age <= KEPT_INTENTS && age <= ranks[rank].count; age++) {
        size_t slot = (ranks[rank].count - age) % KEPT_INTENTS;
        if (round_id_equal(ranks[rank].round_ids[slot], round_id))
            return &intents[rank][slot];
    }
    return NULL;
}

struct participants intents_find_participants(struct round_id round_id)
{
    struct participants participants = {0};
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        const struct intent *intent = find_intent(rank, round_id);
        if (!intent || intent->goal == WIRE__GOAL__GOAL_SIT_OUT)
            continue;
        participants.intents[rank] = intent;
        if (!participants.lowest)
            participants.lowest = intent;
        participants.count++;
        if (participants.standing < intent->standing)
            participants.standing = intent->standing;
    }
    return participants;
}
