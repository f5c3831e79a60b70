/* The unified address space: which ranges CUDA knows, and who may touch them.
 *
 * Device memory is ordinary memory that is closed to the host. Where the processor has protection
 * keys, it is opened only for the thread that is running a stream's work. Elsewhere mprotect()
 * opens the pages around those that the work uses, so another thread's access to them at that very
 * moment goes unseen. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    /* New memory holds this, which no type reads as a zero, a NaN or a small number. */
    GARBAGE = 0xdb
};

enum range_origin {
    FROM_MALLOC,
    FROM_MAP,
    FROM_HOST_ALLOC,
    FROM_REGISTER,
};

struct range {
    char *start;
    size_t bytes;
    enum range_origin origin;
    int gpu;
    unsigned readers; /* a bit for each GPU */
    unsigned writers;

    /* For a mapping: what is mapped, and the reservation around it. */
    struct allocation *allocation;
    char *reserved;
    size_t reserved_bytes;

    /* The bytes that the host can touch now, which for host memory are all of them. Only
     * address_space.c writes these. */
    char *open_start;
    size_t open_bytes;
    struct range *next_open;
};

static inline bool range_on_device(const struct range *range)
{
    return range->origin == FROM_MALLOC || range->origin == FROM_MAP;
}

/* Adds a copy of the range. If it is device memory, the host cannot touch it from now on. */
void space_add(struct range range);
void space_remove(struct range *range);

/* Returns any range that overlaps these bytes, or NULL. */
struct range *space_find(const void *start, size_t bytes);

bool range_contains(const struct range *range, const void *start, size_t bytes);

/* Lets this thread touch these bytes of the range, and perhaps more, until space_close_all(). */
void space_open(struct range *range, const void *start, size_t bytes);
void space_close_all(void);

/* Calls space_open() on the one range that holds these bytes, and returns it. Aborts, naming `who`,
 * if there is no such range or the GPU may not use it. */
struct range *space_use(const char *who, int gpu, const void *start, size_t bytes, bool write);

/* These account for a GPU's memory. Each process has the whole of it. */
bool space_charge(int gpu, uint64_t bytes);
void space_refund(int gpu, uint64_t bytes);
uint64_t space_free_bytes(int gpu);

size_t page_bytes(void);

/* Returns zeroed memory, which the caller frees. */
void *calloc_or_abort(size_t bytes);
