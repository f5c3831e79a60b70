/* The fixture of the storage tests: a storage service over a temporary folder, a sample state to
 * save, and helpers that run storage requests to their end as a lead or a shard would. */
#pragma once

#include "common/model/lineage.h"
#include "common/model/record.h"
#include "common/model/span_iter.h"
#include "storage/storage_service.h"
#include "tests/check.h"

#define KIND(name) WIRE__STORAGE_REQUEST__KIND__KIND_##name
#define WRITER "-0000000000000001" /* how the names of the first writer's folders end */
#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, rig_set_up, rig_tear_down)

enum {
    RIG_MAX_ANSWERS = 32,
    SAMPLE_TENSORS = 7,
};

/* A job's state with tensors of awkward names, types and sizes. Its elements are not held: each is
 * a function of its position and of `record.step`. */
struct sample_state {
    struct model model;
    Wire__Record record;
    struct lineage lineage;
    uint64_t steps[SAMPLE_TENSORS];
    uint8_t arrays[SAMPLE_TENSORS];
    uint8_t rules[SAMPLE_TENSORS];
    float scalars[SAMPLE_TENSORS * RULE_MAX_SCALARS];
};

struct storage_rig {
    char folder[64]; /* also the working directory; the storage is its subfolder "storage" */
    struct storage_service *service;
    struct sample_state sample;
    char log[8192];
    /* How the last request ended, and what it answered. */
    struct status status;
    struct message *answers[RIG_MAX_ANSWERS];
    size_t answer_count;
};

int rig_set_up(void **state);
int rig_tear_down(void **state);

/* Replaces the service with one for `storage`, which is a value of --checkpoint-storage. */
void rig_open(struct storage_rig *rig, const char *storage);

/* Replaces the service with one that has these retention counts, over the usual folder. */
void rig_set_retention(struct storage_rig *rig, int experiment_best, int trial_best,
                       int trial_latest);

/* ---- The sample */

/* Makes the sample afresh. `elements` is the size of its largest tensor. */
void sample_make(struct sample_state *sample, uint64_t elements, uint32_t shards);

/* Gives the sample a map for this many shards, or no map for 0. */
void sample_set_shards(struct sample_state *sample, uint32_t shards);

/* Gives the sample's matrices adafactor, and its scalar asgd. The rest keep adamw. */
void sample_mix_rules(struct sample_state *sample);

/* Returns a data cursor for a record. Some of its numbers are too large for a JSON number. */
Wire__DataCursor *sample_cursor(void);

uint8_t number_of_rule(const char *name);

/* Makes the sample the state of a new, unrelated run. */
void rig_start_history(struct storage_rig *rig);

/* Makes the sample go on from a checkpoint, under a new writer. An id of 0 means the latest. */
void rig_resume(struct storage_rig *rig, const char *job, uint64_t id);

/* ---- Requests, step by step */

/* Returns a request from the first writer. The helpers below use the sample's writer instead. */
Wire__StorageRequest make_request(Wire__StorageRequest__Kind kind, const char *job, uint64_t id);

struct link *rig_start(struct storage_rig *rig, const Wire__StorageRequest *request);

/* Starts a WRITE of one shard of the sample, and sets `*iter` to the first span to send. */
struct link *rig_start_write(struct storage_rig *rig, const char *job, uint64_t id, uint32_t shard,
                             struct span_iter *iter);

/* Sends up to `max_elements` of the iterator's next span, and advances the iterator. */
void rig_send_span(struct storage_rig *rig, struct link *link, struct span_iter *iter,
                   uint64_t max_elements);

void rig_poll(struct storage_rig *rig);
void rig_poll_until_idle(struct storage_rig *rig);

/* Waits for a request to end, collects its answers, and closes its link. */
enum code rig_finish(struct storage_rig *rig, struct link *link);

/* Returns one of the last request's answers, which must be a Checkpoint. */
const Wire__Checkpoint *rig_checkpoint(const struct storage_rig *rig, size_t index);

/* ---- Whole requests */

enum code rig_run(struct storage_rig *rig, Wire__StorageRequest__Kind kind, const char *job,
                  uint64_t id);
bool rig_probe(struct storage_rig *rig, uint64_t *storage_id);

/* Runs a BEGIN, which must succeed, and returns the id that it claimed. That is above `after`. */
uint64_t rig_begin(struct storage_rig *rig, const char *job, uint64_t after);

enum code rig_write(struct storage_rig *rig, const char *job, uint64_t id, uint32_t shard);
enum code rig_write_and_commit(struct storage_rig *rig, const char *job, uint64_t id);

/* Saves the sample, which must succeed, and returns the checkpoint's id. */
uint64_t rig_save(struct storage_rig *rig, const char *job);

/* Reads what a shard owns under the sample's map, and compares each span with the sample. */
enum code rig_read(struct storage_rig *rig, const char *job, uint64_t id, uint32_t shard);

/* Returns the answers to a LIST as text, such as "a:1 a:2r b:1!". Each is a job and an id, with r
 * if the checkpoint is retired and ! if it is damaged. The next call overwrites the text. */
const char *rig_list(struct storage_rig *rig, const char *job);

/* ---- Files */

void file_write(const char *path, const char *text);

/* Returns the file's text, which the caller frees. */
char *file_read(const char *path);

/* Replaces the first occurrence of `old`, which the file must have. */
void file_replace(const char *path, const char *old, const char *new);

/* Flips one bit of a byte. A negative offset counts from the end. */
void file_flip_bit(const char *path, long offset);

bool file_exists(const char *path);
