/* XXH3. On x86 the second header redirects its functions to ones that use the widest vectors. */
#pragma once

#include <xxhash.h>

#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif
