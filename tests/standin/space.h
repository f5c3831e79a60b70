/* The unified address space: which ranges CUDA knows, and who may touch them.
 *
 * Device memory is ordinary memory that is shut to the host. Where the processor has protection
 * keys, it opens for the one thread that is running a stream's work. Elsewhere mprotect() opens the
 * ranges that the work uses, so another thread's touch at that very moment goes unseen. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    /* New memory holds this, which no type reads as a zero, a NaN or a small number. */
    GARBAGE = 0xdb
};

enum origin {
    FROM_MALLOC,
    FROM_MAP,
    FROM_HOST_ALLOC,
    FROM_REGISTER,
};

struct range {
    char *start;
    size_t bytes;
    enum origin origin;
    int gpu;
    unsigned readers; /* a bit for each GPU */
    unsigned writers;

    /* For a mapping: what is mapped, and the reservation around it. */
    struct allocation *allocation;
    char *reserved;
    size_t reserved_bytes;

    /* These are space.c's. */
    struct range *next_open;
    bool open;
};

static inline bool range_on_device(const struct range *range)
{
    return range->origin == FROM_MALLOC || range->origin == FROM_MAP;
}

/* Device memory is shut from here on. */
void space_add(struct range range);
void space_remove(struct range *range);

/* Any range that overlaps these bytes, or NULL. */
struct range *space_find(const void *start, size_t bytes);

bool range_holds(const struct range *range, const void *start, size_t bytes);

/* Lets this thread touch the range until space_shut(). */
void space_open(struct range *range);
void space_shut(void);

/* As space_open(), on the one range that holds these bytes. It is misuse, blamed on `who`, if there
 * is none or the GPU may not use it. */
struct range *space_use(const char *who, int gpu, const void *start, size_t bytes, bool write);

/* A GPU's finite memory. Each process has the whole of it. */
bool space_charge(int gpu, uint64_t bytes);
void space_refund(int gpu, uint64_t bytes);
uint64_t space_free_bytes(int gpu);

size_t page_bytes(void);

/* Ends the process if there is no memory. */
void *zeroed(size_t bytes);
