/* The names of things in a storage: <job>/<id>-<writer>/<file>. See docs/checkpoint-format.md. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MANIFEST_FILE "manifest.json"
#define INDEX_FILE "tensors.jsonl"
#define EXTRA_FILE "extra.bin"
#define FINISHED_FILE "finished"  /* empty: it says that the manifest has been written */
#define PARTIAL_SUFFIX ".partial" /* of a file in a folder, until it is whole */

#define MAX_CHECKPOINT_ID (UINT64_C(1) << 53)

/* One component of a path, or a job's name. */
struct label {
    char text[256];
};

/* Relative to the storage, and made only of labels from here. "" is the storage itself. */
struct path {
    char text[400];
};

/* As CheckpointName, in training.proto. */
struct checkpoint_name {
    uint64_t id;
    uint64_t writer;
};

static inline bool names_equal(struct checkpoint_name a, struct checkpoint_name b)
{
    return a.id == b.id && a.writer == b.writer;
}

struct label layout_job_folder(const char *job);

/* False if no job has this folder. A name too long to be spelt out comes back shortened. */
bool layout_parse_job(const char *folder, struct label *job);

struct path layout_checkpoint(const char *job_folder, struct checkpoint_name name);
struct path layout_join(const char *folder, const char *name);
struct label layout_shard_file(uint32_t shard);
struct label layout_marker(uint64_t retired_id);

/* The empty file by which a save of this step claims its checkpoint's id. */
struct label layout_claim(uint64_t step);

/* The file at the top of a storage by which shards know that they have the same one. */
struct label layout_storage_mark(uint64_t storage_id);

/* Each is 0, or has an id of 0, if the name is not of that kind. */
struct checkpoint_name layout_parse_checkpoint(const char *name);
uint64_t layout_parse_marker(const char *name);
uint64_t layout_parse_storage_mark(const char *name);

/* False if the name is not a claim's. */
bool layout_parse_claim(const char *name, uint64_t *step);

/* Whether Stepwell gives this name to a file in a checkpoint's folder. */
bool layout_is_ours(const char *name);

/* Whether the name is that of a file whose write has not finished. */
bool layout_is_partial(const char *name);
