#include "server/shared/accept_queue.h"

#include <stdlib.h>

void accept_queue_add(struct accept_queue *accept_queue, struct link *link, int purpose)
{
    struct accepted_link *accepted =
        accept_queue->count < ACCEPT_QUEUE_CAPACITY ? malloc(sizeof *accepted) : NULL;
    if (!accepted) {
        struct status status;
        status_set(&status, CODE_EXHAUSTED,
                   "there is no room for another new call beside the %zu waiting; try again",
                   accept_queue->count);
        link_close(link, &status);
        return;
    }
    struct accepted_link **end = &accept_queue->first;
    while (*end)
        end = &(*end)->next;
    *accepted = (struct accepted_link){.link = link, .purpose = purpose};
    *end = accepted;
    accept_queue->count++;
}

static void leave(struct accept_queue *accept_queue, struct accepted_link **place)
{
    struct accepted_link *accepted = *place;
    *place = accepted->next;
    accept_queue->count--;
    free(accepted);
}

static bool turn_away(struct accepted_link *accepted, uint64_t now_ms)
{
    struct status status;
    if (accepted->link->ended || link_drained(accepted->link))
        status_set(&status, CODE_INVALID, "the call ended with no request; send one");
    else if (now_ms < accepted->deadline_ms)
        return false;
    else if (accepted->link->waiting)
        status_set(&status, CODE_NOT_FOUND,
                   "the lead has announced no such member or ticket in %d s; ask the lead first",
                   ACCEPT_QUEUE_TIMEOUT_MS / 1000);
    else
        status_set(&status, CODE_DEADLINE, "the call sent nothing for %d s; send its request",
                   ACCEPT_QUEUE_TIMEOUT_MS / 1000);
    link_close(accepted->link, &status);
    return true;
}

bool accept_queue_poll(struct accept_queue *accept_queue, uint64_t now_ms,
                       bool (*admit)(void *context, struct link *link, int purpose), void *context)
{
    size_t before = accept_queue->count;
    for (struct accepted_link **place = &accept_queue->first; *place;) {
        struct accepted_link *accepted = *place;
        struct link *link = accepted->link;
        if (!accepted->deadline_ms)
            accepted->deadline_ms = now_ms + ACCEPT_QUEUE_TIMEOUT_MS;
        if ((link->waiting && !link->ended && admit(context, link, accepted->purpose)) ||
            turn_away(accepted, now_ms))
            leave(accept_queue, place);
        else
            place = &accepted->next;
    }
    return accept_queue->count != before;
}

void accept_queue_clear(struct accept_queue *accept_queue, const struct status *status)
{
    while (accept_queue->first) {
        link_close(accept_queue->first->link, status);
        leave(accept_queue, &accept_queue->first);
    }
}
