/* An archive in a temporary folder, a sample state, and errands run to their end. */
#pragma once

#include "common/model/lineage.h"
#include "common/model/record.h"
#include "common/model/span_iter.h"
#include "storage/storage_service.h"
#include "tests/check.h"

#define KIND(name) WIRE__STORAGE_REQUEST__KIND__KIND_##name
#define WRITER "-0000000000000001" /* as the first writer's folders end */
#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, rig_set_up, rig_tear_down)

enum {
    RIG_MAX_ANSWERS = 32,
    SAMPLE_TENSORS = 7,
};

/* Every element is a function of its place and of `record.step`. */
struct sample {
    struct model model;
    Wire__Record record;
    struct lineage lineage;
    uint64_t steps[SAMPLE_TENSORS];
    uint8_t arrays[SAMPLE_TENSORS];
};

struct rig {
    char folder[64]; /* also the current one; the storage is "storage" in it */
    struct storage_service *service;
    struct sample sample;
    char log[8192];
    /* Of the last errand. */
    struct status status;
    struct message *answers[RIG_MAX_ANSWERS];
    size_t answer_count;
};

int rig_set_up(void **state);
int rig_tear_down(void **state);

/* Opens the archive anew. */
void rig_open(struct rig *rig, const char *storage);
void rig_keep(struct rig *rig, int experiment_best, int trial_best, int trial_latest);

/* `elements` is the size of its largest tensor. */
void sample_make(struct sample *sample, uint64_t elements, uint32_t shards);
void sample_deal(struct sample *sample, uint32_t shards);

/* Its writer is the first. The rig's own errands have the sample's. */
Wire__StorageRequest order_of(Wire__StorageRequest__Kind kind, const char *job, uint64_t id);
struct link *rig_start(struct rig *rig, const Wire__StorageRequest *order);
void rig_poll(struct rig *rig);
void rig_settle(struct rig *rig);

/* Collects the answers and closes the link. */
enum code rig_finish(struct rig *rig, struct link *link);
enum code rig_run(struct rig *rig, Wire__StorageRequest__Kind kind, const char *job, uint64_t id);
const Wire__Checkpoint *rig_checkpoint(const struct rig *rig, size_t index);

/* Sends up to `most` of the sample's elements, as the next Span of the walk. */
void rig_send_span(struct rig *rig, struct link *link, struct span_iter *iter, uint64_t most);
struct link *rig_start_write(struct rig *rig, const char *job, uint64_t id, uint32_t shard,
                             struct span_iter *iter);
enum code rig_write(struct rig *rig, const char *job, uint64_t id, uint32_t shard);
enum code rig_write_and_commit(struct rig *rig, const char *job, uint64_t id);

/* Returns the id that BEGIN claims. */
uint64_t rig_begin(struct rig *rig, const char *job, uint64_t after);

/* Makes the sample a new run's, or has it go on from a checkpoint under a new writer. */
void rig_start_history(struct rig *rig);
void rig_resume(struct rig *rig, const char *job, uint64_t id);

bool rig_probe(struct rig *rig, uint64_t *storage_id);

/* Saves the sample, which must succeed, and returns the id. */
uint64_t rig_save(struct rig *rig, const char *job);

/* Reads a shard's part by the sample's map, and compares each span that comes. */
enum code rig_read(struct rig *rig, const char *job, uint64_t id, uint32_t shard);

/* What LIST gives, such as "a:1 a:2r b:1!", where r is retired and ! is damaged. */
const char *rig_list(struct rig *rig, const char *job);

void file_write(const char *path, const char *text);
char *file_read(const char *path);
void file_replace(const char *path, const char *old, const char *new);
void file_flip(const char *path, long offset); /* from the end, if negative */
bool file_exists(const char *path);
