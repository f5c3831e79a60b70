/* Writes the header of a safetensors file. The tensors' bytes follow it, with no gaps, in the order
 * in which they were added. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "common/base/dtype.h"
#include "common/base/status.h"

/* It must not move between begin and end. Once ended, its owner frees `bytes`. */
struct safetensors_header {
    char *bytes; /* the start of the file: a length, then JSON padded to a multiple of 8 */
    size_t size;
    uint64_t data_bytes;

    FILE *stream;
    struct status status; /* the first failure */
};

/* `metadata` holds keys and values in turn, then NULL. */
void safetensors_begin(struct safetensors_header *header, const char *const *metadata);

/* Names are UTF-8, and must differ. */
void safetensors_add(struct safetensors_header *header, const char *name, enum dtype dtype,
                     const uint64_t *shape, size_t dimensions);

/* Reports any failure since the beginning, and then leaves nothing to free. */
bool safetensors_end(struct safetensors_header *header, struct status *status);
