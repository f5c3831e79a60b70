/* Polls a trainer's parts, keeps each call's deadline, and ends its membership. */
#include <stdlib.h>

#include "client/core/state.h"
#include "common/base/text.h"

enum {
    /* When a shard hangs up, the lead usually knows why. These are its time to say. */
    REATTACH_MS = 20,
    EXPLANATION_MS = 1000,
};

/* ---- Ending */

/* NCCL needs its GPU to be current. The caller's stream may be gone by now. */
static void detach(struct trainer *trainer)
{
    struct device *device = trainer->setup.device;
    device_borrow(device, NULL);
    joining_detach(trainer, false);
    device_give_back(device);
}

static void end(struct trainer *trainer, const char *reason)
{
    Wire__Leave leave = WIRE__LEAVE__INIT;
    leave.reason = reason;
    frame_send(trainer->control.link, trainer->control.open, &leave.base, NULL);
    detach(trainer);
    trainer->phase = PHASE_OVER;
}

/* Whether the caller's weights are changing, or may be about to. */
static bool is_committed(const struct trainer *trainer)
{
    return trainer->phase >= PHASE_PUSHING && trainer->goal != WIRE__GOAL__GOAL_MEASURE &&
           trainer->goal != WIRE__GOAL__GOAL_REDUCE && trainer->goal != WIRE__GOAL__GOAL_STORE;
}

void trainer_leave(struct trainer *trainer, const struct status *failure)
{
    if (trainer->phase == PHASE_OVER)
        return;
    if (!failure && is_committed(trainer)) {
        /* The answer is the decision, if there is one already, or else another attempt. */
        stepping_take_back(trainer);
        trainer->leaving = true;
        return;
    }
    if (failure)
        trainer->failure = *failure;
    else
        status_set(&trainer->failure, CODE_ABORTED, "it was interrupted");
    end(trainer, failure || trainer->phase != PHASE_IDLE ? trainer->failure.message : "");
}

bool trainer_is_gone(const struct trainer *trainer)
{
    bool heard =
        link_drained(trainer->control.link) || !trainer->control.heard_ms || *trainer->control.lost;
    return trainer->phase == PHASE_OVER && heard &&
           atomic_load(&trainer->exchange.refcount->holders) == 1;
}

void trainer_free(struct trainer *trainer)
{
    if (!trainer)
        return;
    detach(trainer);
    link_close(trainer->control.link, NULL);
    message_free(trainer->join_response);
    message_free(trainer->control.roster);
    if (trainer->exchange.refcount)
        refcount_release(trainer->exchange.refcount);
    free(trainer->exchange.batch);
    free(trainer->exchange.weights);
    free(trainer->exchange.gradients);
    free(trainer->present);
    free(trainer->planned);
    free(trainer->selected);
    free(trainer->with_gradients);
    free(trainer->store.dropped.data);
    free(trainer->early_push.offered);
    clips_free(&trainer->clips);
    message_free(trainer->claim);
    requests_forget_answers(trainer);
    message_free(trainer->progress);
    state_upload_clear(&trainer->upload);
    free(trainer);
}

/* ---- Polling */

static bool on_lead(struct trainer *trainer, uint64_t now_ms, struct status *status)
{
    const Wire__Frame *frame = link_peek(trainer->control.link);
    if (frame->body_case == WIRE__FRAME__BODY_JOIN_RESPONSE)
        return joining_on_join_response(trainer, status);
    if (frame->body_case == WIRE__FRAME__BODY_DECISION)
        return requests_on_decision(trainer, status);
    bool ok = stepping_on(trainer, frame, now_ms, status);
    link_skip(trainer->control.link);
    return ok;
}

static bool check_channel(struct trainer *trainer, const struct shard_channel *channel,
                          uint64_t now_ms, struct status *status)
{
    bool done = trainer->phase >= PHASE_COLLECTING && channel->phase == SHARD_CHANNEL_IDLE;
    if (done || !link_drained(channel->link))
        return true;
    if (!trainer->channel_lost_ms)
        trainer->channel_lost_ms = now_ms;
    enum code code = channel->link->status.code;
    bool may_pass = code == CODE_OK || code == CODE_CANCELLED || code == CODE_UNAVAILABLE ||
                    code == CODE_ABORTED || code == CODE_NOT_FOUND;
    if (may_pass && !trainer->reseating && now_ms - trainer->channel_lost_ms >= REATTACH_MS) {
        Wire__Reattach reattach = WIRE__REATTACH__INIT;
        reattach.session = message_frame(trainer->join_response)->join_response->session;
        frame_send(trainer->control.link, trainer->control.open, &reattach.base, NULL);
        trainer->reseating = true;
    }
    if (may_pass || now_ms - trainer->channel_lost_ms < EXPLANATION_MS)
        return true;
    return fail(status, CODE_UNAVAILABLE,
                "lost shard %u at %s (%s); see its log, and check the network", channel->shard,
                channel->address, channel->link->status.message);
}

static bool poll_channel(struct shard_channel *channel, uint64_t now_ms, bool *active,
                         struct status *status)
{
    return shard_channel_poll(channel, now_ms, active, status) ||
           fail(status, status->code, "shard %u at %s: %s", channel->shard, channel->address,
                status->message);
}

static bool poll_channels(struct trainer *trainer, uint64_t now_ms, bool *active, bool *done,
                          struct status *status)
{
    *done = true;
    for (uint32_t i = 0; i < trainer->channel_count; i++) {
        struct shard_channel *channel = &trainer->channels[i];
        if (!poll_channel(channel, now_ms, active, status) ||
            !check_channel(trainer, channel, now_ms, status))
            return false;
        *done &= channel->phase == SHARD_CHANNEL_IDLE;
    }
    return true;
}

static void explain_wait(const struct trainer *trainer, uint64_t now_ms, char *text, size_t size)
{
    bool attaching = trainer->phase == PHASE_ATTACHING;
    control_explain(&trainer->control, now_ms, text, size);
    for (uint32_t i = trainer->reseating ? 0 : trainer->channel_count; i-- > 0;)
        if (trainer->channels[i].phase != SHARD_CHANNEL_IDLE && trainer->phase != PHASE_PUSHING &&
            trainer->phase != PHASE_ASKING)
            text_format(text, size, "shard %u at %s to %s", i, trainer->channels[i].address,
                        attaching ? "answer (is that the right --advertise?)" : "send weights");
}

static bool check_deadline(struct trainer *trainer, uint64_t now_ms, struct status *status)
{
    const struct trainer_setup *setup = &trainer->setup;
    if (!deadline_is_due(&trainer->deadline, now_ms))
        return true;
    char who[MAX_JOB_NAME_BYTES + 32];
    char late[768];
    text_format(who, sizeof who, "job '%s': rank %u", setup->job, setup->rank);
    explain_wait(trainer, now_ms, late, sizeof late);
    return deadline_report(&trainer->deadline, now_ms, &setup->log, who, late, status);
}

static bool advance(struct trainer *trainer, uint64_t now_ms, bool *active, struct status *status)
{
    bool done = false;
    /* First, as the routes must not read the call's arrays for a tensor that those lack. */
    if (trainer->phase == PHASE_RENDEZVOUSING && trainer->early_push.begun &&
        goal_takes_gradients(trainer->goal))
        early_push_begin_check(trainer);
    if (trainer->control.member && !poll_channels(trainer, now_ms, active, &done, status))
        return false;
    if (!state_upload_poll(&trainer->upload, active, status))
        return false;
    struct status cut;
    if (!state_stream_check_connections(&trainer->upload.stream, &cut))
        trainer_discard(trainer);
    if (trainer->phase == PHASE_CHECKING && !early_push_check(trainer, status))
        return false;
    if (trainer->phase >= PHASE_RENDEZVOUSING) {
        *active |= trainer->phase == PHASE_CHECKING;
        stepping_advance(trainer, done, now_ms, active);
    } else if (trainer->phase == PHASE_ATTACHING && done && trainer->control.roster) {
        joining_finish_attaching(trainer);
        *active = true;
    }
    return trainer->phase == PHASE_IDLE || check_deadline(trainer, now_ms, status);
}

static bool call_again(struct trainer *trainer, uint64_t now_ms, struct status *status)
{
    device_borrow(trainer->setup.device,
                  trainer->phase == PHASE_IDLE ? NULL : trainer->exchange.stream);
    bool ok = joining_call_again(trainer, now_ms, status);
    device_give_back(trainer->setup.device);
    return ok && (trainer->phase == PHASE_IDLE || check_deadline(trainer, now_ms, status));
}

static bool poll(struct trainer *trainer, uint64_t now_ms, bool *active, struct status *status)
{
    /* A step whose weights were all collected quietly is over, and must not pull them again. */
    if (trainer_has_weights(trainer, model_of(trainer)->count))
        trainer->phase = PHASE_IDLE;
    trainer->control.attaching = trainer->phase == PHASE_ATTACHING;
    if (!control_poll(&trainer->control, now_ms, active, status))
        return status->code == CODE_UNAVAILABLE && !trainer->control.final && !trainer->leaving &&
               call_again(trainer, now_ms, status);
    /* News first: it may make the work needless, or let the owner start renewing the lease.
     * Anything else waits for a call, which brings the caller's memory. */
    bool addressed = trainer->control.link->waiting != NULL;
    if (*active || trainer->phase == PHASE_IDLE)
        return true;
    *active = addressed;
    device_borrow(trainer->setup.device, trainer->exchange.stream);
    bool ok = (!addressed || on_lead(trainer, now_ms, status)) &&
              (trainer->phase == PHASE_IDLE || advance(trainer, now_ms, active, status));
    stepping_finish_declined(trainer);
    if (ok)
        requests_report_collected(trainer);
    device_give_back(trainer->setup.device);
    return ok;
}

static void log_notices(struct trainer *trainer)
{
    struct link *link = trainer->control.link;
    for (const Wire__Frame *frame;
         (frame = link_peek(link)) && frame->body_case == WIRE__FRAME__BODY_NOTICE; link_skip(link))
        log_line(&trainer->setup.log, LOG_WARNING, "job '%s': %s", trainer->setup.job,
                 frame->notice->text);
}

bool trainer_poll(struct trainer *trainer, uint64_t now_ms)
{
    bool active = false;
    log_notices(trainer);
    if (trainer->phase == PHASE_OVER)
        link_skip(trainer->control.link);
    else if (!poll(trainer, now_ms, &active, &trainer->failure) ||
             !float16_check_weights(trainer, &trainer->failure))
        end(trainer, trainer->failure.message);
    else if (trainer->leaving && !is_committed(trainer))
        trainer_leave(trainer, NULL);
    return active;
}

bool trainer_has_quiet_work(const struct trainer *trainer)
{
    if (trainer->phase == PHASE_IDLE)
        return trainer->early_push.begun;
    bool collecting = false;
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        collecting |= trainer->channels[i].phase == SHARD_CHANNEL_COLLECTING;
    return collecting;
}

bool trainer_poll_quietly(struct trainer *trainer, uint64_t now_ms)
{
    bool active = false;
    if (!trainer_has_quiet_work(trainer))
        return false;
    if (trainer->early_push.begun)
        early_push_release(trainer, now_ms);
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        if (!poll_channel(&trainer->channels[i], now_ms, &active, &trainer->failure))
            end(trainer, trainer->failure.message);
    requests_report_collected(trainer);
    return active;
}

uint64_t trainer_fusion_wait_ms(const struct trainer *trainer)
{
    return trainer->control.tuning.fusion_wait_ms;
}

bool trainer_has_weights(const struct trainer *trainer, size_t count)
{
    bool has = trainer->phase == PHASE_COLLECTING && trainer->goal == WIRE__GOAL__GOAL_STEP &&
               !trainer->exchange.team;
    for (uint32_t i = 0; has && count > 0 && i < trainer->channel_count; i++)
        has = shard_channel_has_collected(&trainer->channels[i], count);
    return has;
}

void trainer_renew_deadline(struct trainer *trainer, uint64_t now_ms)
{
    trainer->deadline = deadline_begin(now_ms, trainer->setup.timeout_ms);
}

bool trainer_lease(const struct trainer *trainer, uint64_t *member, uint64_t *period_ms)
{
    *member = trainer->control.member;
    *period_ms = trainer->control.period_ms;
    return *member != 0;
}

bool trainer_is_busy(const struct trainer *trainer)
{
    return trainer->phase != PHASE_IDLE && trainer->phase != PHASE_OVER;
}

uint64_t trainer_epoch(const struct trainer *trainer)
{
    return trainer->control.open.epoch;
}

const char *trainer_activity(const struct trainer *trainer)
{
    return trainer->control.activity;
}

const struct outcome *trainer_outcome(const struct trainer *trainer)
{
    return &trainer->outcome;
}

const struct status *trainer_failure(const struct trainer *trainer)
{
    return trainer->phase == PHASE_OVER ? &trainer->failure : NULL;
}
