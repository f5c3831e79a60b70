/* The header is printed as it grows, since a JSON tree of a million entries would take ten times as
 * much memory. */
#include "storage/safetensors.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <jansson.h>

#define METADATA_KEY "__metadata__"

enum {
    LENGTH_BYTES = 8,
    MAX_HEADER_BYTES = 100000000, /* the most that the safetensors library opens */
};

/* Prints `before` as it is, and then `text` as a JSON string. */
static void print_string(struct safetensors_header *header, const char *before, const char *text)
{
    json_t *string = json_string(text);
    if (fputs(before, header->stream) < 0 || json_dumpf(string, header->stream, JSON_ENCODE_ANY))
        status_set_memory(&header->status);
    json_decref(string);
}

void safetensors_begin(struct safetensors_header *header, const char *const *metadata)
{
    *header = (struct safetensors_header){0};
    header->stream = open_memstream(&header->bytes, &header->size);
    if (!header->stream) {
        status_set_memory(&header->status);
        return;
    }
    /* The spaces keep room for the length, which is known only at the end. */
    fprintf(header->stream, "%*s{\"" METADATA_KEY "\":{", LENGTH_BYTES, "");
    for (size_t i = 0; metadata[i]; i += 2) {
        print_string(header, i ? "," : "", metadata[i]);
        print_string(header, ":", metadata[i + 1]);
    }
    fputc('}', header->stream);
}

void safetensors_add(struct safetensors_header *header, const char *name, enum dtype dtype,
                     const uint64_t *shape, size_t dimensions)
{
    static const char *const types[DTYPE_COUNT] = {"",    "F32", "BF16", "F16", "F64", "I64",
                                                   "I32", "I16", "I8",   "U8",  "BOOL"};
    if (strcmp(name, METADATA_KEY) == 0)
        status_set(&header->status, CODE_INVALID,
                   "safetensors keeps the name '" METADATA_KEY "' for itself; rename that tensor");
    if (header->status.code)
        return;
    print_string(header, ",", name);
    fprintf(header->stream, ":{\"dtype\":\"%s\",\"shape\":[", types[dtype]);
    uint64_t bytes = dtype_bytes(dtype);
    for (size_t i = 0; i < dimensions; i++) {
        fprintf(header->stream, "%s%" PRIu64, i ? "," : "", shape[i]);
        bytes *= shape[i];
    }
    fprintf(header->stream, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", header->data_bytes,
            header->data_bytes + bytes);
    header->data_bytes += bytes;
    if (ftell(header->stream) >= MAX_HEADER_BYTES)
        status_set(&header->status, CODE_OUT_OF_RANGE,
                   "a safetensors header would pass that format's limit of 100 MB; spread the "
                   "tensors over more shards or jobs, or shorten their names");
}

bool safetensors_end(struct safetensors_header *header, struct status *status)
{
    if (header->stream) {
        int padding = (int)(7 - ftell(header->stream) % 8); /* to a multiple of 8, with the brace */
        fprintf(header->stream, "}%*s", padding, "");
        bool failed = ferror(header->stream);
        if (fclose(header->stream) != 0 || failed || !header->bytes)
            status_set_memory(&header->status);
        header->stream = NULL;
    }
    if (header->status.code) {
        free(header->bytes);
        header->bytes = NULL;
        *status = header->status;
        return false;
    }
    uint64_t length = htole64(header->size - LENGTH_BYTES);
    memcpy(header->bytes, &length, LENGTH_BYTES);
    return true;
}
