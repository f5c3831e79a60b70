/* Answers grpc.reflection, which lets grpcurl work with no .proto files. Its two versions differ
 * only in name, so v1's messages serve both. A request that cannot be met gets an error response,
 * and the stream goes on. */
#include "grpc/reflection/v1/reflection.pb-c.h"

#include "common/base/text.h"
#include "server/introspection/responder.h"

#define REQUEST_CASE(name) REFLECTION__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define RESPONSE_CASE(name) \
    REFLECTION__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name##_RESPONSE

/* The response to one request, and where it goes. Each sender takes this by value, because it
 * points the response at its own stack. */
struct reflection_reply {
    const struct proto_catalog *catalog;
    struct link *link;
    Reflection__ServerReflectionResponse response;
};

static void send_error(struct reflection_reply reply, enum code code, const char *message)
{
    Reflection__ErrorResponse error = REFLECTION__ERROR_RESPONSE__INIT;
    error.error_code = (int32_t)code;
    error.error_message = message;
    reply.response.message_response_case = RESPONSE_CASE(ERROR);
    reply.response.error_response = &error;
    link_send(reply.link, &reply.response.base, NULL);
}

static void send_not_found(struct reflection_reply reply, const char *kind, const char *name)
{
    char shown[CATALOG_NAME_BYTES];
    char message[2 * CATALOG_NAME_BYTES];
    text_escape(shown, sizeof shown, name);
    text_format(message, sizeof message, "there is no %s \"%s\"; start from the list of services",
                kind, shown);
    send_error(reply, CODE_NOT_FOUND, message);
}

static void send_services(struct reflection_reply reply)
{
    Reflection__ServiceResponse services[CATALOG_MAX_SERVICES];
    Reflection__ServiceResponse *pointers[CATALOG_MAX_SERVICES];
    Reflection__ListServiceResponse list = REFLECTION__LIST_SERVICE_RESPONSE__INIT;
    list.n_service = reply.catalog->service_count;
    list.service = pointers;
    for (size_t i = 0; i < list.n_service; i++) {
        reflection__service_response__init(&services[i]);
        services[i].name = reply.catalog->services[i];
        pointers[i] = &services[i];
    }
    reply.response.message_response_case = RESPONSE_CASE(LIST_SERVICES);
    reply.response.list_services_response = &list;
    link_send(reply.link, &reply.response.base, NULL);
}

/* Adds `file` to the list, and then every file that it imports. No file is added twice. */
static void add_with_imports(const struct proto_catalog *catalog, const struct proto_file *file,
                             Reflection__FileDescriptorResponse *list)
{
    for (size_t i = 0; i < list->n_file_descriptor_proto; i++)
        if (list->file_descriptor_proto[i].data == file->descriptor.data)
            return;
    list->file_descriptor_proto[list->n_file_descriptor_proto++] = file->descriptor;
    for (size_t i = 0; i < file->outline->n_imports; i++)
        add_with_imports(catalog, proto_catalog_find_file(catalog, file->outline->imports[i]),
                         list);
}

static void send_file(struct reflection_reply reply, const struct proto_file *file)
{
    ProtobufCBinaryData descriptors[CATALOG_MAX_FILES];
    Reflection__FileDescriptorResponse list = REFLECTION__FILE_DESCRIPTOR_RESPONSE__INIT;
    list.file_descriptor_proto = descriptors;
    add_with_imports(reply.catalog, file, &list);
    reply.response.message_response_case = RESPONSE_CASE(FILE_DESCRIPTOR);
    reply.response.file_descriptor_response = &list;
    link_send(reply.link, &reply.response.base, NULL);
}

static void send_file_named(struct reflection_reply reply, const char *name)
{
    const struct proto_file *file = proto_catalog_find_file(reply.catalog, name);
    if (file)
        send_file(reply, file);
    else
        send_not_found(reply, "file", name);
}

static void send_file_declaring(struct reflection_reply reply, const char *symbol)
{
    const struct proto_file *file = proto_catalog_find_symbol(reply.catalog, symbol);
    if (file)
        send_file(reply, file);
    else
        send_not_found(reply, "symbol", symbol);
}

/* Every file is proto3, whose messages cannot be extended. */
static void send_no_extensions(struct reflection_reply reply, const char *type)
{
    if (!proto_catalog_find_symbol(reply.catalog, type)) {
        send_not_found(reply, "type", type);
        return;
    }
    Reflection__ExtensionNumberResponse numbers = REFLECTION__EXTENSION_NUMBER_RESPONSE__INIT;
    numbers.base_type_name = type;
    reply.response.message_response_case = RESPONSE_CASE(ALL_EXTENSION_NUMBERS);
    reply.response.all_extension_numbers_response = &numbers;
    link_send(reply.link, &reply.response.base, NULL);
}

static bool on_request(const struct proto_catalog *catalog, const void *body, struct link *link,
                       struct status *status)
{
    (void)status;
    const Reflection__ServerReflectionRequest *request = body;
    struct reflection_reply reply = {catalog, link, REFLECTION__SERVER_REFLECTION_RESPONSE__INIT};
    reply.response.valid_host = request->host;
    reply.response.original_request = (Reflection__ServerReflectionRequest *)request;
    switch (request->message_request_case) {
    case REQUEST_CASE(LIST_SERVICES):
        send_services(reply);
        break;
    case REQUEST_CASE(FILE_BY_FILENAME):
        send_file_named(reply, request->file_by_filename);
        break;
    case REQUEST_CASE(FILE_CONTAINING_SYMBOL):
        send_file_declaring(reply, request->file_containing_symbol);
        break;
    case REQUEST_CASE(ALL_EXTENSION_NUMBERS_OF_TYPE):
        send_no_extensions(reply, request->all_extension_numbers_of_type);
        break;
    case REQUEST_CASE(FILE_CONTAINING_EXTENSION):
        send_error(reply, CODE_NOT_FOUND, "no message here has extensions");
        break;
    default:
        send_error(reply, CODE_INVALID, "the request asks nothing; try list_services");
    }
    return true;
}

const struct responder REFLECTION_V1 = {
    .method = {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
               &reflection__server_reflection_request__descriptor,
               &reflection__server_reflection_response__descriptor, .streams_requests = true},
    .answer = on_request,
    .streams_responses = true,
};

const struct responder REFLECTION_V1ALPHA = {
    .method = {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
               &reflection__server_reflection_request__descriptor,
               &reflection__server_reflection_response__descriptor, .streams_requests = true},
    .answer = on_request,
    .streams_responses = true,
};
