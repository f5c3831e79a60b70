#include "kernels/cuda/pins.h"

#include <stdbool.h>
#include <stdlib.h>

#include <cuda_runtime_api.h>

enum {
    /* A block takes a few milliseconds to lock. */
    PIN_BLOCK_BYTES = 8 << 20,
};

enum block_state {
    BLOCK_UNTRIED,
    BLOCK_LOCKED,
    BLOCK_REFUSED,
};

struct pin {
    struct pin *next;
    char *memory;
    uint64_t bytes;
    uint8_t blocks[]; /* an enum block_state for each */
};

static uint64_t blocks_in(uint64_t bytes)
{
    return (bytes + PIN_BLOCK_BYTES - 1) / PIN_BLOCK_BYTES;
}

void pins_add(struct pins *pins, void *memory, uint64_t bytes)
{
    struct pin *pin = calloc(1, sizeof *pin + blocks_in(bytes));
    if (!pin)
        return;
    pin->next = pins->first;
    pin->memory = memory;
    pin->bytes = bytes;
    pins->first = pin;
}

static void unlink_pin(struct pin **link)
{
    struct pin *pin = *link;
    for (uint64_t block = 0; block < blocks_in(pin->bytes); block++) {
        if (pin->blocks[block] == BLOCK_LOCKED)
            cudaHostUnregister(pin->memory + block * PIN_BLOCK_BYTES);
    }
    *link = pin->next;
    free(pin);
}

void pins_remove(struct pins *pins, const void *memory)
{
    struct pin **link = &pins->first;
    while (*link && (*link)->memory != memory)
        link = &(*link)->next;
    if (*link)
        unlink_pin(link);
}

void pins_clear(struct pins *pins)
{
    while (pins->first)
        unlink_pin(&pins->first);
}

static enum block_state lock_block(const struct pin *pin, uint64_t block)
{
    char *start = pin->memory + block * PIN_BLOCK_BYTES;
    uint64_t left = pin->bytes - block * PIN_BLOCK_BYTES;
    uint64_t bytes = left < PIN_BLOCK_BYTES ? left : PIN_BLOCK_BYTES;
    if (cudaHostRegister(start, bytes, cudaHostRegisterMapped) != cudaSuccess)
        return BLOCK_REFUSED;
    /* An operand may cross blocks, which adjoin on the GPU only if it uses the host's addresses. */
    void *on_gpu = NULL;
    if (cudaHostGetDevicePointer(&on_gpu, start, 0) == cudaSuccess && on_gpu == start)
        return BLOCK_LOCKED;
    cudaHostUnregister(start);
    return BLOCK_REFUSED;
}

static enum pinning lock_blocks(struct pin *pin, uint64_t offset, uint64_t bytes)
{
    bool any = false;
    bool all = true;
    for (uint64_t block = offset / PIN_BLOCK_BYTES; block < blocks_in(offset + bytes); block++) {
        if (pin->blocks[block] == BLOCK_UNTRIED)
            pin->blocks[block] = (uint8_t)lock_block(pin, block);
        any |= pin->blocks[block] == BLOCK_LOCKED;
        all &= pin->blocks[block] == BLOCK_LOCKED;
    }
    if (all)
        return PINNED_THROUGHOUT;
    return any ? PINNED_IN_PART : PINNED_NOWHERE;
}

enum pinning pins_lock(struct pins *pins, const void *memory, uint64_t bytes)
{
    uintptr_t begin = (uintptr_t)memory;
    for (struct pin *pin = pins->first; pin; pin = pin->next) {
        uintptr_t pin_begin = (uintptr_t)pin->memory;
        uintptr_t pin_end = pin_begin + pin->bytes;
        if (begin >= pin_begin && begin + bytes <= pin_end)
            return lock_blocks(pin, begin - pin_begin, bytes);
        if (begin < pin_end && begin + bytes > pin_begin)
            return PINNED_IN_PART;
    }
    return PINNED_NOWHERE;
}
