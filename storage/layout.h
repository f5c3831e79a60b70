/* The names of the folders and files in a storage: <job>/<id>-<writer>/<file>. They are part of the
 * format; see docs/checkpoint-format.md. Names are returned by value, so nothing needs freeing. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MANIFEST_FILE "manifest.json"
#define INDEX_FILE "tensors.jsonl"
#define EXTRA_FILE "extra.bin"
#define FINISHED_FILE "finished"  /* an empty marker: the manifest has been written */
#define PARTIAL_SUFFIX ".partial" /* a file in a file system has this until it is whole */

#define MAX_CHECKPOINT_ID (UINT64_C(1) << 53)

/* One component of a path, or a job's name. */
struct label {
    char text[256];
};

/* A path from the top of the storage, made only of names from this file. "" is the top itself. */
struct path {
    char text[400];
};

/* The name of a checkpoint's folder, as CheckpointName in training.proto. The writer is 0 in format
 * version 1. */
struct checkpoint_name {
    uint64_t id;
    uint64_t writer;
};

static inline bool checkpoint_names_equal(struct checkpoint_name a, struct checkpoint_name b)
{
    return a.id == b.id && a.writer == b.writer;
}

struct path layout_join(const char *folder, const char *name);

/* ---- At the top of the storage */

/* Returns the job's name, escaped so that it is safe as a folder's name in every kind of store. */
struct label layout_job_folder(const char *job);

/* Recovers a job's name from its folder's, or returns false if no job would have that folder. A
 * name that was too long to be spelt out comes back shortened. */
bool layout_parse_job(const char *folder, struct label *job);

/* Returns the name of the storage mark: the file by which shards know that they share a storage. */
struct label layout_storage_mark(uint64_t storage_id);

/* Returns the id in a storage mark's name, or 0 for any other name. */
uint64_t layout_parse_storage_mark(const char *name);

/* ---- In a job's folder */

struct path layout_checkpoint(const char *job_folder, struct checkpoint_name name);

/* Parses the name of a checkpoint's folder. The id is 0 for any other name. */
struct checkpoint_name layout_parse_checkpoint(const char *name);

/* Returns the name of the retired marker: the empty file which says that the job's checkpoints up
 * to this id are retired. */
struct label layout_retired_marker(uint64_t retired_id);

/* Returns the id in a retired marker's name, or 0 for any other name. */
uint64_t layout_parse_retired_marker(const char *name);

/* ---- In a checkpoint's folder */

struct label layout_shard_file(uint32_t shard);

/* Returns the name of the claim: the empty file by which a save of this step takes its id. */
struct label layout_claim(uint64_t step);

/* Parses a claim's name, or returns false for any other name. */
bool layout_parse_claim(const char *name, uint64_t *step);

/* Returns whether Stepwell gives this name to a file, whole or partial. It deletes no other. */
bool layout_is_ours(const char *name);

/* Returns whether the name is that of a file whose write has not finished. */
bool layout_is_partial(const char *name);
