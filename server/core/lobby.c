#include "server/core/lobby.h"

#include <stdlib.h>

void lobby_add(struct lobby *lobby, struct link *link, int purpose)
{
    struct visitor *visitor = lobby->count < LOBBY_CAPACITY ? malloc(sizeof *visitor) : NULL;
    if (!visitor) {
        struct status status;
        status_set(&status, CODE_EXHAUSTED,
                   "there is no room for another new call beside the %zu waiting; try again",
                   lobby->count);
        link_close(link, &status);
        return;
    }
    struct visitor **end = &lobby->first;
    while (*end)
        end = &(*end)->next;
    *visitor = (struct visitor){.link = link, .purpose = purpose};
    *end = visitor;
    lobby->count++;
}

static void leave(struct lobby *lobby, struct visitor **place)
{
    struct visitor *visitor = *place;
    *place = visitor->next;
    lobby->count--;
    free(visitor);
}

static bool turn_away(struct visitor *visitor, uint64_t now_ms)
{
    struct status status;
    if (visitor->link->ended || link_drained(visitor->link))
        status_set(&status, CODE_INVALID, "the call ended with no request; send one");
    else if (now_ms < visitor->deadline_ms)
        return false;
    else if (visitor->link->waiting)
        status_set(&status, CODE_NOT_FOUND,
                   "the lead has announced no such member or ticket in %d s; ask the lead first",
                   LOBBY_PATIENCE_MS / 1000);
    else
        status_set(&status, CODE_DEADLINE, "the call sent nothing for %d s; send its request",
                   LOBBY_PATIENCE_MS / 1000);
    link_close(visitor->link, &status);
    return true;
}

bool lobby_poll(struct lobby *lobby, uint64_t now_ms,
                bool (*admit)(void *context, struct link *link, int purpose), void *context)
{
    size_t before = lobby->count;
    for (struct visitor **place = &lobby->first; *place;) {
        struct visitor *visitor = *place;
        struct link *link = visitor->link;
        if (!visitor->deadline_ms)
            visitor->deadline_ms = now_ms + LOBBY_PATIENCE_MS;
        if ((link->waiting && !link->ended && admit(context, link, visitor->purpose)) ||
            turn_away(visitor, now_ms))
            leave(lobby, place);
        else
            place = &visitor->next;
    }
    return lobby->count != before;
}

void lobby_clear(struct lobby *lobby, const struct status *status)
{
    while (lobby->first) {
        link_close(lobby->first->link, status);
        leave(lobby, &lobby->first);
    }
}
