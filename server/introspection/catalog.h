/* The .proto files that were built into the server, and the names that they declare. */
#pragma once

#include "common/base/status.h"
#include "outline.pb-c.h"

enum {
    CATALOG_MAX_FILES = 32,
    CATALOG_MAX_SERVICES = 32,
    CATALOG_NAME_BYTES = 128,
};

struct catalog_file {
    ProtobufCBinaryData descriptor; /* a packed FileDescriptorProto */
    Outline__File *outline;
};

struct catalog {
    Outline__Set *set; /* owns the descriptors */
    size_t file_count;
    struct catalog_file files[CATALOG_MAX_FILES];
    size_t service_count;
    char services[CATALOG_MAX_SERVICES][CATALOG_NAME_BYTES]; /* such as "stepwell.v1.State" */
};

/* `catalog` must be zeroed. Unload it even if this fails. */
bool catalog_open(struct catalog *catalog, struct status *status);
void catalog_unload(struct catalog *catalog);

bool catalog_has_service(const struct catalog *catalog, const char *name);

/* These return NULL if there is no such file. A symbol is given by its full name. */
const struct catalog_file *catalog_find_file(const struct catalog *catalog, const char *name);
const struct catalog_file *catalog_find_symbol(const struct catalog *catalog, const char *symbol);
