/* One shard's side of a round. A round is a two-phase commit in which the lead coordinates and the
 * shards participate: the lead's Plan is the prepare, each shard answers with a Vote, and the
 * lead's Decision applies the plan or skips it.
 *
 * Only an applied decision changes master weights or moments. The shard takes all the memory that
 * the plan needs before it votes, so after the vote nothing can fail but the device.
 *
 * The plan's goal says what applying it means:
 *
 *   step     Update the weights and moments from the mean gradient, and send the new weights.
 *            A tensor that the trainers step takes the lowest rank's weights, as a buffer does.
 *   assign   Replace weights with those that the lowest rank pushed, and send them to every member.
 *   store    Replace weights with those that one member pushed, and only acknowledge that member.
 *   reduce   Send the mean gradient back, and change no state.
 *   measure  Nothing. The vote carries a norm, no decision follows, and the round stays open.
 *
 * Five files share this header. round.c has the phases, sum.c takes the members' pushes, apply.c
 * applies the plan, early_weights.c sends a step's likely result before the decision, and
 * differences.c sends its result as differences. */
#pragma once

#include "common/base/bits.h"
#include "kernels/tensor_update.h"
#include "server/shard/difference_trials.h"
#include "server/shard/optimizer_store.h"
#include "server/shard/session.h"
#include "server/shard/shard_context.h"

/* Only set_phase() in round.c changes the phase. The lead's Open starts the round afresh, in
 * GATHERING, and a vote against the plan leaves it there. invariants.c says what must be true in
 * each phase.
 *
 *   GATHERING -> MEASURING -> VOTED -> APPLYING -> GATHERING, for the next round
 *                    |          +-> GATHERING, for the next round, if the decision is to skip
 *                    +-> GATHERING, for the same round, after a vote that only carries a norm */
enum round_phase {
    ROUND_GATHERING, /* waiting for the plan and for every member's push */
    ROUND_MEASURING, /* waiting for the device to finish the sums, and any norms, for the vote */
    ROUND_VOTED,     /* waiting for the decision */
    ROUND_APPLYING,  /* applying the plan, a slice at a time */
};

/* What one member has pushed to the round. */
struct contribution {
    struct session *session; /* belongs to the partition */
    size_t buckets;          /* how many buckets the round has taken from the member */
    uint8_t *present;        /* the tensors that the member pushes, as a bit for each */
    const uint8_t *carried;  /* the buckets that it pushes for its team; NULL without a team */
    uint8_t *assigned;       /* those that it has stepped itself, and pushes as weights */
    bool assign;             /* the member pushes weights, not gradients */
    bool weighted;           /* the member gave its gradients a weight */
    float weight;            /* that weight, or else 0 */
    bool nonfinite;          /* the member pushed a value that is not finite */
    bool push_checked;       /* the Push that waits on its link is valid, and may be partly added */
    bool wants_early_weights;   /* the member asked for them, and they have not been called off */
    size_t early_buckets;       /* how many buckets of early weights the member has been sent */
    bool has_early_differences; /* some of those were differences */
};

/* One message of early weights, for the buckets in [first, end). */
struct early_message {
    struct pending_payload pending;
    size_t first;
    size_t end;
    enum dtype dtype;
    const uint8_t *carried;
    bool has_differences;
};

enum {
    /* Pushes are paced by early weights, so no member falls further behind than this. */
    KEPT_EARLY_MESSAGES = 4
};

/* The round's early weights. Only early_weights.c writes this, and it starts zeroed. */
struct early_weights {
    struct message *expected_plan; /* a Ready; NULL unless early weights are being made */
    bool open;       /* the expected plan is complete and valid, and the round's `steps` are its */
    bool called_off; /* no more early weights are made in this round */
    /* The latest messages, which the other members most likely need too. */
    struct early_message kept[KEPT_EARLY_MESSAGES];
    size_t made; /* how many messages there have been */
};

/* Where a bucket's base is kept, until its difference takes its place. */
struct difference_slot {
    uint64_t offset;
    size_t encoded_bytes;
};

/* Only differences.c writes this. It outlasts a round, as the round's weights may still be going
 * out. */
struct differences {
    struct difference_trials trials;
    struct cache_memory cache;     /* the slots' bytes */
    struct difference_slot *slots; /* by bucket */
    enum dtype dtype;              /* the members' weight type, which the slots are laid out for */
    bool lacks_memory;             /* the log has said so */

    /* These are of the last plan that was applied. */
    size_t end;           /* the buckets before this one can go as differences */
    size_t encoded;       /* how many of their slots hold those */
    size_t saved_ranges;  /* how many of the layout's ranges have their bases queued */
    uint64_t saved_bytes; /* of those bases, in the last such range's bucket */
    uint64_t timed_bytes; /* the size of its whole weights if it is a trial, or else 0 */
    uint64_t timed_from_ms;
};

enum {
    /* A GPU works on one slice while the next waits, so the shard need not watch it closely. */
    MAX_PENDING_SLICES = 2
};

/* A whole tensor goes through these stages, each of which may take many slices. */
enum whole_stage {
    WHOLE_AVERAGING, /* writing the scaled mean of the gradients to the workspace */
    WHOLE_UPDATING,
    WHOLE_PUBLISHING, /* writing the new weights to the members' regions */
};

/* How far the applying of a plan has got. Only apply.c writes this. */
struct applying {
    size_t next_range; /* the first of the layout's ranges that is not all queued */

    /* These are of the whole tensor that begins at `next_range`, if one does. */
    enum whole_stage stage;
    size_t stage_ranges; /* how many of its ranges the stage has queued */
    struct tensor_update update;

    struct pending_slice {
        uint64_t mark;
        size_t buckets; /* how many are final once the device has reached the mark */
    } pending[MAX_PENDING_SLICES];
    size_t pending_count;
};

struct round {
    const char *job; /* its name, which belongs to the partition */
    struct round_id round_id;
    enum round_phase phase;
    struct param_store *params; /* belongs to the shard */
    struct shard_context *context;
    struct batch *batch;  /* the context's, which all of the shard's jobs share */
    struct message *plan; /* NULL until the lead's Plan has come */

    /* The members' pushes. */
    size_t count;                       /* of members */
    struct contribution *contributions; /* in rank order */
    uint32_t
        *members_in_sum; /* by tensor range: the param store's sum covers this many first members */
    bool overflow;       /* a team's sum is not finite, which is no one member's fault */
    struct early_weights early;
    struct differences differences;

    struct optimizer_store *optimizer; /* belongs to the partition */
    /* The plan's optimizer state. It is NULL until the round has the plan and all other pushes. */
    struct optimizer_share *new_state;

    /* The norms that the vote carries. Each flag is also true if the plan asks for no such norm. */
    struct norm norm; /* of the plan's selected tensors */
    bool norm_measured;
    struct norm *tensor_norms; /* by tensor; NULL unless the plan asks for them */
    bool tensor_norms_measured;

    /* Measuring and applying go a slice of buckets at a time, so that other jobs need not wait. */
    size_t queued;  /* how many buckets have been handed to the device */
    size_t applied; /* how many buckets the device has finished updating */
    uint64_t mark;  /* the device reaches this once all of the round's work is done */
    struct applying applying;
    struct rule_step *steps; /* by tensor: the constants of its update */

    /* These describe the last plan that was applied, whose results may still be going out. */
    uint8_t *applied_tensors; /* its present tensors; the sessions' cursors point here */
    bool applied_reduce;      /* it was a reduce, so the param store's sums hold the mean */
};

static inline const struct shard_layout *round_layout(const struct round *round)
{
    return &round->params->layout;
}

/* Returns what the members agreed to do. The round must have its plan. */
static inline const Wire__Ready *round_plan(const struct round *round)
{
    return message_frame(round->plan)->plan->ready;
}

/* Returns the size of a set that has a bit for each of the model's tensors. */
static inline size_t round_tensor_set_bytes(const struct round *round)
{
    return bits_bytes(round->params->model.count);
}

static inline bool round_is_buffer(const struct round *round, size_t tensor)
{
    return round->params->model.tensors[tensor]->buffer;
}

/* Returns how many buckets every one of the first `count` members has pushed. */
static inline size_t round_buckets_pushed(const struct round *round, size_t count)
{
    size_t buckets = round_layout(round)->bucket_count;
    for (size_t i = 0; i < count; i++)
        if (buckets > round->contributions[i].buckets)
            buckets = round->contributions[i].buckets;
    return buckets;
}

/* ---- round.c */

/* Makes a round with no members. Call round_free() even if this fails. */
bool round_init(struct round *round, struct param_store *params, struct shard_context *context,
                Wire__DifferenceMode difference_mode, struct status *status);
void round_free(struct round *round);

/* Gives up whatever the round has gathered, and starts afresh as `round_id` with these members.
 * The round must not be busy. */
bool round_open(struct round *round, struct round_id round_id, struct session *const *sessions,
                size_t count, struct status *status);

/* Returns whether the device is working for the round, so that the lead's next order must wait. */
static inline bool round_is_busy(const struct round *round)
{
    return round->phase == ROUND_MEASURING || round->phase == ROUND_APPLYING;
}

/* Returns how many buckets, counted from the first, hold weights that may be sent. */
static inline size_t round_final_buckets(const struct round *round)
{
    return round->phase == ROUND_APPLYING ? round->applied : round->params->layout.bucket_count;
}

/* Returns whether the param store's sums still hold a mean that some member has yet to get. No push
 * may be added to the sums meanwhile. */
bool round_is_sending_mean(const struct round *round);

/* Handles the lead's Plan. On success the round owns the message. */
bool round_on_plan(struct round *round, struct message *message, struct status *status);

/* Handles the lead's Decision. Fails if this shard has not voted. */
bool round_on_decision(struct round *round, const Wire__Decision *decision, struct status *status);

/* Does a slice of whatever work is due, and sends the vote to `lead` when it is ready. Sets
 * `*active` if there was anything to do but wait for the device. Fails only if the device does. */
bool round_advance(struct round *round, struct link *lead, bool *active, struct status *status);

/* ---- apply.c */

/* Tells each member's session what to send as it becomes final. */
void apply_begin(struct round *round);

/* Counts a slice that the device has finished, or else queues the next, and sets `*active` if it
 * did either. Doing only one of the two in a poll lets each slice's weights leave before the next
 * slice is begun. All is done once `applied` has every bucket. Fails only if the device does. */
bool apply_advance(struct round *round, bool *active, struct status *status);

/* Returns whether a plan that has passed plan_check() steps the tensor by a whole-tensor rule, and
 * this shard owns any of it. */
bool round_steps_whole(const struct round *round, const Wire__Ready *plan, size_t tensor);

/* Works out the round's `steps` for such a plan. */
void round_prepare_steps(struct round *round, const Wire__Ready *plan);

/* ---- sum.c. A member's `index` is its place in `contributions`. */

enum push_outcome {
    PUSH_TAKEN,        /* the round has taken the whole message */
    PUSH_PARTLY_TAKEN, /* the member's turn has come for only some buckets; try again later */
    PUSH_AWAITS_TURN,  /* a lower rank has yet to push these buckets; try again later */
    PUSH_REFUSED,      /* the message is invalid, and the status says why */
};

/* Takes as much as it can of a member's Push to this round. The message stays the caller's, who
 * must pass the same one again until all of it is taken. */
enum push_outcome round_add_push(struct round *round, size_t index, const struct message *message,
                                 struct status *status);

/* Returns whether the round has taken the memory for its plan's optimizer state. */
static inline bool round_is_ready_for_state(const struct round *round)
{
    return round->new_state && optimizer_share_is_backed(round->new_state);
}

/* Takes the next bytes of that state from a member. Fails if they are not the member's to send. */
bool round_add_state(struct round *round, size_t index, uint64_t first_byte,
                     const struct payload *payload, struct status *status);

/* Returns the layout of a member's push. */
struct payload_layout round_push_layout(const struct round *round, size_t index);

/* Gives the batch's newest task the sources that add up to the first `count` members' pushes of a
 * tensor range, from its element `offset` on. */
void round_add_sources(struct round *round, const struct tensor_range *range, uint64_t offset,
                       size_t count);

/* Returns the factor that turns the sum of the members' gradients into their mean, multiplied by a
 * clip's `scale`. Every member must have begun its push. */
float round_mean_factor(const struct round *round, double scale);

/* ---- early_weights.c */

/* Notes that a member asks for early weights. All members get those of one expected plan: the first
 * to come from a member that is not sitting out. */
void early_weights_on_expected_plan(struct round *round, size_t index,
                                    const Wire__Ready *expected_plan);

/* Sends a member its next message of early weights, if one is due and its link has room. If so,
 * sets `*sent` and adds the payload's size to `*sent_bytes`. */
bool early_weights_send(struct round *round, size_t index, bool *sent, uint64_t *sent_bytes,
                        struct status *status);

/* Returns whether applying `plan` gives exactly the weights that were sent early. */
bool early_weights_match_plan(const struct round *round, const Wire__Ready *plan);

/* Frees what the early weights hold, and tells no member. */
void early_weights_clear(struct round *round);

/* ---- differences.c */

void differences_free(struct round *round);

/* Returns false if the round must do without early weights, so that its final ones can be timed. */
bool differences_allow_early_weights(const struct round *round);

/* Returns whether a member's early weights should go as differences. */
bool differences_suit_early_weights(const struct round *round, const struct session *session);

/* Takes the memory that the plan's differences need, and backs a slice of it. If there is too
 * little, the weights go whole. */
void differences_reserve(struct round *round);

/* Returns whether the round has such memory that is not all backed yet. */
static inline bool differences_are_backing(const struct round *round)
{
    const struct cache_memory *cache = &round->differences.cache;
    return cache->backed_bytes < cache->bytes;
}

/* Begins on a plan that is about to be applied. */
void differences_begin(struct round *round, bool early_weights_stand);

/* Chooses how that plan's weights go to a member, which has the last `early_buckets` already. */
void differences_prepare_cursor(struct round *round, size_t index, struct weight_cursor *cursor,
                                size_t early_buckets);

/* Returns the next of the layout's ranges before `end` whose base is needed, and sets `*base` to
 * where the caller must copy that before it changes the range. Returns NULL if there is none. */
const struct tensor_range *differences_next_base(struct round *round, size_t end,
                                                 struct operand *base);

/* Sends a member its next buckets, up to `*limit`, as a message of differences, and adds the size
 * of that to `*sent_bytes`. If they must go whole instead, it returns false, and may lower `*limit`
 * to where differences can begin again. */
bool differences_send(struct round *round, struct session *session, size_t *limit,
                      uint64_t *sent_bytes);

/* Handles a member's Acknowledgement, and takes it from the link, which it may then close. Fails if
 * none is due. */
bool differences_on_acknowledgement(struct round *round, struct session *session,
                                    struct status *status);
