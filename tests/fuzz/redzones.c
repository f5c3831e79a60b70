/* Puts a poisoned redzone after each field of a decoded message. The fields share one block of an
 * arena, so AddressSanitizer could not otherwise see an access that runs from one into the next.
 * The linker sends the decoder's calls of protobuf-c here. */
#include <protobuf-c/protobuf-c.h>
#include <sanitizer/asan_interface.h>

enum {
    REDZONE_BYTES = 32
};

__typeof__(protobuf_c_message_unpack) __real_protobuf_c_message_unpack,
    __wrap_protobuf_c_message_unpack;

static void *allocate(void *context, size_t bytes)
{
    ProtobufCAllocator *arena = context;
    char *memory = arena->alloc(arena->allocator_data, bytes + REDZONE_BYTES);
    if (memory)
        ASAN_POISON_MEMORY_REGION(memory + bytes, REDZONE_BYTES);
    return memory;
}

static void free_nothing(void *context, void *memory)
{
    (void)context, (void)memory;
}

ProtobufCMessage *__wrap_protobuf_c_message_unpack(const ProtobufCMessageDescriptor *descriptor,
                                                   ProtobufCAllocator *allocator, size_t len,
                                                   const uint8_t *data)
{
    ProtobufCAllocator with_redzones = {allocate, free_nothing, allocator};
    return __real_protobuf_c_message_unpack(descriptor, allocator ? &with_redzones : NULL, len,
                                            data);
}
