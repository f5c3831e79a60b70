#include "server/introspection/catalog.h"

#include <string.h>

#include "common/base/text.h"

/* A packed FileDescriptorSet of the served files. CMakeLists.txt has protoc make it. */
extern const unsigned char DESCRIPTOR_SET[];
extern const size_t DESCRIPTOR_SET_BYTES;

static bool fail_too_many(const char *what, struct status *status)
{
    return fail(status, CODE_INTERNAL,
                "this build has more %s than its catalog holds; raise the limit in catalog.h",
                what);
}

static bool add_file(struct proto_catalog *catalog, ProtobufCBinaryData descriptor,
                     struct status *status)
{
    if (catalog->file_count == CATALOG_MAX_FILES)
        return fail_too_many(".proto files", status);
    Outline__File *file = (Outline__File *)protobuf_c_message_unpack(
        &outline__file__descriptor, NULL, descriptor.len, descriptor.data);
    if (!file)
        return fail_memory(status);
    catalog->files[catalog->file_count++] = (struct proto_file){descriptor, file};
    for (size_t i = 0; i < file->n_services; i++) {
        if (catalog->service_count == CATALOG_MAX_SERVICES)
            return fail_too_many("services", status);
        text_format(catalog->services[catalog->service_count++], CATALOG_NAME_BYTES, "%s.%s",
                    file->package, file->services[i]->name);
    }
    return true;
}

bool proto_catalog_open(struct proto_catalog *catalog, struct status *status)
{
    catalog->set = (Outline__Set *)protobuf_c_message_unpack(&outline__set__descriptor, NULL,
                                                             DESCRIPTOR_SET_BYTES, DESCRIPTOR_SET);
    if (!catalog->set)
        return fail_memory(status);
    for (size_t i = 0; i < catalog->set->n_files; i++)
        if (!add_file(catalog, catalog->set->files[i], status))
            return false;
    return true;
}

void proto_catalog_close(struct proto_catalog *catalog)
{
    for (size_t i = 0; i < catalog->file_count; i++)
        protobuf_c_message_free_unpacked(&catalog->files[i].outline->base, NULL);
    if (catalog->set)
        protobuf_c_message_free_unpacked(&catalog->set->base, NULL);
}

bool proto_catalog_has_service(const struct proto_catalog *catalog, const char *name)
{
    for (size_t i = 0; i < catalog->service_count; i++)
        if (strcmp(catalog->services[i], name) == 0)
            return true;
    return false;
}

const struct proto_file *proto_catalog_find_file(const struct proto_catalog *catalog,
                                                 const char *name)
{
    for (size_t i = 0; i < catalog->file_count; i++)
        if (strcmp(catalog->files[i].outline->name, name) == 0)
            return &catalog->files[i];
    return NULL;
}

/* Returns the rest of `symbol` after `scope` and a dot, or NULL if it does not start with those. */
static const char *strip_scope(const char *scope, const char *symbol)
{
    size_t length = strlen(scope);
    if (strncmp(symbol, scope, length) != 0 || symbol[length] != '.')
        return NULL;
    return symbol + length + 1;
}

static bool members_have(Outline__Member *const *members, size_t count, const char *symbol)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(members[i]->name, symbol) == 0)
            return true;
    return false;
}

/* As in C, an enum's values are named beside it rather than within it. */
static bool enums_have(Outline__Group *const *enums, size_t count, const char *symbol)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(enums[i]->name, symbol) == 0 ||
            members_have(enums[i]->members, enums[i]->n_members, symbol))
            return true;
    return false;
}

static bool services_have(Outline__Group *const *services, size_t count, const char *symbol)
{
    for (size_t i = 0; i < count; i++) {
        const char *method = strip_scope(services[i]->name, symbol);
        if (method)
            return members_have(services[i]->members, services[i]->n_members, method);
        if (strcmp(services[i]->name, symbol) == 0)
            return true;
    }
    return false;
}

/* The recursion goes only as deep as the built-in messages nest, whatever symbol a caller sends. */
static bool messages_have(Outline__Message *const *messages, size_t count, const char *symbol)
{
    for (size_t i = 0; i < count; i++) {
        const Outline__Message *message = messages[i];
        const char *inner = strip_scope(message->name, symbol);
        if (inner)
            return members_have(message->fields, message->n_fields, inner) ||
                   members_have(message->oneofs, message->n_oneofs, inner) ||
                   enums_have(message->enums, message->n_enums, inner) ||
                   messages_have(message->messages, message->n_messages, inner);
        if (strcmp(message->name, symbol) == 0)
            return true;
    }
    return false;
}

const struct proto_file *proto_catalog_find_symbol(const struct proto_catalog *catalog,
                                                   const char *symbol)
{
    for (size_t i = 0; i < catalog->file_count; i++) {
        const Outline__File *file = catalog->files[i].outline;
        const char *inner = strip_scope(file->package, symbol);
        if (inner && (services_have(file->services, file->n_services, inner) ||
                      messages_have(file->messages, file->n_messages, inner) ||
                      enums_have(file->enums, file->n_enums, inner)))
            return &catalog->files[i];
    }
    return NULL;
}
