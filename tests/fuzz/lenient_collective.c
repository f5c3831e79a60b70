#include "tests/fuzz/lenient_collective.h"

#include <string.h>

#include "tests/fuzz/fuzz.h"

static struct lenient_member {
    struct collective collective;
    uint8_t team;
    uint32_t size;
    uint32_t index;
    struct {
        const void *send; /* NULL unless the member is waiting */
        void *receive;
        uint64_t bytes;
        bool reduces;
    } call;
} members[LENIENT_MEMBERS];

static bool create_rendezvous(struct collective *collective, struct rendezvous *rendezvous,
                              struct status *status)
{
    (void)status;
    *rendezvous = (struct rendezvous){{(uint8_t)((struct lenient_member *)collective - members)}};
    return true;
}

static bool form(struct collective *collective, const struct rendezvous *rendezvous, uint32_t size,
                 uint32_t index, struct status *status)
{
    (void)status;
    ensure(index < size);
    *(struct lenient_member *)collective =
        (struct lenient_member){*collective, rendezvous->bytes[0], size, index, .call.send = NULL};
    return true;
}

static bool all_gather(struct collective *collective, const void *send, void *receive,
                       uint64_t bytes, void *stream, struct status *status)
{
    (void)stream, (void)status;
    struct lenient_member *member = (struct lenient_member *)collective;
    ensure(member->size > 0 && !member->call.send);
    member->call = (__typeof__(member->call)){send, receive, bytes, false};
    return true;
}

static bool reduce_scatter(struct collective *collective, const float *send, float *receive,
                           uint64_t count, void *stream, struct status *status)
{
    all_gather(collective, send, receive, count * sizeof *send, stream, status);
    ((struct lenient_member *)collective)->call.reduces = true;
    return true;
}

static void deliver(const struct lenient_member *to, const struct lenient_member *from)
{
    size_t bytes = to->call.bytes;
    float *sums = to->call.receive;
    const float *terms = (const void *)((const char *)from->call.send + to->index * bytes);
    if (!to->call.reduces) {
        memmove((char *)to->call.receive + from->index * bytes, from->call.send, bytes);
        return;
    }
    for (size_t i = 0; i < bytes / sizeof *sums; i++)
        sums[i] = (from->index ? sums[i] : 0) + terms[i];
}

static enum device_progress progress(struct collective *collective, struct status *status)
{
    (void)status;
    const struct lenient_member *self = (struct lenient_member *)collective;
    if (!self->call.send)
        return DEVICE_REACHED;
    struct lenient_member *team[LENIENT_MEMBERS] = {0};
    for (struct lenient_member *other = members; other < members + LENIENT_MEMBERS; other++)
        if (other->call.send && other->team == self->team && other->size == self->size &&
            other->call.bytes == self->call.bytes && other->call.reduces == self->call.reduces &&
            other->index < LENIENT_MEMBERS)
            team[other->index] = other;
    for (uint32_t i = 0; i < self->size; i++)
        if (i == LENIENT_MEMBERS || !team[i])
            return DEVICE_WORKING;
    for (uint32_t i = 0; i < self->size * self->size; i++)
        deliver(team[i / self->size], team[i % self->size]);
    for (uint32_t i = 0; i < self->size; i++)
        team[i]->call.send = NULL;
    return self->call.send ? DEVICE_WORKING : DEVICE_REACHED;
}

static void leave(struct collective *collective)
{
    *(struct lenient_member *)collective = (struct lenient_member){.collective = *collective};
}

struct collective *lenient_collective_open(size_t slot)
{
    static const struct collective_ops ops = {create_rendezvous, form,  reduce_scatter, all_gather,
                                              progress,          leave, leave};
    members[slot] = (struct lenient_member){.collective.ops = &ops};
    return &members[slot].collective;
}

bool lenient_collective_is_waiting(size_t slot)
{
    return members[slot].call.send != NULL;
}
