/* A porter is a thread that moves a trainer's gradients and weights while the caller computes.
 *
 * The two take turns: from progress_thread_resume() or progress_thread_offer() until
 * progress_thread_pause(), the trainer and its rpc are the porter's. All of these functions are for
 * the caller's thread. */
#pragma once

#include "client/core/trainer.h"
#include "common/grpc/rpc.h"

struct progress_thread;

/* It starts paused. */
struct progress_thread *progress_thread_start(struct trainer *trainer, size_t tensors,
                                              struct rpc *rpc, struct status *status);

/* NULL is allowed, here and in progress_thread_pause(). */
void progress_thread_stop(struct progress_thread *progress_thread);

void progress_thread_resume(struct progress_thread *progress_thread);

/* Returns whether it had the trainer. Offers that it has not come to are dropped. */
bool progress_thread_pause(struct progress_thread *progress_thread);

/* As trainer_offer(), without waiting for the porter. */
void progress_thread_offer(struct progress_thread *progress_thread, size_t tensor,
                           const void *elements);
