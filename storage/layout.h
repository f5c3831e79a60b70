/* The names of things in a storage: <job>/<id>/<file>. See docs/checkpoint-format.md. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MANIFEST_FILE "manifest.json"
#define EXTRA_FILE "extra.bin"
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

struct label layout_job_folder(const char *job);

/* False if no job has this folder. A name too long to be spelt out comes back shortened. */
bool layout_parse_job(const char *folder, struct label *job);

struct path layout_checkpoint(const char *job_folder, uint64_t id);
struct path layout_join(const char *folder, const char *name);
struct label layout_shard_file(uint32_t shard);
struct label layout_marker(uint64_t retired_id);

/* Each is 0 if the name is not of that kind. */
uint64_t layout_parse_id(const char *name);
uint64_t layout_parse_marker(const char *name);

/* Whether Stepwell gives this name to a file in a checkpoint's folder. */
bool layout_is_ours(const char *name);
