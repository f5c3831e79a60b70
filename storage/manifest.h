/* A checkpoint's manifest.json and tensors.jsonl, to and from text. The manifest is small, and is
 * all that listings and retention read. The index, which describes the tensors, can be large. In
 * version 1 the manifest held both. See docs/checkpoint-format.md. */
#pragma once

#include "common/model/record.h"

#define MANIFEST_FORMAT "stepwell-checkpoint"

enum {
    MANIFEST_VERSION = 2,
    MAX_MANIFEST_BYTES = 256 << 20, /* for the index too */
};

struct file_check {
    uint64_t bytes; /* 0 if there is no such file */
    uint64_t checksum;
};

struct manifest {
    uint32_t version;
    uint64_t id;
    const char *time;
    const char *process;
    bool nonfinite;
    /* It has a map and a lineage. Until the index is parsed, it has no tensors and no runs. The
     * bytes of its progress's `extra` are in a file of their own. */
    Wire__Record *record;
    /* By shard. The first checksum is the header's, and the index has each entry's. */
    Wire__Receipt **receipts;
    struct file_check index;
    struct file_check extra;

    struct message *memory; /* what a parsed one points into */
};

/* The caller frees each text. The manifest's needs `index` to be set. */
char *index_print(const struct manifest *manifest, size_t *bytes, struct status *status);
char *manifest_print(const struct manifest *manifest, size_t *bytes, struct status *status);

/* Both fail with CODE_UNSUPPORTED for what a later release wrote and with CODE_DATA_LOSS for
 * damage, in words that follow the file's name. Even then the manifest needs freeing. The second is
 * for a parsed manifest that has an `index`. */
bool manifest_parse(struct manifest *manifest, const char *text, size_t bytes,
                    struct status *status);
bool index_parse(struct manifest *manifest, const char *text, size_t bytes, struct status *status);

void manifest_free(struct manifest *manifest);

/* Whether each receipt fits what the checked record gives its shard. */
bool manifest_check_receipts(const struct manifest *manifest, struct status *status);

/* The checksum of the document's meaning, whatever its spacing and its order of keys. */
struct json_t;
bool manifest_checksum(const struct json_t *json, uint64_t *checksum, struct status *status);
