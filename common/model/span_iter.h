/* Goes through a job's state in the one order in which it always travels: by tensor, then by array,
 * then by element. Sender and receiver each walk, so each knows what comes next. */
#pragma once

#include "common/model/model.h"
#include "common/wire/frame.h"

/* A set of arrays has a byte for each tensor, with these bits. */
enum {
    ARRAYS_WEIGHTS = 1,
    ARRAYS_MOMENTS = 0xfe,
};

/* Elements of one array that one shard owns. */
struct span {
    uint32_t tensor;
    uint32_t array; /* 0 for the weights, or 1 plus a moment's index */
    uint32_t shard;
    uint64_t first;
    uint64_t count;    /* to the end of the map's run, or of the range; 0 once the walk is over */
    uint64_t position; /* of `first` among the elements of the tensor that the shard owns */
};

/* Set the first group of fields, whose targets must outlive the walk, then call span_iter_start().
 */
struct span_iter {
    Wire__Tensor *const *tensors;
    size_t tensor_count;
    const uint8_t *arrays;
    const Wire__Map *map; /* checked; NULL is as if shard 0 owned everything */
    bool one_shard;       /* leave out all but `shard`; only then is `position` known */
    uint32_t shard;
    uint64_t first; /* the range within each array; a count of 0 means all */
    uint64_t count;

    struct span next;
    size_t tensor_run; /* the first of the tensor's */
    size_t run;
    uint64_t run_first;
    uint64_t run_position;
};

/* A walk, not yet started, over all of a checked record. */
struct span_iter iter_of(const Wire__Record *record);

void span_iter_start(struct span_iter *iter);

/* Passes over the first `count` elements of `next`. */
void span_iter_advance(struct span_iter *iter, uint64_t count);

static inline bool span_iter_is_over(const struct span_iter *iter)
{
    return iter->next.count == 0;
}

/* The type of `next`, if parameters and moments travel as `parameter_dtype`. */
static inline enum dtype span_iter_dtype(const struct span_iter *iter, enum dtype parameter_dtype)
{
    return tensor_dtype(iter->tensors[iter->next.tensor], parameter_dtype);
}

/* What is left, in bytes, with parameters and moments as float32. */
uint64_t span_iter_bytes(struct span_iter iter);

/* How many elements of `next` to put in one message. */
uint64_t span_iter_portion(const struct span_iter *iter);

/* Says where the start of `next` belongs. */
Wire__Span span_iter_span(const struct span_iter *iter);

/* Sends the payload as the start of `next`. The caller advances. */
void span_iter_send(const struct span_iter *iter, struct link *link, const struct payload *payload);

/* The same for a parcel's first `bytes`. It lets go of the parcel. */
void span_iter_send_buffer(const struct span_iter *iter, struct link *link,
                           struct counted_buffer *buffer, size_t bytes);

/* Checks that a peer's message is a Span with the start of `next` and no more than `next`. Returns
 * how many elements it has, or 0 on failure. The caller advances. */
uint64_t span_iter_check(const struct span_iter *iter, const struct message *message,
                         enum dtype parameter_dtype, struct status *status);
