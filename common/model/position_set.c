#include "common/model/position_set.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/integers.h"
#include "common/base/limits.h"

bool position_set_check(struct position_set set, const char *name, struct status *status)
{
    if (set.bound_count > 2 * (size_t)MAX_POSITION_RANGES)
        return fail(status, CODE_OUT_OF_RANGE,
                    "the %s positions make %zu ranges and the limit is %u; prefetch and accumulate "
                    "fewer batches",
                    name, set.bound_count / 2, MAX_POSITION_RANGES);
    bool ascends = set.bound_count % 2 == 0;
    for (size_t i = 1; i < set.bound_count; i++)
        ascends &= set.bounds[i - 1] < set.bounds[i];
    if (!ascends)
        return fail(status, CODE_INVALID,
                    "the %s positions are unsound; give each range's first position and its end, "
                    "all in strictly ascending order",
                    name);
    if (set.bound_count > 0 && set.bounds[set.bound_count - 1] > MAX_POSITION)
        return fail(status, CODE_OUT_OF_RANGE,
                    "the %s positions end at %" PRIu64 ", which is over the limit of 2^55", name,
                    set.bounds[set.bound_count - 1]);
    return true;
}

void position_set_free(struct position_set *set)
{
    free(set->bounds);
    *set = (struct position_set){0};
}

/* Walks through the bounds of two sets together, in ascending order. A position is in a set if an
 * odd number of the set's bounds are at or below it. */
struct sweep {
    struct position_set sets[2];
    size_t passed[2];
    uint64_t position;
};

/* Moves to the next bound of either set, or returns false if there is none. */
static bool sweep_next(struct sweep *sweep)
{
    uint64_t next[2] = {UINT64_MAX, UINT64_MAX};
    bool moved = false;
    for (size_t i = 0; i < 2; i++)
        if (sweep->passed[i] < sweep->sets[i].bound_count)
            next[i] = sweep->sets[i].bounds[sweep->passed[i]];
    sweep->position = least(next[0], next[1]);
    for (size_t i = 0; i < 2; i++) {
        if (sweep->passed[i] < sweep->sets[i].bound_count && next[i] == sweep->position) {
            sweep->passed[i]++;
            moved = true;
        }
    }
    return moved;
}

static bool sweep_is_in(const struct sweep *sweep, size_t set)
{
    return sweep->passed[set] % 2 == 1;
}

/* Makes `result` the positions of `base`, with those of `other` either included or left out. */
static bool combine(struct position_set *result, struct position_set base,
                    struct position_set other, bool included)
{
    uint64_t *bounds = malloc((base.bound_count + other.bound_count + 1) * sizeof *bounds);
    if (!bounds)
        return false;
    size_t count = 0;
    for (struct sweep sweep = {.sets = {base, other}}; sweep_next(&sweep);) {
        bool inside = sweep_is_in(&sweep, 1) ? included : sweep_is_in(&sweep, 0);
        if (inside != (count % 2 == 1))
            bounds[count++] = sweep.position;
    }
    free(result->bounds);
    *result = (struct position_set){bounds, count};
    return true;
}

bool position_set_copy(struct position_set *set, struct position_set from)
{
    return combine(set, from, (struct position_set){0}, true);
}

bool position_set_add(struct position_set *set, struct position_set other)
{
    return other.bound_count == 0 || combine(set, *set, other, true);
}

bool position_set_remove(struct position_set *set, struct position_set other)
{
    return other.bound_count == 0 || combine(set, *set, other, false);
}

bool position_set_add_range(struct position_set *set, uint64_t first, uint64_t end)
{
    uint64_t bounds[] = {first, end};
    return first >= end || position_set_add(set, (struct position_set){bounds, 2});
}

bool position_set_remove_range(struct position_set *set, uint64_t first, uint64_t end)
{
    uint64_t bounds[] = {first, end};
    return first >= end || position_set_remove(set, (struct position_set){bounds, 2});
}

bool position_set_overlap(struct position_set set, struct position_set other, uint64_t *position)
{
    for (struct sweep sweep = {.sets = {set, other}}; sweep_next(&sweep);) {
        if (sweep_is_in(&sweep, 0) && sweep_is_in(&sweep, 1)) {
            if (position)
                *position = sweep.position;
            return true;
        }
    }
    return false;
}

uint64_t position_set_count(struct position_set set, uint64_t first, uint64_t end)
{
    uint64_t count = 0;
    for (size_t i = 0; i < set.bound_count; i += 2) {
        uint64_t from = set.bounds[i] > first ? set.bounds[i] : first;
        uint64_t to = least(set.bounds[i + 1], end);
        if (from < to)
            count += to - from;
    }
    return count;
}
