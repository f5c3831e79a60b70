/* grpc.reflection, which lets grpcurl work with no .proto files. Its two versions differ in name
 * alone, so v1's messages serve both. A question with no answer does not end the stream. */
#include "grpc/reflection/v1/reflection.pb-c.h"

#include "common/base/text.h"
#include "server/introspection/responder.h"

#define QUESTION(name) REFLECTION__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define ANSWER(name) REFLECTION__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name##_RESPONSE

/* One request, and its response in the making. Passed by value: senders point it at their stack. */
struct exchange {
    const struct catalog *catalog;
    struct link *link;
    Reflection__ServerReflectionResponse response;
};

static void send_error(struct exchange exchange, enum code code, const char *message)
{
    Reflection__ErrorResponse error = REFLECTION__ERROR_RESPONSE__INIT;
    error.error_code = (int32_t)code;
    error.error_message = message;
    exchange.response.message_response_case = ANSWER(ERROR);
    exchange.response.error_response = &error;
    link_send(exchange.link, &exchange.response.base, NULL);
}

static void send_not_found(struct exchange exchange, const char *kind, const char *name)
{
    char shown[CATALOG_NAME_BYTES];
    char message[2 * CATALOG_NAME_BYTES];
    text_escape(shown, sizeof shown, name);
    text_format(message, sizeof message, "there is no %s \"%s\"; start from the list of services",
                kind, shown);
    send_error(exchange, CODE_NOT_FOUND, message);
}

static void send_services(struct exchange exchange)
{
    Reflection__ServiceResponse services[CATALOG_MAX_SERVICES];
    Reflection__ServiceResponse *pointers[CATALOG_MAX_SERVICES];
    Reflection__ListServiceResponse list = REFLECTION__LIST_SERVICE_RESPONSE__INIT;
    list.n_service = exchange.catalog->service_count;
    list.service = pointers;
    for (size_t i = 0; i < list.n_service; i++) {
        reflection__service_response__init(&services[i]);
        services[i].name = exchange.catalog->services[i];
        pointers[i] = &services[i];
    }
    exchange.response.message_response_case = ANSWER(LIST_SERVICES);
    exchange.response.list_services_response = &list;
    link_send(exchange.link, &exchange.response.base, NULL);
}

/* Adds `file`, and then all that it imports, unless the list has it already. */
static void gather(const struct catalog *catalog, const struct catalog_file *file,
                   Reflection__FileDescriptorResponse *list)
{
    for (size_t i = 0; i < list->n_file_descriptor_proto; i++)
        if (list->file_descriptor_proto[i].data == file->descriptor.data)
            return;
    list->file_descriptor_proto[list->n_file_descriptor_proto++] = file->descriptor;
    for (size_t i = 0; i < file->outline->n_imports; i++)
        gather(catalog, catalog_find_file(catalog, file->outline->imports[i]), list);
}

static void send_file(struct exchange exchange, const struct catalog_file *file)
{
    ProtobufCBinaryData descriptors[CATALOG_MAX_FILES];
    Reflection__FileDescriptorResponse list = REFLECTION__FILE_DESCRIPTOR_RESPONSE__INIT;
    list.file_descriptor_proto = descriptors;
    gather(exchange.catalog, file, &list);
    exchange.response.message_response_case = ANSWER(FILE_DESCRIPTOR);
    exchange.response.file_descriptor_response = &list;
    link_send(exchange.link, &exchange.response.base, NULL);
}

static void send_file_named(struct exchange exchange, const char *name)
{
    const struct catalog_file *file = catalog_find_file(exchange.catalog, name);
    if (file)
        send_file(exchange, file);
    else
        send_not_found(exchange, "file", name);
}

static void send_file_declaring(struct exchange exchange, const char *symbol)
{
    const struct catalog_file *file = catalog_find_symbol(exchange.catalog, symbol);
    if (file)
        send_file(exchange, file);
    else
        send_not_found(exchange, "symbol", symbol);
}

/* Every file is proto3, whose messages cannot be extended. */
static void send_no_extensions(struct exchange exchange, const char *type)
{
    if (!catalog_find_symbol(exchange.catalog, type)) {
        send_not_found(exchange, "type", type);
        return;
    }
    Reflection__ExtensionNumberResponse numbers = REFLECTION__EXTENSION_NUMBER_RESPONSE__INIT;
    numbers.base_type_name = type;
    exchange.response.message_response_case = ANSWER(ALL_EXTENSION_NUMBERS);
    exchange.response.all_extension_numbers_response = &numbers;
    link_send(exchange.link, &exchange.response.base, NULL);
}

static bool answer(const struct catalog *catalog, const void *body, struct link *link,
                   struct status *status)
{
    (void)status;
    const Reflection__ServerReflectionRequest *request = body;
    struct exchange exchange = {catalog, link, REFLECTION__SERVER_REFLECTION_RESPONSE__INIT};
    exchange.response.valid_host = request->host;
    exchange.response.original_request = (Reflection__ServerReflectionRequest *)request;
    switch (request->message_request_case) {
    case QUESTION(LIST_SERVICES):
        send_services(exchange);
        break;
    case QUESTION(FILE_BY_FILENAME):
        send_file_named(exchange, request->file_by_filename);
        break;
    case QUESTION(FILE_CONTAINING_SYMBOL):
        send_file_declaring(exchange, request->file_containing_symbol);
        break;
    case QUESTION(ALL_EXTENSION_NUMBERS_OF_TYPE):
        send_no_extensions(exchange, request->all_extension_numbers_of_type);
        break;
    case QUESTION(FILE_CONTAINING_EXTENSION):
        send_error(exchange, CODE_NOT_FOUND, "no message here has extensions");
        break;
    default:
        send_error(exchange, CODE_INVALID, "the request asks nothing; try list_services");
    }
    return true;
}

const struct responder REFLECTION_V1 = {
    .method = {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
               &reflection__server_reflection_request__descriptor,
               &reflection__server_reflection_response__descriptor, .streams_requests = true},
    .answer = answer,
    .streams_responses = true,
};

const struct responder REFLECTION_V1ALPHA = {
    .method = {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
               &reflection__server_reflection_request__descriptor,
               &reflection__server_reflection_response__descriptor, .streams_requests = true},
    .answer = answer,
    .streams_responses = true,
};
