/* Puts a trainer's state in a timeline's terms. */
#include "client/core/state.h"

static bool is_sending(const struct trainer *trainer)
{
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        if (trainer->channels[i].phase == SHARD_CHANNEL_PUSHING)
            return true;
    return false;
}

static enum trace_phase phase_of(const struct trainer *trainer)
{
    switch (trainer->phase) {
    case PHASE_JOINING:
    case PHASE_ATTACHING:
        return TRACE_JOINING;
    case PHASE_RENDEZVOUSING:
        /* Every call passes through here, but it stays only for a team or another attempt. */
        if (trainer->team && team_phase(trainer->team) != TEAM_IDLE)
            return TRACE_RENDEZVOUSING;
        return has_pushed(trainer) ? TRACE_WAITING : trainer->team ? TRACE_PLANNING : TRACE_PUSHING;
    case PHASE_ASKING:
        return TRACE_WAITING;
    case PHASE_PLANNING:
        return TRACE_PLANNING;
    case PHASE_REDUCING:
        return TRACE_REDUCING;
    case PHASE_CHECKING:
    case PHASE_PUSHING:
        return is_sending(trainer) ? TRACE_PUSHING : TRACE_WAITING;
    case PHASE_COLLECTING:
        return TRACE_COLLECTING;
    case PHASE_ALL_GATHERING:
        return TRACE_ALL_GATHERING;
    case PHASE_IDLE:
    case PHASE_OVER:
        break;
    }
    return TRACE_COMPUTING;
}

struct trace_state trainer_trace(const struct trainer *trainer)
{
    struct trace_state trace = {trainer->setup.job, trainer->control.open, phase_of(trainer)};
    if (trainer->phase == PHASE_OVER)
        trace.round_id = (struct round_id){0};
    else if (trace.phase == TRACE_COLLECTING || trace.phase == TRACE_ALL_GATHERING)
        trace.round_id = trainer->exchange.round_id; /* the next round is open already */
    return trace;
}
