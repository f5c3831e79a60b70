/* Combine, measure, update and checksum on a GPU. The maths is the CPU's own; this file adds who
 * takes which elements, and the loads and stores.
 *
 * A thread reads all that it needs of its elements before it writes any, and no other thread
 * touches them, so a sink may be a source. Every array is passed over once, so accesses stream. */
#include "kernels/cuda/launch.h"

#include "kernels/checksum_block.h"
#include "kernels/convert.h"
#include "kernels/norm_chunk.h"
#include "kernels/rules/all.h"

#define DEVICE_INLINE static __device__ __forceinline__

namespace
{

/* A row is one quad for each thread of a block. */
constexpr uint32_t ROW_ELEMENTS = BLOCK_THREADS * QUAD_ELEMENTS;
constexpr uint32_t TILE_ROWS = TILE_ELEMENTS / ROW_ELEMENTS;

/* Leaves each thread 64 registers, and keeps enough loads in flight to fill the memory bus. */
constexpr uint32_t RESIDENT_BLOCKS = 4;

/* ---- Who takes which elements */

struct tile {
    const segment &in;
    uint64_t first;
    uint32_t count;
};

DEVICE_INLINE tile find_tile(const kernel_launch &launch, uint32_t number)
{
    uint32_t index = 0;
    for (uint32_t left = launch.segment_count; left > 1; left -= left / 2) {
        if (__ldg(&launch.segments[index + left / 2].first_tile) <= number)
            index += left / 2;
    }
    const segment &found = launch.segments[index];
    const uint64_t first = uint64_t{number - found.first_tile} * TILE_ELEMENTS;
    const uint64_t left = found.count - first;
    return {found, first, left < TILE_ELEMENTS ? (uint32_t)left : uint32_t{TILE_ELEMENTS}};
}

/* The elements that a thread holds at once: whole, aligned quads, STRIDE elements apart... */
template <int QUADS, uint32_t STRIDE = 0> struct quads {
    static constexpr int COUNT = QUADS * QUAD_ELEMENTS;
    uint64_t first;
};

/* ...or neighbours at any alignment, of which those past the first `present` read as zero. */
template <int ELEMENTS> struct singles {
    static constexpr int COUNT = ELEMENTS;
    uint64_t first;
    int present;
};

/* Calls `work` on this thread's part of a tile: by quads while it can, and then one by one. */
template <typename Work> DEVICE_INLINE void for_my_elements(const tile &tile, Work work)
{
    const uint32_t in_quads = tile.in.aligned ? tile.count - tile.count % QUAD_ELEMENTS : 0;
#pragma unroll 1
    for (uint32_t at = threadIdx.x * QUAD_ELEMENTS; at < in_quads; at += ROW_ELEMENTS)
        work(quads<1>{tile.first + at});
#pragma unroll 1
    for (uint32_t at = in_quads + threadIdx.x; at < tile.count; at += BLOCK_THREADS)
        work(singles<1>{tile.first + at, 1});
}

/* ---- Loads and stores */

/* Elements of any trainable type, as their bits. Its loops unroll, so it lives in registers. */
template <int COUNT> struct pack {
    uint32_t bits[COUNT];
    enum dtype dtype;
};

template <typename Word>
DEVICE_INLINE Word *element_at(const gpu_operand &operand, uint64_t element)
{
    return (Word *)(operand.data + element * operand.element_bytes);
}

template <int QUADS, uint32_t STRIDE>
DEVICE_INLINE auto load(quads<QUADS, STRIDE> at, const gpu_operand from)
{
    pack<QUADS *QUAD_ELEMENTS> loaded = {{}, from.dtype};
    if (from.dtype == DTYPE_F32) {
        for (int quad = 0; quad < QUADS; quad++) {
            uint4 words = __ldcs(element_at<uint4>(from, at.first) + quad * STRIDE / QUAD_ELEMENTS);
            uint32_t *bits = &loaded.bits[quad * QUAD_ELEMENTS];
            bits[0] = words.x, bits[1] = words.y, bits[2] = words.z, bits[3] = words.w;
        }
    } else {
        for (int quad = 0; quad < QUADS; quad++) {
            uint2 pairs = __ldcs(element_at<uint2>(from, at.first) + quad * STRIDE / QUAD_ELEMENTS);
            uint32_t *bits = &loaded.bits[quad * QUAD_ELEMENTS];
            bits[0] = pairs.x & 0xffff, bits[1] = pairs.x >> 16;
            bits[2] = pairs.y & 0xffff, bits[3] = pairs.y >> 16;
        }
    }
    return loaded;
}

template <int QUADS, uint32_t STRIDE, int COUNT>
DEVICE_INLINE void store(quads<QUADS, STRIDE> at, const gpu_operand to, const pack<COUNT> &stored)
{
    for (int quad = 0; quad < QUADS; quad++) {
        const uint32_t *bits = &stored.bits[quad * QUAD_ELEMENTS];
        if (stored.dtype == DTYPE_F32)
            __stcs(element_at<uint4>(to, at.first) + quad * STRIDE / QUAD_ELEMENTS,
                   uint4{bits[0], bits[1], bits[2], bits[3]});
        else
            __stcs(element_at<uint2>(to, at.first) + quad * STRIDE / QUAD_ELEMENTS,
                   uint2{bits[0] | bits[1] << 16, bits[2] | bits[3] << 16});
    }
}

template <int COUNT> DEVICE_INLINE auto load(singles<COUNT> at, const gpu_operand from)
{
    pack<COUNT> loaded = {{}, from.dtype};
    for (int i = 0; i < COUNT; i++) {
        if (i < at.present)
            loaded.bits[i] = from.dtype == DTYPE_F32
                                 ? __ldcs(element_at<uint32_t>(from, at.first) + i)
                                 : __ldcs(element_at<uint16_t>(from, at.first) + i);
    }
    return loaded;
}

DEVICE_INLINE void store(singles<1> at, const gpu_operand to, const pack<1> &stored)
{
    if (stored.dtype == DTYPE_F32)
        __stcs(element_at<uint32_t>(to, at.first), stored.bits[0]);
    else
        __stcs(element_at<uint16_t>(to, at.first), (uint16_t)stored.bits[0]);
}

/* ---- Sums and conversions */

template <int COUNT, typename Convert>
DEVICE_INLINE pack<COUNT> convert_each(const pack<COUNT> &from, enum dtype to, Convert convert)
{
    pack<COUNT> converted = {{}, to};
    for (int i = 0; i < COUNT; i++)
        converted.bits[i] = convert(from.bits[i]);
    return converted;
}

template <int COUNT> DEVICE_INLINE pack<COUNT> widen(const pack<COUNT> &from)
{
    if (from.dtype == DTYPE_BF16)
        return convert_each(from, DTYPE_F32,
                            [](uint32_t bits) { return float_bits(bf16_widen((uint16_t)bits)); });
    if (from.dtype == DTYPE_F16)
        return convert_each(from, DTYPE_F32,
                            [](uint32_t bits) { return float_bits(f16_widen((uint16_t)bits)); });
    return from;
}

template <int COUNT> DEVICE_INLINE pack<COUNT> narrow(const pack<COUNT> &from, enum dtype to)
{
    if (to == DTYPE_BF16)
        return convert_each(from, to,
                            [](uint32_t bits) { return bf16_narrow(float_from_bits(bits)); });
    if (to == DTYPE_F16)
        return convert_each(from, to,
                            [](uint32_t bits) { return f16_narrow(float_from_bits(bits)); });
    return convert_each(from, to,
                        [](uint32_t bits) { return float_bits(canonical(float_from_bits(bits))); });
}

template <int COUNT> DEVICE_INLINE pack<COUNT> add(pack<COUNT> sum, const pack<COUNT> &addend)
{
    for (int i = 0; i < COUNT; i++)
        sum.bits[i] = float_bits(float_from_bits(sum.bits[i]) + float_from_bits(addend.bits[i]));
    return sum;
}

template <int COUNT> DEVICE_INLINE pack<COUNT> multiply(float factor, const pack<COUNT> &values)
{
    return convert_each(values, DTYPE_F32, [factor](uint32_t bits) {
        return float_bits(product(factor, float_from_bits(bits)));
    });
}

/* Returns what a source adds to the segment's sum, in float32. */
template <int COUNT>
DEVICE_INLINE pack<COUNT> addend_of(const pack<COUNT> &loaded, const segment &segment,
                                    uint32_t source)
{
    const auto values = widen(loaded);
    return segment.source_weights ? multiply(segment.source_weights[source], values) : values;
}

/* Returns the sum of the segment's first `count` sources, in float32. */
template <typename At> DEVICE_INLINE auto sum_sources(At at, const segment &segment, uint32_t count)
{
    pack<At::COUNT> sum = {{}, DTYPE_F32};
#pragma unroll 1
    for (uint32_t source = 0; source < count; source++) {
        const auto addend = addend_of(load(at, segment.operands[source]), segment, source);
        /* Adding the first to zero would lose its denormals, and the sign of its zeros. */
        sum = source == 0 ? addend : add(sum, addend);
    }
    return sum;
}

template <enum dtype TO, typename At>
DEVICE_INLINE void write_sinks_of_type(At at, const segment &segment, const pack<At::COUNT> &values)
{
    if (!(segment.sink_types & 1U << TO))
        return;
    const auto converted = values.dtype == TO ? values : narrow(widen(values), TO);
    const gpu_operand *sinks = segment.operands + segment.source_count;
#pragma unroll 1
    for (uint32_t i = 0; i < segment.sink_count; i++) {
        if (sinks[i].dtype == TO)
            store(at, sinks[i], converted);
    }
}

/* Sinks of the values' own type get their bits, and the others get them rounded. Going by type
 * keeps the compiler from doing every conversion ahead of the loop, whether wanted or not. */
template <typename At>
DEVICE_INLINE void write_sinks(At at, const segment &segment, const pack<At::COUNT> &values)
{
    write_sinks_of_type<DTYPE_F32>(at, segment, values);
    write_sinks_of_type<DTYPE_BF16>(at, segment, values);
    write_sinks_of_type<DTYPE_F16>(at, segment, values);
}

/* ---- Combine */

template <int COUNT>
DEVICE_INLINE bool overflows(const pack<COUNT> &source, enum dtype to, uint32_t headroom_bits)
{
    const uint32_t magnitude = source.dtype == DTYPE_F32 ? F32_MAGNITUDE : 0x7fff;
    const uint32_t least = least_unsummable_bits(source.dtype, to, headroom_bits);
    bool found = false;
    for (int i = 0; i < COUNT; i++)
        found |= (source.bits[i] & magnitude) >= least;
    return found;
}

template <typename At> DEVICE_INLINE auto load_last_and_flag(At at, const segment &segment)
{
    const gpu_operand *sinks = segment.operands + segment.source_count;
    const auto last = load(at, sinks[-1]);
    if (segment.nonfinite &&
        overflows(last, segment.sink_count > 0 ? sinks[0].dtype : DTYPE_F32, segment.headroom_bits))
        *segment.nonfinite = true;
    return last;
}

template <typename At> DEVICE_INLINE void combine_elements(At at, const segment &segment)
{
    auto values = load_last_and_flag(at, segment);
    if (segment.source_count > 1) {
        const auto others = sum_sources(at, segment, segment.source_count - 1);
        values = narrow(add(others, widen(values)), DTYPE_F32);
    }
    write_sinks(at, segment, values);
}

template <typename At> DEVICE_INLINE void scale_elements(At at, const segment &segment)
{
    pack<At::COUNT> sum = {{}, DTYPE_F32};
    if (segment.source_count > 0)
        sum = addend_of(load_last_and_flag(at, segment), segment, segment.source_count - 1);
    if (segment.source_count > 1)
        sum = add(sum_sources(at, segment, segment.source_count - 1), sum);
    write_sinks(at, segment, narrow(multiply(segment.scale, sum), DTYPE_F32));
}

/* Copies the words [first, end), or writes zeros if `from` is null. */
template <typename Word>
DEVICE_INLINE void copy_words(char *to, const char *from, uint32_t first, uint32_t end)
{
#pragma unroll 1
    for (uint32_t i = first + threadIdx.x; i < end; i += BLOCK_THREADS)
        __stcs((Word *)to + i, from ? __ldcs((const Word *)from + i) : Word{});
}

DEVICE_INLINE void copy_tile(const tile &tile)
{
    const segment &segment = tile.in;
#pragma unroll 1
    for (uint32_t i = 0; i < segment.sink_count; i++) {
        const gpu_operand sink = segment.operands[segment.source_count + i];
        const uint64_t offset = tile.first * sink.element_bytes;
        const char *from = segment.source_count > 0 ? segment.operands[0].data + offset : nullptr;
        char *to = sink.data + offset;
        const uint32_t bytes = tile.count * sink.element_bytes;
        const bool aligned = ((uintptr_t)to | (uintptr_t)from) % sizeof(uint4) == 0;
        const uint32_t vectors = aligned ? bytes / uint32_t{sizeof(uint4)} : 0;
        copy_words<uint4>(to, from, 0, vectors);
        copy_words<unsigned char>(to, from, vectors * uint32_t{sizeof(uint4)}, bytes);
    }
}

__global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    combine(const kernel_launch launch)
{
    const tile tile = find_tile(launch, blockIdx.x);
    const segment &segment = tile.in;
    if (segment.opaque) {
        copy_tile(tile);
    } else if (segment.scaled) {
        for_my_elements(tile, [&](auto at) { scale_elements(at, segment); });
    } else if (segment.source_count == 1 && segment.aligned && tile.count == TILE_ELEMENTS) {
        /* With one array to read, only taking all the rows at once keeps enough in flight. */
        const quads<TILE_ROWS, ROW_ELEMENTS> at = {tile.first + threadIdx.x * QUAD_ELEMENTS};
        write_sinks(at, segment, load_last_and_flag(at, segment));
    } else {
        for_my_elements(tile, [&](auto at) { combine_elements(at, segment); });
    }
}

/* ---- Measure */

constexpr uint32_t CHUNK_ROW_ELEMENTS = NORM_LANES * NORM_COLUMNS;
constexpr uint32_t TILE_CHUNKS = TILE_ELEMENTS / (NORM_ROWS * CHUNK_ROW_ELEMENTS);
static_assert(BLOCK_WARPS * NORM_LANES == BLOCK_THREADS, "a warp has a norm's lanes");

DEVICE_INLINE pack<NORM_COLUMNS> sum_columns(const tile &tile, uint32_t at)
{
    using columns = quads<NORM_COLUMNS / QUAD_ELEMENTS, QUAD_ELEMENTS>;
    const segment &segment = tile.in;
    const int present = (int)tile.count - (int)at;
    if (segment.aligned && present >= NORM_COLUMNS)
        return sum_sources(columns{tile.first + at}, segment, segment.source_count);
    return sum_sources(singles<NORM_COLUMNS>{tile.first + at, present}, segment,
                       segment.source_count);
}

/* Reduces a chunk in the order that norm_chunk.h lays down. A whole warp calls this, and lane 0
 * gets the result. */
DEVICE_INLINE double reduce_chunk(const tile &tile, uint32_t at, enum norm_kind kind)
{
    /* No term is negative, so joining the first row to zeros leaves it as it is. */
    double columns[NORM_COLUMNS] = {};
    at += threadIdx.x % NORM_LANES * NORM_COLUMNS;
#pragma unroll 1
    for (uint32_t row = 0; row < NORM_ROWS; row++) {
        const auto sum = sum_columns(tile, at + row * CHUNK_ROW_ELEMENTS);
        for (int i = 0; i < NORM_COLUMNS; i++)
            columns[i] = norm_join(columns[i], norm_term(float_from_bits(sum.bits[i]), kind), kind);
    }
#pragma unroll
    for (int half = NORM_COLUMNS / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; i++)
            columns[i] = norm_join(columns[i], columns[i + half], kind);
    }
    double result = columns[0];
    for (int half = NORM_LANES / 2; half > 0; half /= 2)
        result = norm_join(result, __shfl_down_sync(0xffffffffU, result, half), kind);
    return result;
}

/* Merges one word into a norm. The words are integers, so the order of the threads cannot change
 * the result. */
DEVICE_INLINE void enter_word(struct norm *norm, uint32_t word, uint64_t value)
{
    unsigned long long *target = (unsigned long long *)&norm->words[word];
    if (value == 0)
        return;
    if (word == NORM_LARGEST_WORD)
        atomicMax(target, (unsigned long long)value);
    else
        atomicAdd(target, (unsigned long long)value);
}

DEVICE_INLINE void measure_chunk(const kernel_launch &launch, uint32_t chunk, struct norm *norm)
{
    const tile tile = find_tile(launch, chunk / TILE_CHUNKS);
    const uint32_t at = chunk % TILE_CHUNKS * (TILE_ELEMENTS / TILE_CHUNKS);
    if (at >= tile.count)
        return;
    const double result = reduce_chunk(tile, at, launch.norm_kind);
    if (threadIdx.x % NORM_LANES != 0)
        return;
    const norm_entry entry = norm_entry_of(result, launch.norm_kind);
    enter_word(norm, NORM_LARGEST_WORD, entry.largest);
    for (uint32_t i = 0; i < NORM_ENTRY_DIGITS; i++)
        enter_word(norm, entry.word + i, entry.digits[i]);
}

__global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    measure(const kernel_launch launch)
{
    __shared__ struct norm block_norm;
    if (threadIdx.x < NORM_WORDS)
        block_norm.words[threadIdx.x] = 0;
    __syncthreads();
    for (uint32_t chunk = blockIdx.x * BLOCK_WARPS + threadIdx.x / NORM_LANES;
         chunk < launch.tile_count * TILE_CHUNKS; chunk += gridDim.x * BLOCK_WARPS)
        measure_chunk(launch, chunk, &block_norm);
    __syncthreads();
    if (threadIdx.x < NORM_WORDS)
        enter_word(launch.norm, threadIdx.x, block_norm.words[threadIdx.x]);
}

/* ---- Update */

DEVICE_INLINE gpu_operand floats(float *array)
{
    return {(char *)array, DTYPE_F32, sizeof(float)};
}

template <element_function *MATHS, int COUNT>
DEVICE_INLINE void step_elements(const rule_step &step, float scale, const pack<COUNT> &sum,
                                 pack<COUNT> &weights, pack<COUNT> (&moments)[RULE_MAX_MOMENTS])
{
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        element element = {float_from_bits(weights.bits[i]), {}};
        for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++)
            element.moments[moment] = float_from_bits(moments[moment].bits[i]);
        element_update(MATHS, &step, step.moments, scale, float_from_bits(sum.bits[i]), &element);
        weights.bits[i] = float_bits(element.weight);
        for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++)
            moments[moment].bits[i] = float_bits(element.moments[moment]);
    }
}

/* The rules share their loads and stores, which are most of the code. A whole block takes each
 * branch on the step the same way. */
template <typename At>
DEVICE_INLINE void update_elements(At at, const segment &segment, const rule_step &step,
                                   float scale)
{
    auto weights = load(at, floats(segment.weights));
    decltype(weights) moments[RULE_MAX_MOMENTS];
#pragma unroll
    for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++) {
        moments[moment] = {{}, DTYPE_F32};
        if (has_moment(step.moments, moment))
            moments[moment] = load(at, floats(segment.moments[moment]));
    }
    const auto sum = sum_sources(at, segment, segment.source_count);

    uint32_t row = 0;
#define STEP_IF_CHOSEN(name, fixed, all) \
    if (step.kernel == row++)            \
        step_elements<name##_element>(step, scale, sum, weights, moments);
    FOR_EACH_RULE(STEP_IF_CHOSEN)

    store(at, floats(segment.weights), weights);
#pragma unroll
    for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++) {
        if (has_moment(step.moments, moment))
            store(at, floats(segment.moments[moment]), moments[moment]);
    }
    write_sinks(at, segment, weights);
}

/* One kernel has all the rules, so that tensors with different options share a launch. */
__global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS) update(const kernel_launch launch)
{
    const tile tile = find_tile(launch, blockIdx.x);
    const rule_step step = *tile.in.step;
    for_my_elements(tile, [&](auto at) { update_elements(at, tile.in, step, launch.scale); });
}

/* ---- Checksum */

/* A warp takes a checksum's blocks one at a time. Each lane holds one pair of neighbouring words
 * from each row of the block, since a pair is one 16-byte load. */
constexpr uint32_t WARP_THREADS = BLOCK_THREADS / BLOCK_WARPS;
constexpr uint32_t LANE_WORDS = CHECKSUM_BLOCK_WORDS / WARP_THREADS;
static_assert(RANGE_TILE_BYTES % CHECKSUM_BLOCK_BYTES == 0, "no block lies in two tiles");

/* Returns the index in the block of this lane's word number `word`. */
DEVICE_INLINE uint32_t word_index(uint32_t word)
{
    return (word / 2 * WARP_THREADS + threadIdx.x % WARP_THREADS) * 2 + word % 2;
}

DEVICE_INLINE uint64_t sum_aligned_words(const unsigned char *block,
                                         const uint64_t (&keys)[LANE_WORDS])
{
    uint64_t sum = 0;
#pragma unroll
    for (uint32_t word = 0; word < LANE_WORDS; word += 2) {
        const uint4 pair = __ldcs((const uint4 *)block + word_index(word) / 2);
        sum += checksum_word_term(uint64_t{pair.y} << 32 | pair.x, keys[word]);
        sum += checksum_word_term(uint64_t{pair.w} << 32 | pair.z, keys[word + 1]);
    }
    return sum;
}

/* A GPU faults on a misaligned load, so this joins each word from two aligned ones. It reads up to
 * a word beyond each end of the block. */
DEVICE_INLINE uint64_t sum_shifted_words(const unsigned char *block,
                                         const uint64_t (&keys)[LANE_WORDS])
{
    const uint32_t offset = (uintptr_t)block % CHECKSUM_WORD_BYTES;
    const uint64_t *aligned = (const uint64_t *)(block - offset);
    uint64_t sum = 0;
#pragma unroll
    for (uint32_t word = 0; word < LANE_WORDS; word++) {
        const uint64_t low = __ldg(aligned + word_index(word));
        const uint64_t high = __ldg(aligned + word_index(word) + 1);
        /* The upper part takes two shifts because one of 64 bits would be undefined. */
        sum += checksum_word_term(low >> 8 * offset | high << 1 << (63 - 8 * offset), keys[word]);
    }
    return sum;
}

/* This reads nothing but the block's own `bytes`, and so serves at the ends of a range. */
DEVICE_INLINE uint64_t sum_words_by_bytes(const unsigned char *block, uint32_t bytes)
{
    uint64_t sum = 0;
#pragma unroll 1
    for (uint32_t at = threadIdx.x % WARP_THREADS * CHECKSUM_WORD_BYTES; at < bytes;
         at += WARP_THREADS * CHECKSUM_WORD_BYTES)
        sum += checksum_word_term(checksum_padded_word(block + at, bytes - at),
                                  checksum_key(at / CHECKSUM_WORD_BYTES));
    return sum;
}

/* A whole warp calls this, and lane 0 gets the sum of the terms of the tile's blocks. */
DEVICE_INLINE uint64_t checksum_tile(const tiled_range range, uint64_t tile,
                                     const uint64_t (&keys)[LANE_WORDS])
{
    const uint64_t first = (tile - range.first_tile) * RANGE_TILE_BYTES;
    const bool aligned = (uintptr_t)range.data % sizeof(uint4) == 0;
    uint64_t terms = 0;
#pragma unroll 1
    for (uint64_t at = first; at < first + RANGE_TILE_BYTES && at < range.bytes;
         at += CHECKSUM_BLOCK_BYTES) {
        const uint64_t left = range.bytes - at;
        const uint32_t bytes =
            left < CHECKSUM_BLOCK_BYTES ? (uint32_t)left : uint32_t{CHECKSUM_BLOCK_BYTES};
        uint64_t sum;
        if (aligned && bytes == CHECKSUM_BLOCK_BYTES)
            sum = sum_aligned_words(range.data + at, keys);
        else if (at > 0 && left >= CHECKSUM_BLOCK_BYTES + CHECKSUM_WORD_BYTES)
            sum = sum_shifted_words(range.data + at, keys);
        else
            sum = sum_words_by_bytes(range.data + at, bytes);
        for (uint32_t half = WARP_THREADS / 2; half > 0; half /= 2)
            sum += __shfl_down_sync(0xffffffffU, sum, half);
        terms += checksum_block_term(sum, at + bytes);
    }
    return terms;
}

/* Returns the last range that starts at or before the tile, which passes over the empty ones. */
DEVICE_INLINE uint32_t find_range(const range_list &list, uint64_t tile)
{
    uint32_t index = 0;
    for (uint32_t left = list.count; left > 1; left -= left / 2) {
        if (__ldg(&list.ranges[index + left / 2].first_tile) <= tile)
            index += left / 2;
    }
    return index;
}

__global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    checksum(const kernel_launch launch)
{
    const range_list list = launch.list;
    uint64_t keys[LANE_WORDS];
#pragma unroll
    for (uint32_t word = 0; word < LANE_WORDS; word++)
        keys[word] = checksum_key(word_index(word));
    for (uint64_t tile = uint64_t{blockIdx.x} * BLOCK_WARPS + threadIdx.x / WARP_THREADS;
         tile < list.tile_count; tile += uint64_t{gridDim.x} * BLOCK_WARPS) {
        const uint32_t index = find_range(list, tile);
        const uint64_t terms = checksum_tile(list.ranges[index], tile, keys);
        if (threadIdx.x % WARP_THREADS == 0)
            atomicAdd((unsigned long long *)&list.checksums[index], (unsigned long long)terms);
    }
}

} // namespace

const void *cuda_kernel_address(enum kernel kernel)
{
    void (*const kernels[KERNEL_COUNT])(kernel_launch) = {combine, measure, update, checksum};
    return (const void *)kernels[kernel];
}
