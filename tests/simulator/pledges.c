#include "tests/simulator/pledges.h"

#include <string.h>

enum {
    /* Enough that a trainer which was put out cannot crowd out the pledge of its successor. */
    KEPT_PLEDGES = 8,
    KEPT_PROPOSALS = 8,
};

static struct {
    struct round_id round_ids[KEPT_PLEDGES];
    size_t count;
    uint64_t proposals[KEPT_PROPOSALS];
    size_t proposal_count;
} ranks[RANKS];

static struct pledge pledges[RANKS][KEPT_PLEDGES];

void pledges_begin(void)
{
    memset(ranks, 0, sizeof ranks);
}

bool pledges_have_proposed(uint32_t rank, uint64_t digest)
{
    for (size_t i = 0; i < KEPT_PROPOSALS; i++)
        if (ranks[rank].proposals[i] == digest)
            return true;
    return false;
}

void pledges_on(uint32_t rank, struct round_id round_id, const struct pledge *pledge)
{
    size_t slot = ranks[rank].count++ % KEPT_PLEDGES;
    ranks[rank].round_ids[slot] = round_id;
    pledges[rank][slot] = *pledge;
    if (pledge->unanimous && !pledges_have_proposed(rank, pledge->digest))
        ranks[rank].proposals[ranks[rank].proposal_count++ % KEPT_PROPOSALS] = pledge->digest;
}

static const struct pledge *find_pledge(uint32_t rank, struct round_id round_id)
{
    for (size_t age = 1; age <= KEPT_PLEDGES && age <= ranks[rank].count; age++) {
        size_t slot = (ranks[rank].count - age) % KEPT_PLEDGES;
        if (round_id_equal(ranks[rank].round_ids[slot], round_id))
            return &pledges[rank][slot];
    }
    return NULL;
}

struct crew pledges_find_crew(struct round_id round_id)
{
    struct crew crew = {0};
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        const struct pledge *pledge = find_pledge(rank, round_id);
        if (!pledge || pledge->goal == WIRE__GOAL__GOAL_SIT_OUT)
            continue;
        crew.pledges[rank] = pledge;
        crew.lowest = crew.lowest ? crew.lowest : pledge;
        crew.count++;
        if (crew.standing < pledge->standing)
            crew.standing = pledge->standing;
    }
    return crew;
}
