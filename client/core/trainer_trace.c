/* Describes a trainer's state in the terms of a timeline. */
#include "client/core/trainer_state.h"

static bool is_any_channel_pushing(const struct trainer *trainer)
{
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        if (shard_channel_is_pushing(&trainer->channels[i]))
            return true;
    return false;
}

static enum trace_phase trace_phase_of(const struct trainer *trainer)
{
    switch (trainer->phase) {
    case PHASE_JOINING:
    case PHASE_ATTACHING:
        return TRACE_JOINING;
    case PHASE_STARTING:
        /* A call stays here only for a team or for another attempt. If it is just passing through,
         * it is shown in the phase that comes next. */
        if (trainer->team && team_phase(trainer->team) != TEAM_IDLE)
            return TRACE_RENDEZVOUSING;
        if (has_pushed(trainer))
            return TRACE_WAITING;
        return trainer->team ? TRACE_PLANNING : TRACE_PUSHING;
    case PHASE_ASKING:
        return TRACE_WAITING;
    case PHASE_PLANNING:
        return TRACE_PLANNING;
    case PHASE_TEAM_SUMMING:
        return TRACE_REDUCING;
    case PHASE_CHECKING_EARLY_PUSH:
    case PHASE_PUSHING:
        return is_any_channel_pushing(trainer) ? TRACE_PUSHING : TRACE_WAITING;
    case PHASE_COLLECTING:
        return TRACE_COLLECTING;
    case PHASE_ALL_GATHERING:
        return TRACE_ALL_GATHERING;
    case PHASE_IDLE:
    case PHASE_ENDED:
        break;
    }
    return TRACE_COMPUTING;
}

struct trace_state trainer_trace(const struct trainer *trainer)
{
    struct trace_state trace = {trainer->setup.job, trainer->control.open, trace_phase_of(trainer)};
    if (trainer->phase == PHASE_ENDED)
        trace.round_id = (struct round_id){0};
    else if (phase_is_receiving(trainer->phase))
        trace.round_id = trainer->exchange.round_id; /* The next round is open already. */
    return trace;
}
