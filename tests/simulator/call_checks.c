#include "tests/simulator/call_checks.h"

#include <inttypes.h>
#include <string.h>

#include "tests/simulator/reference.h"

/* Returns whether a timeout's message says who was late. */
static bool names_someone(const char *message)
{
    static const char *const names[] = {"rank",          "shard",     "the lead at",  "job '",
                                        "the job is at", "the job's", "a checkpoint", "reader"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strstr(message, names[i]))
            return true;
    return false;
}

/* Returns whether the message gives a reason that may abort a member of a job with min_trainers.
 * The loss of another member is not such a reason. */
static bool concerns_only_this_trainer(const char *message)
{
    return world.short_of_memory || strstr(message, "took its place") ||
           strstr(message, "was deleted") || strstr(message, "being restored") ||
           strstr(message, "training moved on");
}

/* Returns whether what has happened in this run can explain the error. */
static bool has_cause(const struct status *error)
{
    switch (error->code) {
    case CODE_DEADLINE:
        count_event(SEEN_TIMEOUT);
        return world.scenario.short_timeout && names_someone(error->message);
    case CODE_ABORTED:
        count_event(SEEN_ABORTED);
        return world.disrupted &&
               (!world.scenario.min_trainers || concerns_only_this_trainer(error->message));
    case CODE_DATA_LOSS:
        count_event(SEEN_DATA_LOSS);
        return world.disrupted;
    case CODE_EXHAUSTED:
        return world.short_of_memory || strstr(error->message, "the storage failed");
    case CODE_UNAVAILABLE:
        return world.disrupted && (world.short_of_memory || !strstr(error->message, "lost shard"));
    case CODE_INVALID:
        return (world.events[FAULT_RESIZE] > 0 && strstr(error->message, "they must agree")) ||
               (world.disrupted && strstr(error->message, "called push_weights"));
    case CODE_EXISTS:
    case CODE_NOT_FOUND:
    case CODE_PRECONDITION:
        return world.disrupted;
    default:
        return false;
    }
}

void check_error(const struct process *process, const struct status *error)
{
    trace(process->name, "gets error %d: %s", error->code, error->message);
    require(has_cause(error) && *error->message, "%s got error %d for no good reason: %s",
            process->name, error->code, error->message);
    if (error->code == CODE_DEADLINE)
        world.disrupted = true;
}

void check_wait(const struct process *process, uint64_t began_ms)
{
    require(world.now_ms - began_ms <= world.scenario.timeout_ms + 2 * TICK_MS ||
                world.now_ms <= process->frozen_until_ms + 2 * TICK_MS,
            "%s waits past its deadline", process->name);
}

void check_read(const struct process *process, const struct model_state *state, size_t since)
{
    require(reference_find(state, since) != NO_STATE,
            "%s read step %" PRIu64 ", and got no one state of the job's", process->name,
            state->step);
    count_event(SEEN_READ);
}
