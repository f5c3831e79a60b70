/* Element types. The values are those of the wire's Dtype and of stepwell_dtype. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum dtype {
    DTYPE_NONE,
    DTYPE_F32,
    DTYPE_BF16,
    DTYPE_F16,
    DTYPE_F64,
    DTYPE_I64,
    DTYPE_I32,
    DTYPE_I16,
    DTYPE_I8,
    DTYPE_U8,
    DTYPE_BOOL,
    DTYPE_COUNT,
};

static inline size_t dtype_bytes(enum dtype dtype)
{
    static const unsigned char bytes[DTYPE_COUNT] = {0, 4, 2, 2, 8, 8, 4, 2, 1, 1, 1};
    return bytes[dtype];
}

static inline const char *dtype_name(enum dtype dtype)
{
    static const char *const names[DTYPE_COUNT] = {
        "unspecified", "float32", "bfloat16", "float16", "float64", "int64",
        "int32",       "int16",   "int8",     "uint8",   "bool",
    };
    return names[dtype];
}

/* Returns whether a parameter may have this type. Kernels compute with these types, and only copy
 * the other ones. */
static inline bool dtype_is_trainable(enum dtype dtype)
{
    return dtype == DTYPE_F32 || dtype == DTYPE_BF16 || dtype == DTYPE_F16;
}
