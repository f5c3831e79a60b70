#include "client/porter.h"

#include <stdlib.h>

#include "common/system.h"

enum {
    LEAST_WAIT_MS = 1
};

struct offer {
    size_t tensor;
    const void *elements;
};

struct porter {
    struct trainer *trainer;
    struct rpc *rpc;
    pthread_t thread;
    bool resumed; /* the caller's own note */

    pthread_mutex_t lock; /* of the rest; never held over work or a wait for the network */
    pthread_cond_t changed;
    bool stopping;
    bool wanted;  /* there may be work, and it is the porter's turn */
    bool working; /* the thread is using the trainer */
    size_t offer_count;
    size_t offer_room;
    struct offer offers[];
};

/* Hands on the offers, and says whether to go on. */
static bool look_in(struct porter *porter)
{
    for (size_t i = 0; i < porter->offer_count; i++)
        trainer_offer(porter->trainer, porter->offers[i].tensor, porter->offers[i].elements,
                      system_now_ms());
    porter->offer_count = 0;
    return trainer_has_quiet_work(porter->trainer);
}

/* An offer does not wake it, as it looks in whenever a bucket has waited for long enough. */
static void work(struct porter *porter)
{
    bool active = trainer_poll_quietly(porter->trainer, system_now_ms());
    uint64_t wait_ms = trainer_fusion_wait_ms(porter->trainer);
    rpc_wait(porter->rpc, active ? 0 : wait_ms < LEAST_WAIT_MS ? LEAST_WAIT_MS : wait_ms);
}

static void *run(void *context)
{
    struct porter *porter = context;
    pthread_mutex_lock(&porter->lock);
    while (!porter->stopping) {
        porter->working = porter->wanted = porter->wanted && look_in(porter);
        if (porter->working) {
            pthread_mutex_unlock(&porter->lock);
            work(porter);
            pthread_mutex_lock(&porter->lock);
        } else {
            pthread_cond_broadcast(&porter->changed);
            pthread_cond_wait(&porter->changed, &porter->lock);
        }
    }
    pthread_mutex_unlock(&porter->lock);
    return NULL;
}

static void destroy(struct porter *porter)
{
    pthread_cond_destroy(&porter->changed);
    pthread_mutex_destroy(&porter->lock);
    free(porter);
}

struct porter *porter_start(struct trainer *trainer, size_t tensors, struct rpc *rpc,
                            struct status *status)
{
    struct porter *porter = malloc(sizeof *porter + tensors * sizeof *porter->offers);
    if (!porter) {
        status_set_memory(status);
        return NULL;
    }
    *porter = (struct porter){trainer, rpc, .offer_room = tensors};
    pthread_mutex_init(&porter->lock, NULL);
    pthread_cond_init(&porter->changed, NULL);
    if (system_start_thread(&porter->thread, run, porter, status))
        return porter;
    destroy(porter);
    return NULL;
}

void porter_stop(struct porter *porter)
{
    if (!porter)
        return;
    porter_pause(porter);
    pthread_mutex_lock(&porter->lock);
    porter->stopping = true;
    pthread_cond_broadcast(&porter->changed);
    pthread_mutex_unlock(&porter->lock);
    pthread_join(porter->thread, NULL);
    destroy(porter);
}

static void resume_with(struct porter *porter, const struct offer *offer)
{
    pthread_mutex_lock(&porter->lock);
    if (offer && porter->offer_count < porter->offer_room)
        porter->offers[porter->offer_count++] = *offer;
    porter->resumed = porter->wanted = true;
    pthread_cond_broadcast(&porter->changed);
    pthread_mutex_unlock(&porter->lock);
}

void porter_resume(struct porter *porter)
{
    resume_with(porter, NULL);
}

void porter_offer(struct porter *porter, size_t tensor, const void *elements)
{
    resume_with(porter, &(struct offer){tensor, elements});
}

bool porter_pause(struct porter *porter)
{
    if (!porter || !porter->resumed)
        return false;
    pthread_mutex_lock(&porter->lock);
    porter->resumed = porter->wanted = false;
    porter->offer_count = 0;
    if (porter->working)
        rpc_wake(porter->rpc);
    while (porter->working)
        pthread_cond_wait(&porter->changed, &porter->lock);
    pthread_mutex_unlock(&porter->lock);
    return true;
}
