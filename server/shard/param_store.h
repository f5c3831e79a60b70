/* A store is one shard's part of one job's state: master weights, moments, and room for a sum, all
 * in the device's memory. */
#pragma once

#include "common/model/payload_io.h"
#include "server/shard/budget.h"
#include "server/shared/plan.h"

enum {
    SCRATCH_BUCKETS = 4
};

/* A tensor's pieces on this shard lie end to end. */
struct slot {
    uint64_t offset; /* in bytes, among the masters and among the sums */
    uint64_t elements;
    float *moments[RULE_MAX_MOMENTS]; /* NULL until a step needs them */
};

struct param_store {
    struct refcount
        refcount; /* the masters are lent to the network; the store is its first holder */
    struct param_store *next;
    struct device *device;
    struct budget *budget;
    const struct rule *rule;
    struct model model;
    Wire__Map *map;
    uint32_t shard;
    struct shard_layout layout;
    struct tensor_counters counters;
    struct slot *slots;  /* by tensor */
    uint64_t *positions; /* by piece: its first element within its slot */
    char *masters;
    char *sums;     /* NULL until a member pushes by gRPC, or a round reduces */
    float *scratch; /* NULL until a round bets */
    uint64_t master_bytes;
    struct slab *slabs;
    uint64_t bytes; /* of masters and moments */
};

struct param_store *param_store_new(const Wire__Create *create, uint32_t shard,
                                    struct device *device, struct budget *budget,
                                    struct status *status);

/* On `device`, within the store's budget. It is mapped if the device can do that, and
 * `*backed_bytes` says how much of it is backed. */
void *param_store_allocate(const struct param_store *params, struct device *device, uint64_t bytes,
                           uint64_t *backed_bytes, struct status *status);

/* A large array takes seconds to back with memory, which other jobs must not wait for. So the
 * store's arrays are only mapped at first, and are backed a slice at a time before the shard casts
 * its vote. */
bool param_store_is_backed(const struct param_store *params);
bool param_store_back_slice(struct param_store *params, struct status *status);

/* While true, the network still refers to the masters and the store must not be freed. */
bool param_store_is_lent(const struct param_store *params);
void param_store_free(struct param_store *params);

bool param_store_reserve_sums(struct param_store *params, struct status *status);

/* Room to step a copy of SCRATCH_BUCKETS buckets: so many elements for each array. */
bool param_store_reserve_scratch(struct param_store *params, struct status *status);
struct operand param_store_scratch(const struct param_store *params, uint32_t array,
                                   uint64_t element);

/* Allocates any moments in the set that it lacks, as zeros, so that writing them cannot fail. */
bool param_store_reserve(struct param_store *params, const uint8_t *arrays, struct status *status);

struct operand param_store_master(const struct param_store *params,
                                  const struct tensor_range *range);
struct operand param_store_sum(const struct param_store *params, const struct tensor_range *range);
/* Its data is NULL if the tensor has no such moment. */
struct operand param_store_moment(const struct param_store *params,
                                  const struct tensor_range *range, uint32_t moment);

/* The start of the shard's elements of an array. Its data is NULL if there is no such array. */
struct operand param_store_array(const struct param_store *params, uint32_t tensor, uint32_t array);

/* A walk, not yet started, over the shard's share of a set of arrays. */
struct span_iter param_store_iter(const struct param_store *params, const uint8_t *arrays);
