/* Puts a trainer's state in a timeline's terms. */
#include "client/core/state.h"

static bool is_sending(const struct trainer *trainer)
{
    for (uint32_t i = 0; i < trainer->route_count; i++)
        if (trainer->routes[i].phase == ROUTE_PUSHING)
            return true;
    return false;
}

static enum doing_phase phase_of(const struct trainer *trainer)
{
    switch (trainer->phase) {
    case PHASE_JOINING:
    case PHASE_ATTACHING:
        return DOING_JOINING;
    case PHASE_MUSTERING:
        /* Every call passes through here, but it stays only for a team or another attempt. */
        if (trainer->team && team_phase(trainer->team) != TEAM_IDLE)
            return DOING_MUSTERING;
        return has_pushed(trainer) ? DOING_WAITING : trainer->team ? DOING_PLANNING : DOING_PUSHING;
    case PHASE_ASKING:
        return DOING_WAITING;
    case PHASE_PLANNING:
        return DOING_PLANNING;
    case PHASE_REDUCING:
        return DOING_REDUCING;
    case PHASE_CHECKING:
    case PHASE_PUSHING:
        return is_sending(trainer) ? DOING_PUSHING : DOING_WAITING;
    case PHASE_COLLECTING:
        return DOING_COLLECTING;
    case PHASE_SPREADING:
        return DOING_SPREADING;
    case PHASE_IDLE:
    case PHASE_OVER:
        break;
    }
    return DOING_COMPUTING;
}

struct doing trainer_doing(const struct trainer *trainer)
{
    struct doing doing = {trainer->setup.job, trainer->control.open, phase_of(trainer)};
    if (trainer->phase == PHASE_OVER)
        doing.stamp = (struct stamp){0};
    else if (doing.phase == DOING_COLLECTING || doing.phase == DOING_SPREADING)
        doing.stamp = trainer->depot.stamp; /* the next round is open already */
    return doing;
}
