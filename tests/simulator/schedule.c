#include "tests/simulator/schedule.h"

#include <math.h>

enum {
    ALL_RANKS = (1 << RANKS) - 1,
    /* A cursor may undo the run's progress through its data, so only these first steps load one. */
    CURSOR_LOAD_STEPS = 6,
};

/* A random stream that is the same for every rank, and separate from the world's own. */
struct chooser {
    uint64_t random;
    struct schedule *schedule;
};

static uint64_t choose_word(struct chooser *chooser)
{
    return mix(chooser->random += UINT64_C(0x9e3779b97f4a7c15));
}

static uint32_t choose(struct chooser *chooser, uint32_t bound)
{
    return (uint32_t)(choose_word(chooser) % bound);
}

static bool is_unusual(struct chooser *chooser)
{
    return choose(chooser, world.scenario.unusual_odds) == 0;
}

/* A run has only some kinds of call, and so can have those often. */
static bool has_call(struct chooser *chooser, enum call_kind kind)
{
    return world.scenario.call_kinds >> kind & 1 && choose(chooser, 3) == 0;
}

static unsigned choose_rank(struct chooser *chooser)
{
    return 1U << choose(chooser, world.scenario.world_size);
}

/* Chooses one rank, or sometimes two. */
static unsigned choose_few_ranks(struct chooser *chooser)
{
    unsigned ranks = choose_rank(chooser);
    return choose(chooser, 3) == 0 ? ranks | choose_rank(chooser) : ranks;
}

static unsigned choose_trained(struct chooser *chooser)
{
    return choose(chooser, 3) == 0 ? TRAINED_TENSORS : 1 + choose(chooser, TRAINED_TENSORS);
}

static struct schedule_entry *add(struct chooser *chooser, enum schedule_action action,
                                  unsigned ranks)
{
    struct schedule_entry *entry = &chooser->schedule->entries[chooser->schedule->count++];
    *entry = (struct schedule_entry){.action = action, .ranks = ranks};
    return entry;
}

static void add_store(struct chooser *chooser, bool unanimous)
{
    bool shared = unanimous || choose(chooser, 4) == 0;
    struct schedule_entry *entry =
        add(chooser, ACTION_STORE, shared ? ALL_RANKS : choose_few_ranks(chooser));
    entry->tensors = 1 + choose(chooser, ALL_TENSORS);
    entry->shared_nonce = shared ? choose_word(chooser) | 1 : 0;
    entry->unanimous = unanimous;
}

static void add_comparison(struct chooser *chooser, uint32_t topic)
{
    unsigned ranks = choose(chooser, 3) == 0 ? 1 + choose(chooser, ALL_RANKS) : ALL_RANKS;
    add(chooser, ACTION_COMPARE, ranks)->topic = topic;
}

static struct schedule_entry *add_measured_clip(struct chooser *chooser, unsigned ranks,
                                                unsigned tensors, double max_norm)
{
    static const double norm_types[] = {1, 2, INFINITY};
    /* The shards cannot measure a step of which the trainers make a part. */
    struct schedule_entry *entry =
        add(chooser, ACTION_CLIP, world.scenario.trainer_tensors ? 0 : ranks);
    entry->tensors = tensors;
    entry->max_norm = max_norm;
    entry->norm_type = norm_types[choose(chooser, 3)];
    chooser->schedule->measures = true;
    return entry;
}

/* Adds one reduce, or two of different tensors. */
static void add_reduces(struct chooser *chooser)
{
    if (choose(chooser, 4) == 0)
        add_measured_clip(chooser, ALL_RANKS, TRAINED_TENSORS, INFINITY);
    unsigned parameters = TRAINED_TENSORS | 1U << FROZEN;
    unsigned first = choose(chooser, 2) ? parameters : (choose(chooser, parameters) | 1U) & ~2U;
    add(chooser, ACTION_REDUCE, ALL_RANKS)->tensors = first;
    if (first != parameters && choose(chooser, 2))
        add(chooser, ACTION_REDUCE, ALL_RANKS)->tensors = parameters & ~first;
}

/* Adds the step's clips. A norm that one rank alone measures, to log it, needs the other ranks to
 * be in a clip or in the step. So it is left out if their next call is of another kind. */
static void add_clips(struct chooser *chooser, bool step_is_next)
{
    static const double factors[] = {0.5, 0.3, 0.5, 0.3, 0.5, 0.3, 0, NAN};
    struct schedule *schedule = chooser->schedule;
    schedule->own_lists = choose(chooser, 3) == 0;
    uint32_t count = choose(chooser, MAX_STEP_CLIPS);
    for (uint32_t i = 0; i <= count; i++) {
        bool is_measured = i < count && choose(chooser, 3) > 0;
        bool may_log = (is_measured || step_is_next) && (i == 0 || !schedule->own_lists);
        if (may_log && choose(chooser, 3) == 0)
            add_measured_clip(chooser, choose_rank(chooser), choose_trained(chooser), INFINITY);
        if (is_measured) {
            add_measured_clip(chooser, ALL_RANKS, choose_trained(chooser),
                              choose(chooser, 8) ? 1 + choose(chooser, 10) : 1e9);
        } else if (i < count) {
            struct schedule_entry *entry = add(chooser, ACTION_CLIP, ALL_RANKS);
            entry->tensors = choose_trained(chooser);
            entry->max_norm = factors[choose(chooser, 8)];
        }
    }
}

/* Adds the last calls of training. Every rank stores the same edit, and some go on to store more
 * after the rest have left. */
static void add_ending(struct chooser *chooser)
{
    add_store(chooser, true);
    add_store(chooser, false);
    add(chooser, ACTION_LEAVE, ALL_RANKS);
}

void schedule_make(struct schedule *schedule, uint64_t step)
{
    struct chooser *chooser = &(struct chooser){mix(mix(world.seed) + step), schedule};
    *schedule = (struct schedule){0};
    if (world.last_step && step >= world.last_step) {
        add_ending(chooser);
        return;
    }
    bool sits_out = is_unusual(chooser);
    for (uint32_t rank = 0; sits_out && rank < RANKS; rank++)
        schedule->sitting_out |= choose(chooser, 3) > 0 ? 1U << rank : 0;
    schedule->assigns = is_unusual(chooser);
    schedule->loads = is_unusual(chooser);
    if (has_call(chooser, CALLS_STORE))
        add_store(chooser, choose(chooser, 4) == 0);
    add(chooser, ACTION_OPEN, ALL_RANKS);
    if (has_call(chooser, CALLS_COMPARE))
        add_comparison(chooser, 1);
    if (has_call(chooser, CALLS_OBJECT))
        add(chooser, ACTION_OBJECT, choose_few_ranks(chooser))->topic = 3;
    bool reduces = has_call(chooser, CALLS_REDUCE);
    if (reduces)
        add_reduces(chooser);

    bool compares = has_call(chooser, CALLS_COMPARE);
    bool edits = has_call(chooser, CALLS_EDIT);
    schedule->may_repeat = !compares && !edits;
    schedule->first_clip = schedule->count;
    if (has_call(chooser, CALLS_SUBSET_CLIP))
        add_clips(chooser, schedule->may_repeat);
    else if (is_unusual(chooser))
        add_measured_clip(chooser, ALL_RANKS, TRAINED_TENSORS, 10);
    if (compares)
        add_comparison(chooser, 2);
    if (edits)
        add(chooser, ACTION_EDIT, ALL_RANKS)->tensors = choose_trained(chooser);
    if (has_call(chooser, CALLS_STORE) && choose(chooser, 2))
        add_store(chooser, false);
    add(chooser, ACTION_STEP, ALL_RANKS);
    schedule->keeps_optimizer_state = is_unusual(chooser);
    schedule->loads_cursor = step < CURSOR_LOAD_STEPS && choose(chooser, 2);
    schedule->weighted = world.scenario.weighted && choose(chooser, 6) > 0;
    schedule->weighs_late = schedule->weighted && !reduces && choose(chooser, 4) == 0;

    /* A rank that clips the plain mean by itself would disagree with the others' weighted step. */
    schedule->clips_plain_mean = schedule->weighs_late && choose(chooser, 2);
    for (size_t i = schedule->first_clip; i < schedule->count; i++)
        if (schedule->entries[i].action == ACTION_CLIP && schedule->entries[i].ranks != ALL_RANKS)
            schedule->clips_plain_mean = false;
    schedule->may_repeat &= !schedule->clips_plain_mean;
}
