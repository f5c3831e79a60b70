#include "tests/simulator/answers.h"

#include <math.h>
#include <string.h>

#include "tests/simulator/gradients.h"

enum {
    /* A trainer that is frozen may return its answer after the others have had this many more. */
    KEPT_ANSWERS = 256
};

static struct answer {
    uint64_t calls[RANKS];
    uint64_t fingerprint;
    bool returned; /* by some member */
} answers[KEPT_ANSWERS];

static size_t answer_count;

void answers_begin(void)
{
    answer_count = 0;
}

static bool is_latest(const uint64_t calls[static RANKS], uint64_t fingerprint)
{
    const struct answer *latest = &answers[(answer_count - 1) % KEPT_ANSWERS];
    return answer_count > 0 && latest->fingerprint == fingerprint &&
           memcmp(latest->calls, calls, sizeof latest->calls) == 0;
}

void answers_add(const uint64_t calls[static RANKS], uint64_t fingerprint)
{
    if (is_latest(calls, fingerprint))
        return;
    struct answer *answer = &answers[answer_count++ % KEPT_ANSWERS];
    *answer = (struct answer){.fingerprint = fingerprint};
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

/* The factors that the earlier clips were given may be any member's. The step shows whose. */
static bool is_norm_of_last_clip(const struct crew *crew, const struct gradient *gradient,
                                 const struct state *sums, double norm)
{
    size_t earlier = gradient->clip_count - 1;
    /* What a newcomer measures alone follows from its own factors and from the others' norms. */
    if (gradient->has_own_factor && isinf(gradient->clips[earlier].max_norm))
        return true;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        if (!crew->pledges[rank] || crew->pledges[rank]->gradient.clip_count < earlier)
            continue;
        double scales[TENSORS];
        /* A step with such a factor is skipped, so its later norms are of no consequence. */
        if (!gradients_clip(&crew->pledges[rank]->gradient, earlier, sums, crew->count, scales))
            return true;
        double expected = gradients_norm(&gradient->clips[earlier], sums, crew->count, scales);
        if (fingerprint_norm(expected) == fingerprint_norm(norm))
            return true;
    }
    return false;
}

static void on_norm(const struct crew *crew, const Wire__Decision *decision)
{
    static struct state sums;
    uint64_t calls[RANKS] = {0};
    bool ends_calls = false;
    for (uint32_t rank = 0; rank < decision->n_calls; rank++) {
        const struct pledge *pledge = crew->pledges[rank];
        if (decision->calls[rank] && pledge && pledge->goal == WIRE__GOAL__GOAL_MEASURE)
            calls[rank] = pledge->call;
        ends_calls |= calls[rank] != 0;
    }
    if (!ends_calls)
        note(SEEN_CLIP_AGAIN);
    if (!ends_calls || is_latest(calls, fingerprint_norm(decision->norm)))
        return;
    note(SEEN_CLIP);
    gradients_sum(crew, TRAINED_TENSORS, &sums);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        require(!calls[rank] || is_norm_of_last_clip(crew, &crew->pledges[rank]->gradient, &sums,
                                                     decision->norm),
                "rank %u's clip found a wrong norm of %g", rank, decision->norm);
    answers_add(calls, fingerprint_norm(decision->norm));
}

static bool asks(const struct pledge *pledge, uint32_t topic)
{
    return pledge && pledge->goal == WIRE__GOAL__GOAL_COMPARE && pledge->topic == topic;
}

static void on_comparison(const struct crew *crew, const Wire__Comparison *given)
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
        const struct pledge *pledge = crew->pledges[rank];
        if (!pledge)
            continue;
        require(pledge->goal != WIRE__GOAL__GOAL_COMPARE || pledge->topic >= given->topic,
                "topic %u was answered before topic %u", given->topic, pledge->topic);
        if (asks(pledge, given->topic)) {
            calls[rank] = pledge->call;
            askers |= pledge->askers;
        }
        if (pledge->standing < crew->standing) {
            note(SEEN_UNCOUNTED);
        } else if (!calls[rank]) {
            silent_ranks[expected.n_silent_ranks++] = rank;
        } else {
            ranks[expected.n_ranks++] = rank;
            if (listed >> pledge->value & 1)
                continue;
            listed |= 1U << pledge->value;
            values[rank] = (Wire__Comparison__Value){
                .rank = rank, .value = {pledge->value > 0, (uint8_t *)&pledge->value}};
            list[expected.n_values++] = &values[rank];
        }
    }
    for (size_t i = 0; i < expected.n_silent_ranks; i++)
        require(world.rough || !(askers >> silent_ranks[i] & 1),
                "rank %u is reported as silent in a comparison that it makes", silent_ranks[i]);
    require(fingerprint_comparison(given) == fingerprint_comparison(&expected),
            "a comparison of topic %u has the wrong answer", given->topic);
    note(expected.n_silent_ranks > 0 ? SEEN_SILENT_RANK : SEEN_COMPARISON);
    answers_add(calls, fingerprint_comparison(given));
}

/* The lowest rank's objection is heard first. It fails all calls only if that member counts. */
static void on_objection(const struct crew *crew, const char *message)
{
    uint32_t objector = 0;
    while (objector < RANKS && !(crew->pledges[objector] && crew->pledges[objector]->objects))
        objector++;
    if (objector == RANKS) {
        violate("an objection was reported that nobody made");
        return;
    }
    bool counts = crew->pledges[objector]->standing == crew->standing;
    uint64_t calls[RANKS] = {0};
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (crew->pledges[rank] && (counts || rank == objector))
            calls[rank] = crew->pledges[rank]->call;
    note(SEEN_OBJECTION);
    answers_add(calls, fingerprint_error(message));
}

void answers_on(const struct crew *crew, const Wire__Decision *decision)
{
    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_MEASURED)
        on_norm(crew, decision);
    else if (decision->comparison && decision->comparison->topic > 0)
        on_comparison(crew, decision->comparison);
    else if (decision->comparison && decision->comparison->n_silent_ranks > 0)
        note(SEEN_REDUCE_AGAIN);
    else if (decision->error && strstr(decision->error->message, OBJECTION))
        on_objection(crew, decision->error->message);
}

/* ---- What calls return */

void answers_check_return(const char *name, uint32_t rank, uint64_t call, uint64_t fingerprint)
{
    bool given = fingerprint == 0;
    for (size_t age = 1; age <= KEPT_ANSWERS && age <= answer_count; age++) {
        struct answer *answer = &answers[(answer_count - age) % KEPT_ANSWERS];
        if (answer->calls[rank] != call)
            continue;
        if (answer->fingerprint == fingerprint)
            answer->returned = given = true;
        else
            require(world.rough || !answer->returned,
                    "%s's call did not get the answer that the others did", name);
    }
    require(given, "%s's call returned an answer that was not given to it", name);
}
