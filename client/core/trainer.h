/* A trainer's core: its side of joining and of each round.
 *
 * It does no I/O and has no thread. Its owner begins a call, then polls it with the time until it
 * is no longer busy. Polling renews its lease; at other times that is up to the owner. */
#pragma once

#include "client/core/collective.h"
#include "client/core/optimizer_spec.h"
#include "client/core/shard_channel.h"
#include "client/core/state_buffers.h"
#include "common/base/log.h"
#include "common/wire/methods.h"
#include "common/wire/timeline.h"

/* What these point to must outlive the trainer. */
struct trainer_setup {
    const char *job;
    const char *address; /* the lead's */
    const char *process;
    uint64_t token; /* as in Join */
    uint32_t rank;
    uint32_t world_size;
    uint32_t min_trainers;
    bool resume;
    bool anonymous; /* as in Join */
    uint64_t timeout_ms;
    struct wire_dtypes dtypes;
    const struct optimizer_spec *spec;
    struct device *device;
    struct log log;

    struct dialler dialler;
    fd_passing_function *pass_fd;

    /* With a collective, trainers of the same `place` make a team. A GPU with none has a reason. */
    struct collective *collective;
    const char *place;
    const char *nccl_reason;
};

/* The caller's memory, by tensor, as in stepwell_arrays. */
struct arrays {
    void *const *weights;
    const void *const *gradients;
    void *stream;
    const bool *selected; /* NULL for all */
    bool overflowed;
    bool *missing;
};

/* A store, as in Store. `dropped` is by tensor, and may be NULL. */
struct store_request {
    uint64_t digest;
    bool unanimous;
    const bool *dropped;
};

/* What the calls so far have found. */
struct outcome {
    uint64_t step_count;
    double norm;
    bool applied;
    bool declined;
    bool all_out;
    bool finite;          /* every member's gradient was, in the last reduce */
    uint32_t lowest_rank; /* of the members that worked in the last round with an outcome */
    struct status
        refusal; /* of the last call, if it failed and yet the trainer is still a member */
    uint32_t rank_count;
    uint32_t ranks[MAX_TRAINERS];
};

struct trainer;

/* Begins the first call: joining. */
struct trainer *trainer_join(const struct trainer_setup *setup, const struct arrays *arrays,
                             uint64_t now_ms, struct status *status);

/* Each begins a call on a trainer that is neither busy nor failed. One that is refused changes
 * nothing. */
bool trainer_clip(struct trainer *trainer, const struct arrays *arrays, double max_norm,
                  double norm_type, uint64_t now_ms, struct status *status);
bool trainer_step(struct trainer *trainer, const struct arrays *arrays, uint64_t now_ms,
                  struct status *status);
bool trainer_assign(struct trainer *trainer, const struct arrays *arrays, uint64_t now_ms,
                    struct status *status);
bool trainer_sit_out(struct trainer *trainer, const struct arrays *arrays, uint64_t now_ms,
                     struct status *status);
bool trainer_load(struct trainer *trainer, const struct arrays *arrays,
                  const struct state_buffers *state_buffers, uint64_t now_ms,
                  struct status *status);
/* `means` is as for stepwell_reduce_gradients(), and must last until the call is over. */
bool trainer_reduce(struct trainer *trainer, const struct arrays *arrays, void **means,
                    uint64_t now_ms, struct status *status);
/* The claim is copied, and its topic must not be 0. trainer_comparison() then has the answer. */
bool trainer_compare(struct trainer *trainer, const struct arrays *arrays,
                     const Wire__ComparedValue *claim, uint64_t now_ms, struct status *status);
/* Writes the selected weights into the job, with no other member. It may be declined. */
bool trainer_store(struct trainer *trainer, const struct arrays *arrays,
                   const struct store_request *request, uint64_t now_ms, struct status *status);

/* These three need no round. */

/* Has the coming step multiply the selected gradients by `factor`: from 0 to 1, or NaN to skip. */
bool trainer_scale(struct trainer *trainer, const struct arrays *arrays, double factor,
                   struct status *status);
void trainer_discard(struct trainer *trainer);
bool trainer_set_progress(struct trainer *trainer, const Wire__Progress *progress,
                          struct status *status);

/* The answer to its last comparison; NULL if there has been none since the last step. */
const Wire__Comparison *trainer_comparison(const struct trainer *trainer);

/* What it last set or was welcomed with; NULL if nothing. */
const Wire__Progress *trainer_progress(const struct trainer *trainer);

/* The same, only if this trainer set it after the last step. */
const Wire__Progress *trainer_fresh_progress(const struct trainer *trainer);

uint64_t trainer_epoch(const struct trainer *trainer);

/* What the lead last said that it was saving or loading. The text stays where it is. */
const char *trainer_activity(const struct trainer *trainer);

/* Checks that a device can reach a caller's tensor. NULL passes. */
bool tensor_check_pointer(const Wire__Tensor *tensor, struct device *device, const char *what,
                          const void *pointer, struct status *status);

/* As stepwell_share_weights(). The caller drops the backing, if there is one. */
struct shm *trainer_share_weights(struct trainer *trainer, void **weights);

/* Does a bounded amount of work. While it returns true, poll again without waiting. */
bool trainer_poll(struct trainer *trainer, uint64_t now_ms);

/* Between calls: a tensor's gradient, or a buffer's value, as the next step will probably find it.
 * The memory must last until that call begins, or until trainer_discard(). */
void trainer_offer(struct trainer *trainer, size_t tensor, const void *elements, uint64_t now_ms);

/* Whether offers before the next step would be of use. */
bool trainer_takes_offers(const struct trainer *trainer);

/* Whether a step in hand has been decided, and has written the weights of the tensors before
 * `count`. */
bool trainer_has_weights(const struct trainer *trainer, size_t count);

/* For a caller that comes back to a step, as its time away was no wait. */
void trainer_renew_deadline(struct trainer *trainer, uint64_t now_ms);

/* As trainer_poll(), while the caller is at its own work: it only moves offered gradients and
 * decided weights, and never logs. It should be polled at least as often as the wait says. */
bool trainer_poll_quietly(struct trainer *trainer, uint64_t now_ms);
bool trainer_has_quiet_work(const struct trainer *trainer);
uint64_t trainer_fusion_wait_ms(const struct trainer *trainer);

/* What renewing its lease takes. False until the lead has said. */
bool trainer_lease(const struct trainer *trainer, uint64_t *member, uint64_t *period_ms);

bool trainer_is_busy(const struct trainer *trainer);
struct trace_state trainer_trace(const struct trainer *trainer);
const struct outcome *trainer_outcome(const struct trainer *trainer);

/* NULL while it is a member; otherwise why it no longer is. */
const struct status *trainer_failure(const struct trainer *trainer);

/* Says goodbye, with a `failure` or NULL, unless it has ended already. With NULL, a step that has
 * been decided is collected first, so that the weights are whole. It is gone once the lead has
 * heard, and the network has let go of the caller's memory. It may be freed before that. */
void trainer_leave(struct trainer *trainer, const struct status *failure);
bool trainer_is_gone(const struct trainer *trainer);
void trainer_free(struct trainer *trainer);
