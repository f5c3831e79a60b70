#include "tests/simulator/answers.h"

#include <math.h>
#include <string.h>

#include "tests/simulator/gradients.h"

enum {
    /* A trainer that is frozen may return its answer after the others have had this many more. */
    KEPT_ANSWERS = 256
};

/* A ring of the latest answers. */
static struct given_answer {
    uint64_t calls[RANKS]; /* that it answers; 0 for a rank that gets none */
    uint64_t fingerprint;
    bool returned; /* by some member's call */
} answers[KEPT_ANSWERS];

static size_t answer_count;

void answers_begin(void)
{
    answer_count = 0;
}

static bool is_latest(const uint64_t calls[static RANKS], uint64_t fingerprint)
{
    const struct given_answer *latest = &answers[(answer_count - 1) % KEPT_ANSWERS];
    return answer_count > 0 && latest->fingerprint == fingerprint &&
           memcmp(latest->calls, calls, sizeof latest->calls) == 0;
}

void answers_add(const uint64_t calls[static RANKS], uint64_t fingerprint)
{
    if (is_latest(calls, fingerprint))
        return;
    struct given_answer *answer = &answers[answer_count++ % KEPT_ANSWERS];
    *answer = (struct given_answer){.fingerprint = fingerprint};
    memcpy(answer->calls, calls, sizeof answer->calls);
}

/* ---- Fingerprints, none of which is 0 */

static uint64_t fold(uint64_t fingerprint, uint64_t value)
{
    return mix(fingerprint + value) | 1;
}

uint64_t fingerprint_norm(double norm)
{
    uint64_t bits;
    memcpy(&bits, &norm, sizeof bits);
    return fold(1, isfinite(norm) ? bits : UINT64_MAX);
}

uint64_t fingerprint_comparison(const Wire__Comparison *comparison)
{
    uint64_t fingerprint = fold(2, comparison->topic);
    for (size_t i = 0; i < comparison->n_ranks; i++)
        fingerprint = fold(fingerprint, comparison->ranks[i]);
    for (size_t i = 0; i < comparison->n_silent_ranks; i++)
        fingerprint = fold(fingerprint, RANKS + comparison->silent_ranks[i]);
    for (size_t i = 0; i < comparison->n_values; i++) {
        const Wire__Comparison__Value *value = comparison->values[i];
        fingerprint = fold(fingerprint, 2 * RANKS + value->rank);
        for (size_t k = 0; k < value->value.len; k++)
            fingerprint = fold(fingerprint, value->value.data[k]);
    }
    return fingerprint;
}

uint64_t fingerprint_error(const char *message)
{
    uint64_t fingerprint = 3;
    for (; *message; message++)
        fingerprint = fold(fingerprint, (unsigned char)*message);
    return fingerprint;
}

/* ---- What the lead gives */

/* Returns whether `norm` is right for the gradient's last clip. The earlier clips may have used any
 * member's factors, and only the step shows whose. */
static bool is_norm_of_last_clip(const struct participants *participants,
                                 const struct gradient *gradient, const struct model_state *sums,
                                 double norm)
{
    size_t last = gradient->clip_count - 1;
    double total_weight = gradients_total_weight(participants);
    /* What a newcomer measures alone follows from its own factors and from the others' norms. */
    if (gradient->has_own_factor && isinf(gradient->clips[last].max_norm))
        return true;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        if (!participants->intents[rank] || participants->intents[rank]->gradient.clip_count < last)
            continue;
        double scales[TENSORS];
        /* A step with a factor that is not a number is skipped, so its later norms are of no
         * consequence. */
        if (!gradients_clip(&participants->intents[rank]->gradient, last, sums, total_weight,
                            scales))
            return true;
        double expected = gradients_norm(&gradient->clips[last], sums, total_weight, scales);
        if (fingerprint_norm(expected) == fingerprint_norm(norm))
            return true;
    }
    return false;
}

static void on_norm(const struct participants *participants, const Wire__Decision *decision)
{
    static struct model_state sums;
    uint64_t calls[RANKS] = {0};
    bool ends_calls = false;
    for (uint32_t rank = 0; rank < decision->n_calls; rank++) {
        const struct intent *intent = participants->intents[rank];
        if (decision->calls[rank] && intent && intent->goal == WIRE__GOAL__GOAL_MEASURE)
            calls[rank] = intent->call;
        ends_calls |= calls[rank] != 0;
    }
    if (!ends_calls)
        count_event(SEEN_CLIP_AGAIN);
    if (!ends_calls || is_latest(calls, fingerprint_norm(decision->norm)))
        return;
    count_event(SEEN_CLIP);
    gradients_sum(participants, TRAINED_TENSORS, &sums);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        require(!calls[rank] ||
                    is_norm_of_last_clip(participants, &participants->intents[rank]->gradient,
                                         &sums, decision->norm),
                "rank %u's clip found a wrong norm of %g", rank, decision->norm);
    answers_add(calls, fingerprint_norm(decision->norm));
}

static bool asks(const struct intent *intent, uint32_t topic)
{
    return intent && intent->goal == WIRE__GOAL__GOAL_COMPARE && intent->topic == topic;
}

static void on_comparison(const struct participants *participants, const Wire__Comparison *given)
{
    uint64_t calls[RANKS] = {0};
    uint32_t ranks[RANKS];
    uint32_t silent_ranks[RANKS];
    Wire__Comparison__Value values[RANKS];
    Wire__Comparison__Value *list[RANKS];
    Wire__Comparison expected = {
        .topic = given->topic, .values = list, .ranks = ranks, .silent_ranks = silent_ranks};
    unsigned listed = 0;
    unsigned askers = 0;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        const struct intent *intent = participants->intents[rank];
        if (!intent)
            continue;
        require(intent->goal != WIRE__GOAL__GOAL_COMPARE || intent->topic >= given->topic,
                "topic %u was answered before topic %u", given->topic, intent->topic);
        if (asks(intent, given->topic)) {
            calls[rank] = intent->call;
            askers |= intent->askers;
        }
        if (intent->standing < participants->standing) {
            count_event(SEEN_UNCOUNTED);
        } else if (!calls[rank]) {
            silent_ranks[expected.n_silent_ranks++] = rank;
        } else {
            ranks[expected.n_ranks++] = rank;
            if (listed >> intent->value & 1)
                continue;
            listed |= 1U << intent->value;
            values[rank] = (Wire__Comparison__Value){
                .rank = rank, .value = {intent->value > 0, (uint8_t *)&intent->value}};
            list[expected.n_values++] = &values[rank];
        }
    }
    for (size_t i = 0; i < expected.n_silent_ranks; i++)
        require(world.disrupted || !(askers >> silent_ranks[i] & 1),
                "rank %u is reported as silent in a comparison that it makes", silent_ranks[i]);
    require(fingerprint_comparison(given) == fingerprint_comparison(&expected),
            "a comparison of topic %u has the wrong answer", given->topic);
    count_event(expected.n_silent_ranks > 0 ? SEEN_SILENT_RANK : SEEN_COMPARISON);
    answers_add(calls, fingerprint_comparison(given));
}

/* The lead takes the lowest rank's objection first. That fails every member's call only if the
 * objector has the highest standing. */
static void on_objection(const struct participants *participants, const char *message)
{
    uint32_t objector = 0;
    while (objector < RANKS &&
           !(participants->intents[objector] && participants->intents[objector]->objects))
        objector++;
    if (objector == RANKS) {
        report_violation("an objection was reported that nobody made");
        return;
    }
    bool counts = participants->intents[objector]->standing == participants->standing;
    uint64_t calls[RANKS] = {0};
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (participants->intents[rank] && (counts || rank == objector))
            calls[rank] = participants->intents[rank]->call;
    count_event(SEEN_OBJECTION);
    answers_add(calls, fingerprint_error(message));
}

void answers_on_decision(const struct participants *participants, const Wire__Decision *decision)
{
    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_MEASURED)
        on_norm(participants, decision);
    else if (decision->comparison && decision->comparison->topic > 0)
        on_comparison(participants, decision->comparison);
    else if (decision->comparison && decision->comparison->n_silent_ranks > 0)
        count_event(SEEN_REDUCE_AGAIN);
    else if (decision->error && strstr(decision->error->message, OBJECTION))
        on_objection(participants, decision->error->message);
}

/* ---- What calls return */

void answers_check_return(const char *name, uint32_t rank, uint64_t call, uint64_t fingerprint)
{
    bool given = fingerprint == 0;
    for (size_t age = 1; age <= KEPT_ANSWERS && age <= answer_count; age++) {
        struct given_answer *answer = &answers[(answer_count - age) % KEPT_ANSWERS];
        if (answer->calls[rank] != call)
            continue;
        if (answer->fingerprint == fingerprint) {
            answer->returned = true;
            given = true;
        } else {
            require(world.disrupted || !answer->returned,
                    "%s's call did not get the answer that the others did", name);
        }
    }
    require(given, "%s's call returned an answer that was not given to it", name);
}
