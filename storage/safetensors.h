/* Writes the header of a safetensors file. The tensors' bytes follow it, with no gaps, in the order
 * in which they were added. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "common/base/dtype.h"
#include "common/base/status.h"

/* A header must not move between safetensors_begin() and safetensors_end(). Once it has ended well,
 * its owner frees `bytes`. */
struct safetensors_header {
    char *bytes; /* the start of the file: a length, then JSON padded to a multiple of 8 */
    size_t size;
    uint64_t data_bytes; /* of all the tensors, which follow the header */

    FILE *stream;
    struct status status; /* the first failure */
};

/* Starts a header. `metadata` holds keys and values in turn, then NULL. */
void safetensors_begin(struct safetensors_header *header, const char *const *metadata);

/* Adds a tensor. Its name is UTF-8, and must differ from every other tensor's. */
void safetensors_add(struct safetensors_header *header, const char *name, enum dtype dtype,
                     const uint64_t *shape, size_t dimensions);

/* Completes the header. If anything has failed since it began, this reports that failure and leaves
 * nothing to free. */
bool safetensors_end(struct safetensors_header *header, struct status *status);
