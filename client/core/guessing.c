/* Early push: gradients leave as backward makes them, on the guess that they are final and that the
 * step will have the same tensors as the last.
 *
 * The lead hears nothing until the call, so no round can be decided on a guess. The call compares
 * it with what the caller then has, and takes a wrong one back as it would a clip. */
#include <inttypes.h>
#include <string.h>

#include "client/core/state.h"
#include "common/bits.h"

enum {
    /* A loop that edits its gradients will go on doing so, but one odd step should not cost more.
     */
    STEPS_AFTER_WRONG_GUESS = 1000
};

bool trainer_takes_offers(const struct trainer *trainer)
{
    return trainer->control.tuning.early_push && trainer->guess.possible &&
           trainer->setup.device->host_memory && !trainer->team_id &&
           trainer->outcome.step_count >= trainer->guess.resume_step;
}

static void begin(struct trainer *trainer, uint64_t now_ms)
{
    const struct model *model = model_of(trainer);
    struct guess *guess = &trainer->guess;
    /* Only the lowest rank's buffers count, and that may no longer be this one. */
    for (size_t i = 0; !is_lowest(trainer) && i < model->count; i++)
        if (model->tensors[i]->buffer && bits_has(trainer->present, i))
            return;
    trainer->pushed = trainer->control.open;
    trainer->discarded = false;
    clips_rewind(&trainer->clips);
    guess->begun = true;
    guess->first = model->count;
    guess->release_ms = now_ms + trainer->control.tuning.fusion_wait_ms;
    memset(guess->offered, 0, bits_bytes(model->count));
    stepping_load_depot(trainer, WIRE__GOAL__GOAL_STEP, trainer->present, NULL);
    for (uint32_t i = 0; i < trainer->route_count; i++)
        route_push_early(&trainer->routes[i]);
}

void trainer_offer(struct trainer *trainer, size_t tensor, const void *elements, uint64_t now_ms)
{
    if (trainer->phase != PHASE_IDLE || !trainer->control.roster)
        return;
    if (!has_pushed(trainer) && trainer_takes_offers(trainer) && !own_entry(trainer)->sitting_out &&
        !is_store_open(trainer))
        begin(trainer, now_ms);
    if (!trainer->guess.begun)
        return;
    bits_add(trainer->guess.offered, tensor);
    if (model_of(trainer)->tensors[tensor]->buffer)
        trainer->depot.weights[tensor] = (void *)elements;
    else
        trainer->depot.gradients[tensor] = elements;
}

void guessing_release(struct trainer *trainer, uint64_t now_ms)
{
    struct guess *guess = &trainer->guess;
    while (guess->first > 0 && (bits_has(guess->offered, guess->first - 1) ||
                                !bits_has(trainer->present, guess->first - 1)))
        guess->first--;
    if (now_ms < guess->release_ms && guess->first > 0)
        return;
    guess->release_ms = now_ms + trainer->control.tuning.fusion_wait_ms;
    for (uint32_t i = 0; i < trainer->route_count; i++)
        route_release(&trainer->routes[i], guess->first);
}

static void take_back(struct trainer *trainer, const char *why)
{
    log_line(&trainer->setup.log, LOG_INFO,
             "step %" PRIu64 " is pushed again, as %s after the early push; the next %d make none",
             trainer->outcome.step_count, why, STEPS_AFTER_WRONG_GUESS);
    trainer->guess.resume_step = trainer->outcome.step_count + STEPS_AFTER_WRONG_GUESS;
    stepping_take_back(trainer);
    trainer->phase = PHASE_MUSTERING;
}

void guessing_begin_check(struct trainer *trainer)
{
    if (!has_pushed(trainer)) {
        stepping_stop_routes(trainer); /* its round has been given up */
        return;
    }
    stepping_find_present(trainer, trainer->planned);
    if (memcmp(trainer->planned, trainer->present, bits_bytes(model_of(trainer)->count)) != 0) {
        take_back(trainer, "other tensors had gradients");
        return;
    }
    for (uint32_t i = 0; i < trainer->route_count; i++)
        route_stop_guessing(&trainer->routes[i]);
    trainer->phase = PHASE_CHECKING;
}

bool guessing_check(struct trainer *trainer, struct status *status)
{
    bool done = true;
    bool right = true;
    for (uint32_t i = 0; i < trainer->route_count; i++) {
        struct route *route = &trainer->routes[i];
        if (!route_check_guesses(route, status))
            return false;
        done &= route->unchecked == 0;
        right &= route->checksum == 0;
    }
    if (done && !right) {
        take_back(trainer, "a gradient changed");
    } else if (done) {
        trainer->guess.begun = false;
        trainer->phase = PHASE_MUSTERING;
    }
    return true;
}
