/* Looks up the .proto files that were built into the server, and the names that they declare. */
#pragma once

#include "common/base/status.h"
#include "outline.pb-c.h"

enum {
    CATALOG_MAX_FILES = 32,
    CATALOG_MAX_SERVICES = 32,
    CATALOG_NAME_BYTES = 128,
};

struct proto_file {
    ProtobufCBinaryData descriptor; /* a packed FileDescriptorProto */
    Outline__File *outline;         /* the names in it */
};

struct proto_catalog {
    Outline__Set *set; /* owns the descriptors */
    size_t file_count;
    struct proto_file files[CATALOG_MAX_FILES];
    size_t service_count;
    char services[CATALOG_MAX_SERVICES][CATALOG_NAME_BYTES]; /* such as "stepwell.v1.State" */
};

/* Fills a zeroed catalog. Call proto_catalog_close() even if this fails. */
bool proto_catalog_open(struct proto_catalog *catalog, struct status *status);
void proto_catalog_close(struct proto_catalog *catalog);

bool proto_catalog_has_service(const struct proto_catalog *catalog, const char *name);

/* These find a file by its own name, or by the full name of a symbol that it declares. They return
 * NULL if there is no such file. */
const struct proto_file *proto_catalog_find_file(const struct proto_catalog *catalog,
                                                 const char *name);
const struct proto_file *proto_catalog_find_symbol(const struct proto_catalog *catalog,
                                                   const char *symbol);
