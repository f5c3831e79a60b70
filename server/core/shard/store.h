/* A store is one shard's part of one job's state: master weights, moments, and room for a sum, all
 * in the device's memory. */
#pragma once

#include "kernels/batch.h"
#include "server/core/plan.h"
#include "server/core/shard/budget.h"

enum {
    SCRATCH_BUCKETS = 4
};

/* A tensor's pieces on this shard lie end to end. */
struct slot {
    uint64_t offset; /* in bytes, among the masters and among the sums */
    uint64_t elements;
    float *moments[RULE_MAX_MOMENTS]; /* NULL until a step needs them */
};

struct store {
    struct loan loan; /* the masters are lent to the network; the store is its first holder */
    struct store *next;
    struct device *device;
    struct budget *budget;
    const struct rule *rule;
    struct model model;
    Wire__Map *map;
    uint32_t shard;
    struct share share;
    struct tallies tallies;
    struct slot *slots;  /* by tensor */
    uint64_t *positions; /* by piece: its first element within its slot */
    char *masters;
    char *sums;     /* NULL until a member pushes by gRPC, or a round reduces */
    float *scratch; /* NULL until a round bets */
    uint64_t master_bytes;
    struct slab *slabs;
    uint64_t bytes; /* of masters and moments */
};

struct store *store_new(const Wire__Create *create, uint32_t shard, struct device *device,
                        struct budget *budget, struct status *status);

/* On `device`, within the store's budget. It is mapped if the device can do that, and
 * `*backed_bytes` says how much of it is backed. */
void *store_allocate(const struct store *store, struct device *device, uint64_t bytes,
                     uint64_t *backed_bytes, struct status *status);

/* A large array takes seconds to back with memory, which other jobs must not wait for. So the
 * store's arrays are only mapped at first, and are backed a slice at a time before the shard casts
 * its vote. */
bool store_is_backed(const struct store *store);
bool store_back_slice(struct store *store, struct status *status);

/* While true, the network still refers to the masters and the store must not be freed. */
bool store_is_lent(const struct store *store);
void store_free(struct store *store);

bool store_reserve_sums(struct store *store, struct status *status);

/* Room to step a copy of SCRATCH_BUCKETS buckets: so many elements for each array. */
bool store_reserve_scratch(struct store *store, struct status *status);
struct operand store_scratch(const struct store *store, uint32_t array, uint64_t element);

/* Allocates any moments in the set that it lacks, as zeros, so that writing them cannot fail. */
bool store_reserve(struct store *store, const uint8_t *arrays, struct status *status);

struct operand store_master(const struct store *store, const struct piece *piece);
struct operand store_sum(const struct store *store, const struct piece *piece);
/* Its data is NULL if the tensor has no such moment. */
struct operand store_moment(const struct store *store, const struct piece *piece, uint32_t moment);

/* The start of the shard's elements of an array. Its data is NULL if there is no such array. */
struct operand store_array(const struct store *store, uint32_t tensor, uint32_t array);

/* A walk, not yet started, over the shard's share of a set of arrays. */
struct walk store_walk(const struct store *store, const uint8_t *arrays);
