#include "common/wire/frame.h"

#include <math.h>
#include <string.h>

#include "common/base/limits.h"
#include "common/base/text.h"

int round_id_compare(struct round_id a, struct round_id b)
{
    if (a.epoch != b.epoch)
        return -1;
    if (a.step != b.step)
        return a.step < b.step ? -1 : 1;
    return (a.attempt > b.attempt) - (a.attempt < b.attempt);
}

struct round_id round_id_after(struct round_id round_id, Wire__Goal goal)
{
    if (goal == WIRE__GOAL__GOAL_STEP)
        return (struct round_id){round_id.epoch, round_id.step + 1, 0};
    return (struct round_id){round_id.epoch, round_id.step, round_id.attempt + 1};
}

void frame_send(struct link *link, struct round_id round_id, const ProtobufCMessage *body,
                const struct payload *payload)
{
    Wire__Frame frame = WIRE__FRAME__INIT;
    frame.epoch = round_id.epoch;
    frame.step = round_id.step;
    frame.attempt = round_id.attempt;
    /* No two alternatives have the same type, so the body's type says which it is. */
    const ProtobufCFieldDescriptor *field = wire__frame__descriptor.fields;
    while (field->descriptor != body->descriptor)
        field++;
    frame.body_case = (Wire__Frame__BodyCase)field->id;
    memcpy((char *)&frame + field->offset, &body, sizeof(const void *));
    link_send(link, &frame.base, payload);
}

void frame_send_buffer(struct link *link, struct round_id round_id, const ProtobufCMessage *body,
                       struct counted_buffer *buffer, size_t bytes)
{
    struct iovec part = {buffer->bytes, bytes};
    frame_send(link, round_id, body, &(struct payload){&part, 1, bytes, &buffer->refcount});
    refcount_release(&buffer->refcount);
}

void status_set_unexpected(struct status *status, const Wire__Frame *frame, const char *when)
{
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field(&wire__frame__descriptor, frame->body_case);
    status_set(status, CODE_INVALID,
               "an unexpected '%s' frame arrived %s; the sender must follow training.proto, as "
               "libstepwell does",
               field ? field->name : "empty", when);
}

bool protocol_check(uint32_t version, struct status *status)
{
    if (version == PROTOCOL_VERSION)
        return true;
    return fail(status, CODE_INVALID,
                "protocol version %u was asked for, but the lead (Stepwell %s) speaks version %u; "
                "use the same release everywhere",
                version, STEPWELL_VERSION, PROTOCOL_VERSION);
}

bool rank_check(uint32_t rank, uint32_t world_size, uint32_t min_trainers, struct status *status)
{
    if (world_size > MAX_TRAINERS)
        return fail(status, CODE_INVALID, "a world size of %u is over the limit of %u trainers",
                    world_size, MAX_TRAINERS);
    if (min_trainers > world_size)
        return fail(status, CODE_INVALID, "min_trainers is %u; make it at most the world size, %u",
                    min_trainers, world_size);
    if (rank >= world_size)
        return fail(status, CODE_INVALID,
                    "rank %u is out of range for a world size of %u; ranks count from 0", rank,
                    world_size);
    return true;
}

bool norm_type_check(double norm_type, struct status *status)
{
    if (norm_type == 1 || norm_type == 2 || norm_type == INFINITY)
        return true;
    return fail(status, CODE_UNSUPPORTED,
                "norm_type %g is not supported; use 1, 2 or infinity, or reduce the gradients and "
                "clip their mean yourself",
                norm_type);
}

bool decision_check_final(const Wire__Frame *frame, struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    bool applies = decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY;
    bool skips = decision->verdict == WIRE__DECISION__VERDICT__VERDICT_SKIP;
    if ((applies && goal_traits(decision->goal)->is_applied) ||
        (skips && decision->goal == WIRE__GOAL__GOAL_STEP))
        return true;
    return fail_unexpected(status, frame, "with an unknown verdict or goal");
}

void decision_explain_skip(const Wire__Decision *decision, char *text, size_t size)
{
    text[0] = '\0';
    if (decision->n_nonfinite_ranks == 0) {
        text_append(text, size, "the gradients' sum is not finite, or is over 3e35");
        return;
    }
    text_append_list(text, size, "rank", decision->nonfinite_ranks, decision->n_nonfinite_ranks);
    text_append(text, size, " sent a gradient that is not finite, or is over 3e35");
}

Wire__Error error_from_status(const struct status *status)
{
    Wire__Error error = WIRE__ERROR__INIT;
    error.code = status->code;
    error.message = status->message;
    return error;
}

void status_from_error(struct status *status, const Wire__Error *error)
{
    bool known = error->code > CODE_OK && error->code <= CODE_DATA_LOSS;
    status_set(status, known ? (enum code)error->code : CODE_INTERNAL, "%s", error->message);
}
