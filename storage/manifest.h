/* A checkpoint's manifest.json, to and from text. See docs/checkpoint-format.md. */
#pragma once

#include "kernels/record.h"

#define MANIFEST_FORMAT "stepwell-checkpoint"

enum {
    MANIFEST_VERSION = 1,
    MAX_MANIFEST_BYTES = 256 << 20,
};

struct manifest {
    uint64_t id;
    const char *time;
    Wire__Record *record;     /* with a map; the bytes of `extra` are in a file of their own */
    Wire__Receipt **receipts; /* by shard; the first checksum is the header's, then each entry's */
    uint64_t extra_bytes;
    uint64_t extra_checksum;

    /* What a parsed one points into. */
    struct json_t *json;
    struct message *memory;
};

/* The caller frees the text. */
char *manifest_print(const struct manifest *manifest, struct status *status);

/* Fails with CODE_UNSUPPORTED for a newer version and with CODE_DATA_LOSS for damage, in words that
 * follow the file's name. Even then the manifest needs freeing. */
bool manifest_parse(struct manifest *manifest, const char *text, size_t bytes,
                    struct status *status);
void manifest_free(struct manifest *manifest);

/* Whether each receipt fits what the checked record gives its shard. */
bool manifest_check_receipts(const struct manifest *manifest, struct status *status);

/* The checksum of the document's meaning, whatever its spacing and its order of keys. */
bool manifest_checksum(const struct json_t *json, uint64_t *checksum, struct status *status);
