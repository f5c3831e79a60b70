/* A difference turns some bytes that the receiver has, the *base*, into as many new ones, exactly.
 * One training step changes a weight very little, so its difference is much smaller than it is.
 *
 * On the wire a difference is these, in little-endian order:
 *
 *   8 bytes   the XXH3 checksum of the new bytes
 *   4 bytes   the size of a word: 2 or 4
 *   4 bytes   the size of the rest
 *   the rest  a zstd frame for each of the planes of kernels/byte_planes.h. Any new bytes that do
 *             not fill a word follow the last plane, within its frame.
 *
 * The checksum is of the result, so one test finds both a damaged difference and a wrong base. */
#pragma once

#include "common/wire/message.h"

/* The working memory of the functions below. It starts zeroed, and grows as it is needed. */
struct difference_codec {
    struct ZSTD_CCtx_s *compressor;
    struct ZSTD_DCtx_s *decompressor;
    unsigned char *scratch;
    size_t scratch_bytes;
};

void difference_codec_free(struct difference_codec *codec);

/* Returns the most that the difference of `bytes` can take, which is a little more than that. */
size_t difference_bound(size_t bytes);

/* Writes the difference from `base` to `values` at `to`, which has room for difference_bound() and
 * may be `base` itself. Returns its size, or 0 if memory is short; `base` may then be lost. */
size_t difference_encode(struct difference_codec *codec, void *to, const void *base,
                         const void *values, size_t bytes, size_t word_bytes);

/* Reads the next difference from a payload that has `*left` bytes left, and applies it to `values`,
 * which holds the base. The payload may hold anything. Returns false, and leaves garbage in
 * `values`, if the difference is damaged, is from another base, or cannot be given memory. */
bool difference_apply(struct difference_codec *codec, struct payload_reader *reader, uint64_t *left,
                      void *values, size_t bytes);
