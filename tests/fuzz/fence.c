/* A message's fields share one block of an arena, where AddressSanitizer cannot tell them apart.
 * The linker sends the decoder here, so that each is followed by memory that may not be touched. */
#include <protobuf-c/protobuf-c.h>
#include <sanitizer/asan_interface.h>

enum {
    FENCE_BYTES = 32
};

__typeof__(protobuf_c_message_unpack) __real_protobuf_c_message_unpack,
    __wrap_protobuf_c_message_unpack;

static void *allocate(void *context, size_t bytes)
{
    ProtobufCAllocator *arena = context;
    char *memory = arena->alloc(arena->allocator_data, bytes + FENCE_BYTES);
    if (memory)
        ASAN_POISON_MEMORY_REGION(memory + bytes, FENCE_BYTES);
    return memory;
}

static void keep(void *context, void *memory)
{
    (void)context, (void)memory;
}

ProtobufCMessage *__wrap_protobuf_c_message_unpack(const ProtobufCMessageDescriptor *descriptor,
                                                   ProtobufCAllocator *allocator, size_t len,
                                                   const uint8_t *data)
{
    ProtobufCAllocator fenced = {allocate, keep, allocator};
    return __real_protobuf_c_message_unpack(descriptor, allocator ? &fenced : NULL, len, data);
}
