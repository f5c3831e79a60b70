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

#include "common/base/bits.h"
#include "server/shard/session.h"

enum round_phase {
    ROUND_GATHERING, /* for the pushes and the plan */
    ROUND_MEASURING, /* all are in: finding the norms, and letting the device catch up */
    ROUND_VOTED,
    ROUND_APPLYING,
};

struct contribution {
    struct session *session;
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
struct early_message {
    struct pending_payload pending;
    size_t first;
    size_t end;
    enum dtype dtype;
    const uint8_t *carried;
};

/* Starts zeroed. */
struct early_weights {
    struct message *expected_plan; /* a Ready; NULL if there is no bet */
    bool open;                     /* the forecast has its `present`, and the round its `steps` */
    bool called_off;
    struct early_message latest; /* which the other members most likely want too */
};

struct round {
    struct round_id round_id;
    enum round_phase phase;
    struct param_store *params;
    struct batch *batch;
    struct message *plan;
    struct early_weights early;
    bool sent_mean; /* the last round to be applied was a reduce */

    /* By piece: how many contributions the store's sum stands for. */
    uint32_t *summed;
    bool overflow;    /* in a team's sum, which is no one member's fault */
    struct norm norm; /* of the plan's selected tensors, if it measures */
    bool measured;
    struct norm *tensor_norms; /* by tensor; NULL unless the plan has one */
    bool tensor_norms_measured;

    /* Measuring and applying go a slice at a time. */
    size_t queued;  /* buckets handed to the device */
    size_t applied; /* buckets that it has finished updating */
    uint64_t mark;
    struct rule_step *steps; /* by tensor */
    uint8_t *changed;        /* the tensors of the last applied plan, which feeds refer to */

    size_t count;
    struct contribution *contributions; /* in rank order */
};

static inline const struct shard_layout *round_layout(const struct round *round)
{
    return &round->params->layout;
}

static inline size_t round_set_bytes(const struct round *round)
{
    return bits_bytes(round->params->model.count);
}

static inline bool round_is_buffer(const struct round *round, size_t tensor)
{
    return round->params->model.tensors[tensor]->buffer;
}

/* ---- round.c */

/* The round has no members until round_session(). On failure it still needs freeing. */
bool round_init(struct round *round, struct param_store *params, struct batch *batch,
                struct status *status);
void round_free(struct round *round);

/* Starts afresh at `round_id` with these members. The round must not be busy. */
bool round_session(struct round *round, struct round_id round_id, struct session *const *sessions,
                   size_t count, struct status *status);

/* While true, the lead's next order must wait. */
static inline bool round_is_busy(const struct round *round)
{
    return round->phase == ROUND_MEASURING || round->phase == ROUND_APPLYING;
}

/* The buckets before this one hold their final weights. */
static inline size_t round_published(const struct round *round)
{
    return round->phase == ROUND_APPLYING ? round->applied : round->params->layout.bucket_count;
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
struct payload_layout round_payload_layout(const struct round *round, size_t index);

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
void round_add_sources(struct round *round, const struct tensor_range *range, uint64_t offset,
                       size_t count);

/* ---- early_weights.c */

/* Takes a member into the bet, which is on the first forecast from one that is not sitting out. */
void early_weights_on_expected_plan(struct round *round, size_t index,
                                    const Wire__Ready *expected_plan);

/* Sends the member at `index` its next early weights, if there are any and its link has room, and
 * adds their size to `*bytes`. Sets `*fed` if it sent anything. */
bool early_weights_send(struct round *round, size_t index, bool *fed, uint64_t *bytes,
                        struct status *status);

/* Whether applying the plan gives the weights that were sent early. */
bool early_weights_match_plan(const struct round *round, const Wire__Ready *plan);
void early_weights_end(struct round *round);
