/* Iterates over a job's state in the one order in which it always travels: by tensor, then by
 * array, then by element. The sender and the receiver each run an iterator, so both know which span
 * comes next.
 *
 * The map's runs divide an array that is as long as its tensor. A shorter one belongs whole to the
 * shard of the tensor's first run. */
#pragma once

#include "common/model/tensor_rules.h"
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
    uint64_t count;    /* to the end of the map's run, or of the range; 0 after the last span */
    uint64_t position; /* of `first` among the elements of the tensor that the shard owns */
};

/* The caller sets the first group of fields, and then calls span_iter_start(). Whatever they point
 * to must outlive the iterator. */
struct span_iter {
    Wire__Tensor *const *tensors;
    size_t tensor_count;
    const uint8_t *arrays; /* the set of arrays to visit */
    const uint8_t *rules;  /* checked; NULL is as if every moment were as long as its tensor */
    const Wire__Map *map;  /* checked; NULL is as if shard 0 owned everything */
    bool one_shard;        /* leave out all but `shard`; only then is `position` known */
    uint32_t shard;
    uint64_t first; /* the range within each array; a count of 0 means all */
    uint64_t count;
    uint32_t first_tensor; /* the number by which a Span calls the first of `tensors` */

    struct span next;
    size_t tensor_run;     /* the index in the map of the tensor's first run */
    size_t run;            /* the index of the next run to look at */
    uint64_t run_first;    /* the element at which that run starts */
    uint64_t run_position; /* the same, among the elements that the shard owns */
};

/* Returns an iterator, not yet started, over all the arrays of a checked record. */
struct span_iter span_iter_from_record(const Wire__Record *record);

void span_iter_start(struct span_iter *iter);

/* Passes over the first `count` elements of `next`. */
void span_iter_advance(struct span_iter *iter, uint64_t count);

/* Returns the length of the array that `next` is of. */
uint64_t span_iter_array_elements(const struct span_iter *iter);

static inline bool span_iter_is_over(const struct span_iter *iter)
{
    return iter->next.count == 0;
}

/* Returns the type of `next`, given that parameters and moments travel as `parameter_dtype`. */
static inline enum dtype span_iter_dtype(const struct span_iter *iter, enum dtype parameter_dtype)
{
    return tensor_dtype(iter->tensors[iter->next.tensor], parameter_dtype);
}

/* Returns how many bytes are left, with parameters and moments as float32. */
uint64_t span_iter_bytes(struct span_iter iter);

/* Returns how many elements of `next` to put in one message. */
uint64_t span_iter_message_elements(const struct span_iter *iter);

/* Returns the Span message for a payload that starts at `next`. */
Wire__Span span_iter_to_wire(const struct span_iter *iter);

/* Sends a Span whose payload holds the first elements of `next`. The caller advances the
 * iterator. */
void span_iter_send(const struct span_iter *iter, struct link *link, const struct payload *payload);

/* As span_iter_send(), for the first `bytes` of a buffer. It releases the caller's reference to the
 * buffer. */
void span_iter_send_buffer(const struct span_iter *iter, struct link *link,
                           struct counted_buffer *buffer, size_t bytes);

/* Checks that a peer's message is a Span that starts at `next` and does not go past its end.
 * Returns how many elements the message has, or 0 on failure. The caller advances the iterator. */
uint64_t span_iter_check(const struct span_iter *iter, const struct message *message,
                         enum dtype parameter_dtype, struct status *status);
