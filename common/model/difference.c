#include "common/model/difference.h"

#include <stdlib.h>
#include <string.h>

#include <zstd.h>

#include "common/base/checksum.h"
#include "kernels/byte_planes.h"

enum {
    MAX_PLANES = 4
};

struct difference_header {
    uint64_t checksum;
    uint32_t word_bytes;
    uint32_t frame_bytes;
};

void difference_codec_free(struct difference_codec *codec)
{
    ZSTD_freeCCtx(codec->compressor);
    ZSTD_freeDCtx(codec->decompressor);
    free(codec->scratch);
    *codec = (struct difference_codec){0};
}

static bool reserve_scratch(struct difference_codec *codec, size_t bytes)
{
    if (bytes > codec->scratch_bytes) {
        free(codec->scratch);
        codec->scratch = malloc(bytes);
        codec->scratch_bytes = codec->scratch ? bytes : 0;
    }
    return codec->scratch != NULL;
}

/* The planes of real weights repeat nothing but runs of zeros. With zstd's smallest table and its
 * longest least match, the search for repeats costs half the time, and finds fewer that are worth
 * less than the Huffman codes of their bytes. */
static bool reserve_compressor(struct difference_codec *codec)
{
    if (codec->compressor)
        return true;
    codec->compressor = ZSTD_createCCtx();
    if (!codec->compressor)
        return false;
    ZSTD_CCtx_setParameter(codec->compressor, ZSTD_c_compressionLevel, 1);
    ZSTD_CCtx_setParameter(codec->compressor, ZSTD_c_hashLog, 6);
    ZSTD_CCtx_setParameter(codec->compressor, ZSTD_c_minMatch, 7);
    return true;
}

size_t difference_bound(size_t bytes)
{
    return sizeof(struct difference_header) + ZSTD_COMPRESSBOUND(bytes) +
           MAX_PLANES * ZSTD_COMPRESSBOUND((size_t)0);
}

size_t difference_encode(struct difference_codec *codec, void *to, const void *base,
                         const void *values, size_t bytes, size_t word_bytes)
{
    if (!reserve_compressor(codec) || !reserve_scratch(codec, bytes))
        return 0;
    size_t count = bytes / word_bytes;
    size_t odd_bytes = bytes % word_bytes;
    byte_planes_subtract(codec->scratch, values, base, count, word_bytes);
    memcpy(codec->scratch + bytes - odd_bytes, (const char *)values + bytes - odd_bytes, odd_bytes);

    struct difference_header header = {XXH3_64bits(values, bytes), (uint32_t)word_bytes, 0};
    size_t used = sizeof header;
    for (size_t plane = 0; plane < word_bytes; plane++) {
        size_t plane_bytes = plane + 1 < word_bytes ? count : count + odd_bytes;
        size_t frame_bytes =
            ZSTD_compress2(codec->compressor, (char *)to + used, difference_bound(bytes) - used,
                           codec->scratch + plane * count, plane_bytes);
        if (ZSTD_isError(frame_bytes))
            return 0;
        used += frame_bytes;
    }
    header.frame_bytes = (uint32_t)(used - sizeof header);
    memcpy(to, &header, sizeof header);
    return used;
}

bool difference_apply(struct difference_codec *codec, struct payload_reader *reader, uint64_t *left,
                      void *values, size_t bytes)
{
    struct difference_header header;
    if (*left < sizeof header)
        return false;
    payload_copy(reader, &header, sizeof header);
    *left -= sizeof header;
    if ((header.word_bytes != 2 && header.word_bytes != 4) || header.frame_bytes > *left ||
        header.frame_bytes > difference_bound(bytes))
        return false;
    if (!codec->decompressor)
        codec->decompressor = ZSTD_createDCtx();
    if (!codec->decompressor || !reserve_scratch(codec, bytes + difference_bound(bytes)))
        return false;

    /* The payload lies in pieces, and zstd's fastest decoder needs its input in one. */
    unsigned char *planes = codec->scratch;
    unsigned char *frames = codec->scratch + bytes;
    payload_copy(reader, frames, header.frame_bytes);
    *left -= header.frame_bytes;
    if (ZSTD_decompressDCtx(codec->decompressor, planes, bytes, frames, header.frame_bytes) !=
        bytes)
        return false;

    size_t odd_bytes = bytes % header.word_bytes;
    byte_planes_add(values, planes, bytes / header.word_bytes, header.word_bytes);
    memcpy((char *)values + bytes - odd_bytes, planes + bytes - odd_bytes, odd_bytes);
    return XXH3_64bits(values, bytes) == header.checksum;
}
