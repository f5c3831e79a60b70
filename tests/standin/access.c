#include "tests/standin/access.h"

#include <string.h>

#include "tests/standin/call.h"
#include "tests/standin/context.h"
#include "tests/standin/space.h"
#include "tests/standin/stream.h"

struct window access_cache[2][1 << ACCESS_CACHE_BITS];

static struct window parameter_window;
static bool spoiling;
static unsigned char *last_store;

void access_begin(const void *parameter, size_t parameter_bytes, bool spoil)
{
    memset(access_cache, 0, sizeof access_cache);
    parameter_window = (struct window){(uintptr_t)parameter, parameter_bytes};
    spoiling = spoil;
    last_store = NULL;
}

void access_end(void)
{
    if (last_store) {
        *last_store ^= 1;
        counters.injected_failures++;
    }
}

void access_look_up(const void *address, size_t bytes, bool write, struct window *cached)
{
    /* A library of kernels has a little host code too. */
    if (stream_running_gpu() == NO_GPU)
        return;
    if (window_holds(grid.kernel->image, address, bytes)) {
        *cached = grid.kernel->image;
    } else if (!write && window_holds(parameter_window, address, bytes)) {
        *cached = parameter_window;
    } else {
        const struct range *range =
            space_use(grid.kernel->name, stream_running_gpu(), address, bytes, write);
        if (write && spoiling)
            last_store = (unsigned char *)address;
        else
            *cached = (struct window){(uintptr_t)range->start, range->bytes};
    }
}
