/* Includes the XXH3 hash. On x86, the second header redirects its functions to versions that use
 * the widest vectors that the processor has. */
#pragma once

#include <xxhash.h>

#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif
