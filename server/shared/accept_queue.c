#include "server/shared/accept_queue.h"

#include <stdlib.h>

void accept_queue_add(struct accept_queue *queue, struct link *link, int purpose)
{
    struct accepted_link *accepted = NULL;
    if (queue->count < ACCEPT_QUEUE_CAPACITY)
        accepted = malloc(sizeof *accepted);
    if (!accepted) {
        struct status status;
        status_set(&status, CODE_EXHAUSTED,
                   "there is no room for another new call beside the %zu waiting; try again",
                   queue->count);
        link_close(link, &status);
        return;
    }
    struct accepted_link **end = &queue->first;
    while (*end)
        end = &(*end)->next;
    *accepted = (struct accepted_link){.link = link, .purpose = purpose};
    *end = accepted;
    queue->count++;
}

/* Removes the entry that `*place` points to. Its link has been taken or closed. */
static void remove_entry(struct accept_queue *queue, struct accepted_link **place)
{
    struct accepted_link *accepted = *place;
    *place = accepted->next;
    queue->count--;
    free(accepted);
}

/* Returns whether it closed the link. */
static bool close_if_ended_or_late(struct accepted_link *accepted, uint64_t now_ms)
{
    struct status status;
    if (accepted->link->ended || link_at_eof(accepted->link))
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

bool accept_queue_poll(struct accept_queue *queue, uint64_t now_ms,
                       bool (*admit)(void *context, struct link *link, int purpose), void *context)
{
    size_t count_before = queue->count;
    for (struct accepted_link **place = &queue->first; *place;) {
        struct accepted_link *accepted = *place;
        struct link *link = accepted->link;
        if (!accepted->deadline_ms)
            accepted->deadline_ms = now_ms + ACCEPT_QUEUE_TIMEOUT_MS;
        bool admitted = false;
        if (link->waiting && !link->ended)
            admitted = admit(context, link, accepted->purpose);
        if (admitted || close_if_ended_or_late(accepted, now_ms))
            remove_entry(queue, place);
        else
            place = &accepted->next;
    }
    return queue->count != count_before;
}

void accept_queue_extend(struct accept_queue *queue, uint64_t ms)
{
    for (struct accepted_link *accepted = queue->first; accepted; accepted = accepted->next)
        if (accepted->deadline_ms)
            accepted->deadline_ms += ms;
}

void accept_queue_clear(struct accept_queue *queue, const struct status *status)
{
    while (queue->first) {
        link_close(queue->first->link, status);
        remove_entry(queue, &queue->first);
    }
}
