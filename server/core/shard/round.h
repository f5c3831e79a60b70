/* One shard's side of a round: it sums the members' pushes, votes, and applies the decision.
 *
 * Contributions are added in rank order, which is what makes the bits the same on every transport.
 * One that comes by gRPC is added to the store's sum when its turn comes. One in a region is left
 * there, for the update to read in its one pass, unless a later rank's needs it added first.
 *
 * Meanwhile it may bet on the decision, and send the weights that would follow as each sum is done.
 *
 * Only an applied decision changes masters or moments, and by then nothing can fail but the
 * device. */
#pragma once

#include "common/bits.h"
#include "server/core/shard/seat.h"

enum round_phase {
    ROUND_GATHERING, /* for the pushes and the plan */
    ROUND_MEASURING, /* all are in: finding the norms, and letting the device catch up */
    ROUND_VOTED,
    ROUND_APPLYING,
};

struct contribution {
    struct seat *seat;
    size_t buckets; /* delivered so far */
    size_t early;   /* those for which it has been sent early weights */
    uint8_t *present;
    const uint8_t *carried; /* NULL unless it is a team's sum */
    bool bets;              /* it has asked for those, and has not been told that the bet is off */
    bool begun; /* the message that it is offering has been checked, and perhaps partly added */
    bool assign;
    bool nonfinite;
};

/* One message of early weights. */
struct early_weights {
    struct shipment shipment;
    size_t first;
    size_t end;
    enum dtype dtype;
    const uint8_t *carried;
};

/* Starts zeroed. */
struct bet {
    struct message *forecast; /* a Ready; NULL if there is no bet */
    bool open;                /* the forecast has its `present`, and the round its `steps` */
    bool called_off;
    struct early_weights latest; /* which the other members most likely want too */
};

struct round {
    struct stamp stamp;
    enum round_phase phase;
    struct store *store;
    struct batch *batch;
    struct message *plan;
    struct bet bet;
    bool sent_mean; /* the last round to be applied was a reduce */

    /* By piece: how many contributions the store's sum stands for. */
    uint32_t *summed;
    bool overflow;    /* in a team's sum, which is no one member's fault */
    struct norm norm; /* of the plan's selected tensors, if it measures */
    bool measured;
    struct norm *survey; /* by tensor; NULL unless the plan has one */
    bool surveyed;

    /* Measuring and applying go a slice at a time. */
    size_t queued;  /* buckets handed to the device */
    size_t applied; /* buckets that it has finished updating */
    uint64_t mark;
    struct rule_step *steps; /* by tensor */
    uint8_t *changed;        /* the tensors of the last applied plan, which feeds refer to */

    size_t count;
    struct contribution *contributions; /* in rank order */
};

static inline const struct share *round_share(const struct round *round)
{
    return &round->store->share;
}

static inline size_t round_set_bytes(const struct round *round)
{
    return bits_bytes(round->store->model.count);
}

static inline bool round_is_buffer(const struct round *round, size_t tensor)
{
    return round->store->model.tensors[tensor]->buffer;
}

/* ---- round.c */

/* The round has no members until round_seat(). On failure it still needs freeing. */
bool round_init(struct round *round, struct store *store, struct batch *batch,
                struct status *status);
void round_free(struct round *round);

/* Starts afresh at `stamp` with these members. The round must not be busy. */
bool round_seat(struct round *round, struct stamp stamp, struct seat *const *seats, size_t count,
                struct status *status);

/* While true, the lead's next order must wait. */
static inline bool round_is_busy(const struct round *round)
{
    return round->phase == ROUND_MEASURING || round->phase == ROUND_APPLYING;
}

/* The buckets before this one hold their final weights. */
static inline size_t round_published(const struct round *round)
{
    return round->phase == ROUND_APPLYING ? round->applied : round->store->share.bucket_count;
}

/* While true, the store's sums hold a mean that some member has yet to get, so no push may be added
 * to them. */
bool round_is_sending_mean(const struct round *round);

/* What the sum of the members' gradients is multiplied by, with a clip's `scale`. */
float round_factor(const struct round *round, double scale);

/* Takes the message if it succeeds. */
bool round_set_plan(struct round *round, struct message *message, struct status *status);
bool round_decide(struct round *round, const Wire__Decision *decision, struct status *status);

/* Does a slice of whatever is due, and votes to `lead` when it can. Sets `*active` if there was
 * anything to do. Fails only if the device does. */
bool round_advance(struct round *round, struct link *lead, bool *active, struct status *status);

/* Works out `steps` for a checked plan. */
void round_prepare_steps(struct round *round, const Wire__Ready *plan);

/* ---- sum.c */

/* What the member at `index` is pushing. */
struct cargo round_cargo(const struct round *round, size_t index);

enum push_outcome {
    PUSH_TAKEN,
    PUSH_EARLY, /* it is not this member's turn: offer it again later */
    PUSH_BEGUN, /* its turn has come for only some of the buckets: the same */
    PUSH_REFUSED,
};

/* Offers a Push of this round from the member at `index`. */
enum push_outcome round_add_push(struct round *round, size_t index, const struct message *message,
                                 struct status *status);

/* How many buckets the first `count` members have all pushed. */
size_t round_summed(const struct round *round, size_t count);

/* Gives the batch's newest task the sources that add up to the first `count` contributions to a
 * piece, from its element `offset` on. */
void round_add_sources(struct round *round, const struct piece *piece, uint64_t offset,
                       size_t count);

/* ---- bet.c */

/* Takes a member into the bet, which is on the first forecast from one that is not sitting out. */
void bet_hear_forecast(struct round *round, size_t index, const Wire__Ready *forecast);

/* Sends the member at `index` its next early weights, if there are any and its link has room, and
 * adds their size to `*bytes`. Sets `*fed` if it sent anything. */
bool bet_feed(struct round *round, size_t index, bool *fed, uint64_t *bytes, struct status *status);

/* Whether applying the plan gives the weights that were sent early. */
bool bet_is_won(const struct round *round, const Wire__Ready *plan);
void bet_end(struct round *round);
