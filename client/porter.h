/* A porter is a thread that moves a trainer's gradients and weights while the caller computes.
 *
 * The two take turns: from porter_resume() or porter_offer() until porter_pause(), the trainer and
 * its rpc are the porter's. All of these functions are for the caller's thread. */
#pragma once

#include "client/core/trainer.h"

struct porter;

/* It starts paused. */
struct porter *porter_start(struct trainer *trainer, size_t tensors, struct rpc *rpc,
                            struct status *status);

/* NULL is allowed, here and in porter_pause(). */
void porter_stop(struct porter *porter);

void porter_resume(struct porter *porter);

/* Returns whether it had the trainer. Offers that it has not come to are dropped. */
bool porter_pause(struct porter *porter);

/* As trainer_offer(), without waiting for the porter. */
void porter_offer(struct porter *porter, size_t tensor, const void *elements);
