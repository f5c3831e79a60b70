/* Prints and parses a checkpoint's manifest (manifest.json) and its index (tensors.jsonl).
 *
 * The manifest is small, and is all that listings and retention read. The index describes the
 * tensors, and can be large. In version 1 the manifest held both. See docs/checkpoint-format.md. */
#pragma once

#include "common/model/record.h"

#define MANIFEST_FORMAT "stepwell-checkpoint"

enum {
    MANIFEST_VERSION = 2,
    MAX_MANIFEST_BYTES = 256 << 20, /* for the index too */
};

/* What the manifest says of another file, by which a reader checks that file. */
struct file_check {
    uint64_t bytes; /* 0 if there is no such file */
    uint64_t checksum;
};

struct manifest {
    uint32_t version;
    uint64_t id;
    const char *time;
    const char *process;
    const char *rule; /* once parsed: the name of the rule of each tensor that names none */
    bool nonfinite;
    /* The record always has a map and a lineage. It has no tensors, and its map has no runs, until
     * the index is parsed. The bytes of its progress's `extra` come from a file of their own. */
    Wire__Record *record;
    /* One for each shard. The manifest holds a receipt's first checksum, which is of the file's
     * header, and the index holds the rest, which are of its entries. */
    Wire__Receipt **receipts;
    struct file_check index;
    struct file_check extra;

    struct message *memory; /* the arena that a parsed manifest points into */
};

/* These return a file's text, which the caller frees. The index comes first, since the manifest
 * needs its size and checksum in `manifest->index`. */
char *index_print(const struct manifest *manifest, size_t *bytes, struct status *status);
char *manifest_print(const struct manifest *manifest, size_t *bytes, struct status *status);

/* Parses a manifest of any version up to MANIFEST_VERSION. It fails with CODE_UNSUPPORTED for what
 * a later release wrote, and with CODE_DATA_LOSS for damage. The message is worded to follow the
 * file's name. The manifest needs freeing even after a failure. */
bool manifest_parse(struct manifest *manifest, const char *text, size_t bytes,
                    struct status *status);

/* Adds an index to the parsed manifest that names it. It fails as manifest_parse() does. */
bool index_parse(struct manifest *manifest, const char *text, size_t bytes, struct status *status);

/* Frees a parsed manifest and zeroes it, so that freeing it again is harmless. */
void manifest_free(struct manifest *manifest);

/* Checks that each shard's receipt fits the entries that the record gives that shard. The record
 * must have been checked. */
bool manifest_check_receipts(const struct manifest *manifest, struct status *status);

/* Computes the checksum of a JSON document in a canonical form, so that it does not depend on the
 * spacing or on the order of keys. */
struct json_t;
bool manifest_checksum(const struct json_t *json, uint64_t *checksum, struct status *status);
