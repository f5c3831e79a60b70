/* The device suite's cases for checksums: that they follow their definition wherever the bytes lie,
 * and that the edits which a script makes to a tensor change them. */
#include <stdlib.h>
#include <string.h>

#include <sys/mman.h>

#include "common/model/payload_io.h"
#include "tests/kernels/cases.h"

enum {
    BLOCK_BYTES = 2048,
    BLOCK_WORDS = BLOCK_BYTES / 8,
};

/* ---- The definition, which shares no code with kernels/checksum_block.h */

static uint64_t splitmix_output(uint64_t state)
{
    state ^= state >> 30;
    state *= UINT64_C(13787848793156543929);
    state ^= state >> 27;
    state *= UINT64_C(10723151780598845931);
    return state ^ state >> 31;
}

/* Returns output number `index` of SplitMix64 from a seed of 0. */
static uint64_t splitmix(uint64_t index)
{
    return splitmix_output(UINT64_C(11400714819323198485) * (index + 1));
}

static uint64_t reference_block_sum(const unsigned char *block, uint64_t bytes)
{
    uint64_t sum = 0;
    for (uint64_t at = 0; at < bytes; at += 8) {
        uint64_t word = 0;
        memcpy(&word, block + at, bytes - at < 8 ? bytes - at : 8);
        word ^= splitmix(at / 8);
        sum += word % (UINT64_C(1) << 32) * (word >> 32) + word;
    }
    return sum;
}

static uint64_t reference_block_term(uint64_t sum, uint64_t end)
{
    return splitmix_output(sum + splitmix(BLOCK_WORDS + end));
}

static uint64_t reference_checksum(const unsigned char *data, uint64_t bytes)
{
    uint64_t checksum = 0;
    for (uint64_t at = 0; at < bytes; at += BLOCK_BYTES) {
        uint64_t end = bytes - at < BLOCK_BYTES ? bytes : at + BLOCK_BYTES;
        checksum += reference_block_term(reference_block_sum(data + at, end - at), end);
    }
    return checksum;
}

/* ---- Helpers */

/* Returns the checksums, which the caller frees. The device writes them between guards. */
static uint64_t *checksums_of(struct device *device, const struct byte_range *ranges, size_t count)
{
    struct test_array results =
        array_new(device, ON_HOST, DTYPE_U8, count * sizeof(uint64_t), NULL);
    struct status status;
    assert_true(device_checksums(device, ranges, count, results.operand.data, &status));
    uint64_t *checksums = array_bytes(&results);
    array_free(&results);
    return checksums;
}

static int compare_checksums(const void *left, const void *right)
{
    uint64_t first = *(const uint64_t *)left;
    uint64_t second = *(const uint64_t *)right;
    return (first > second) - (first < second);
}

static void assert_checksums_differ(struct device *device, const struct byte_range *ranges,
                                    size_t count)
{
    uint64_t *checksums = checksums_of(device, ranges, count);
    qsort(checksums, count, sizeof *checksums, compare_checksums);
    for (size_t i = 1; i < count; i++)
        assert_int_not_equal(checksums[i - 1], checksums[i]);
    free(checksums);
}

struct checksum_slice {
    uint64_t offset;
    uint64_t bytes;
};

/* Checks the checksum of each slice. All are of one array of random bytes, so a read past any
 * slice's end would show. */
static void check_slices(struct device *device, const struct checksum_slice *slices, size_t count)
{
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        if (total < slices[i].offset + slices[i].bytes)
            total = slices[i].offset + slices[i].bytes;
    }
    uint64_t seed = total;
    unsigned char *bytes = (unsigned char *)arbitrary_values(&seed, total / sizeof(float) + 1);
    struct test_array array = array_new(device, ON_DEVICE, DTYPE_U8, total, bytes);
    struct byte_range *ranges = calloc(count + 1, sizeof *ranges);
    for (size_t i = 0; i < count; i++) {
        if (slices[i].bytes > 0)
            ranges[i] =
                (struct byte_range){array_from(&array, slices[i].offset).data, slices[i].bytes};
    }
    uint64_t *checksums = checksums_of(device, ranges, count);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(checksums[i],
                         reference_checksum(bytes + slices[i].offset, slices[i].bytes));
    assert_array_holds(&array, bytes);
    array_free(&array);
    free(checksums);
    free(ranges);
    free(bytes);
}

/* ---- The value */

void checksums_match_the_reference_at_any_length_and_alignment(void **state)
{
    /* These lie around the edges of words, vectors, blocks and a GPU's tiles. */
    static const uint64_t lengths[] = {0,    1,    3,    7,     8,     9,     15,   16,
                                       17,   63,   65,   257,   2047,  2048,  2049, 4096,
                                       4103, 4104, 4105, 32767, 32768, 32769, 70001};
    enum {
        OFFSETS = 18
    };
    /* The published first output of SplitMix64 anchors the reference. */
    assert_int_equal(splitmix(0), UINT64_C(0xe220a8397b1dcdaf));
    struct checksum_slice slices[OFFSETS * COUNT_OF(lengths)];
    for (size_t i = 0; i < COUNT_OF(slices); i++)
        slices[i] = (struct checksum_slice){i / COUNT_OF(lengths), lengths[i % COUNT_OF(lengths)]};
    check_slices(device_of(state), slices, COUNT_OF(slices));
}

/* Each range ends where its allocation does, which the stand-in and the sanitizers watch. */
void checksums_read_nothing_past_a_range(void **state)
{
    static const unsigned char zeros[3 * BLOCK_BYTES + 32];
    struct device *device = device_of(state);
    for (uint64_t bytes = 3 * BLOCK_BYTES; bytes < sizeof zeros; bytes++) {
        struct status status;
        char *memory = device->ops->allocate(device, bytes, &status);
        assert_non_null(memory);
        struct byte_range ranges[17];
        for (size_t i = 0; i < COUNT_OF(ranges); i++)
            ranges[i] = (struct byte_range){memory + i, bytes - i};
        uint64_t *checksums = checksums_of(device, ranges, COUNT_OF(ranges));
        for (size_t i = 0; i < COUNT_OF(ranges); i++)
            assert_int_equal(checksums[i], reference_checksum(zeros, bytes - i));
        free(checksums);
        device->ops->release(device, memory, bytes);
    }
}

void checksums_do_not_depend_on_how_threads_share_them(void **state)
{
    const struct checksum_slice slices[] = {{5, 100},     {0, 7000001}, {0, 0},
                                            {3, 5 << 20}, {16, 2048},   {0, 0}};
    check_slices(device_of(state), slices, COUNT_OF(slices));
}

void checksums_take_any_number_of_ranges(void **state)
{
    /* This is more than one launch takes. */
    const size_t count = 65536 + 77;
    struct checksum_slice *slices = calloc(count, sizeof *slices);
    check_slices(device_of(state), slices, 0);
    check_slices(device_of(state), slices, 3);
    uint64_t seed = 1;
    for (size_t i = 0; i < count; i++) {
        slices[i].offset = random_bits(&seed) % 10000;
        slices[i].bytes = i % 5 == 0 ? 0 : random_bits(&seed) % 300;
    }
    check_slices(device_of(state), slices, count);
    free(slices);
}

/* The range is zeros but for its last block, so on the CPU it needs next to no memory. */
void checksums_reach_past_4_gib(void **state)
{
#ifdef __SANITIZE_THREAD__
    skip(); /* ThreadSanitizer would keep several times the range in memory. */
#endif
    enum {
        TAIL_BYTES = 1001
    };
    const uint64_t zero_bytes = (UINT64_C(1) << 32) + 3 * BLOCK_BYTES;
    const uint64_t bytes = zero_bytes + TAIL_BYTES;
    struct device *device = device_of(state);
    struct status status;
    char *memory;
    if (device->host_memory) {
        memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        assert_true(memory != MAP_FAILED);
        madvise(memory, bytes, MADV_HUGEPAGE);
    } else {
        memory = device->ops->allocate(device, bytes, &status);
        if (!memory)
            skip(); /* The stand-in has this much only if STANDIN_MEMORY_MIB says so. */
    }
    unsigned char block[BLOCK_BYTES] = {0};
    uint64_t zero_sum = reference_block_sum(block, BLOCK_BYTES);
    uint64_t expected = 0;
    for (uint64_t end = BLOCK_BYTES; end <= zero_bytes; end += BLOCK_BYTES)
        expected += reference_block_term(zero_sum, end);
    memset(block, 7, TAIL_BYTES);
    expected += reference_block_term(reference_block_sum(block, TAIL_BYTES), bytes);
    assert_true(device_copy(device, (struct operand){memory + zero_bytes, DTYPE_U8, true},
                            (struct operand){block, DTYPE_U8, false}, TAIL_BYTES, &status));

    uint64_t checksum;
    assert_true(
        device_checksums(device, &(struct byte_range){memory, bytes}, 1, &checksum, &status));
    assert_int_equal(checksum, expected);
    if (device->host_memory)
        munmap(memory, bytes);
    else
        device->ops->release(device, memory, bytes);
}

/* ---- Edits */

/* Versions of one tensor, laid end to end. No two may have the same checksum. */
struct versions {
    const void *original;
    size_t bytes; /* of each */
    size_t count;
    size_t capacity;
    char *data;
};

/* Returns a new copy of the original, for the caller to edit. */
static void *add_version(struct versions *versions)
{
    assert_true(versions->count < versions->capacity);
    char *version = versions->data + versions->count++ * versions->bytes;
    return memcpy(version, versions->original, versions->bytes);
}

/* Returns a list whose first version is the original, with room for `edits` more. */
static struct versions versions_new(const void *original, size_t bytes, size_t edits)
{
    struct versions versions = {original, bytes, 0, edits + 1, malloc((edits + 1) * bytes)};
    assert_non_null(versions.data);
    add_version(&versions);
    return versions;
}

/* Asserts that no two versions have the same checksum, and frees them. */
static void assert_versions_differ(struct device *device, struct versions versions)
{
    struct test_array array =
        array_new(device, ON_DEVICE, DTYPE_U8, versions.count * versions.bytes, versions.data);
    struct byte_range *ranges = calloc(versions.capacity, sizeof *ranges);
    for (size_t i = 0; i < versions.count; i++)
        ranges[i] =
            (struct byte_range){array_from(&array, i * versions.bytes).data, versions.bytes};
    assert_checksums_differ(device, ranges, versions.count);
    array_free(&array);
    free(ranges);
    free(versions.data);
}

static void check_bit_flips(struct device *device, const void *original, size_t bytes)
{
    struct versions versions = versions_new(original, bytes, 8 * bytes);
    for (size_t bit = 0; bit < 8 * bytes; bit++)
        ((unsigned char *)add_version(&versions))[bit / 8] ^= (unsigned char)(1U << bit % 8);
    assert_versions_differ(device, versions);
}

void checksums_notice_any_flipped_bit(void **state)
{
    enum {
        WORDS = 32
    };
    uint64_t seed = 1;
    float *values = random_values(&seed, 2 * WORDS);
    check_bit_flips(device_of(state), values, 8 * WORDS - 3);
    free(values);
    uint64_t words[WORDS] = {0};
    check_bit_flips(device_of(state), words, sizeof words - 3);

    /* A word that cancels its key zeroes the product, and its bits must count all the same. */
    for (size_t i = 0; i < WORDS; i++) {
        for (size_t bit = 0; bit < 64; bit += 21) {
            uint64_t pair[2][WORDS] = {{0}};
            pair[0][i] = splitmix(i);
            pair[1][i] = splitmix(i) ^ UINT64_C(1) << bit;
            struct versions versions = versions_new(pair[0], sizeof pair[0], 1);
            memcpy(add_version(&versions), pair[1], sizeof pair[1]);
            assert_versions_differ(device_of(state), versions);
        }
    }
}

static void swap_bytes(char *left, char *right, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++) {
        char kept = left[i];
        left[i] = right[i];
        right[i] = kept;
    }
}

/* Swaps each pair of rows, which must all differ. */
static void check_swaps(struct device *device, const void *original, size_t rows, size_t row_bytes)
{
    struct versions versions = versions_new(original, rows * row_bytes, rows * (rows - 1) / 2);
    for (size_t first = 0; first < rows; first++) {
        for (size_t second = first + 1; second < rows; second++) {
            char *version = add_version(&versions);
            swap_bytes(version + first * row_bytes, version + second * row_bytes, row_bytes);
        }
    }
    assert_versions_differ(device, versions);
}

void checksums_notice_swapped_elements_and_rows(void **state)
{
    enum {
        ELEMENTS = 40,
        ROWS = 10,
        MAX_COLUMNS = 1024,
    };
    struct device *device = device_of(state);
    uint16_t halves[ELEMENTS];
    for (size_t i = 0; i < ELEMENTS; i++)
        halves[i] = (uint16_t)(0x3f80 + i);
    check_swaps(device, halves, ELEMENTS, sizeof *halves);

    uint64_t seed = 1;
    float *values = random_values(&seed, ROWS * MAX_COLUMNS);
    check_swaps(device, values, ELEMENTS, sizeof(float));
    check_swaps(device, values, ELEMENTS, sizeof(double));
    /* Rows of 512 are whole blocks, whose words have the same keys. */
    static const size_t widths[] = {16, 33, 256, 512, MAX_COLUMNS};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        size_t columns = widths[i];
        check_swaps(device, values, ROWS, columns * sizeof(float));
        float *identity = calloc(ROWS * columns, sizeof *identity);
        for (size_t row = 0; row < ROWS; row++)
            identity[row * columns + row] = 1;
        check_swaps(device, identity, ROWS, columns * sizeof(float));
        free(identity);
    }
    free(values);
}

/* Negates each element, each pair of neighbours, and then all. Unless the elements are zeros
 * already, it zeroes each and then all. */
static void check_signs_and_zeroing(struct device *device, const float *values, size_t count)
{
    bool zeroing = values[0] != 0;
    struct versions versions = versions_new(values, count * sizeof *values, 3 * count + 2);
    float *all_negated = add_version(&versions);
    for (size_t i = 0; i < count; i++) {
        all_negated[i] = -values[i];
        float *version = add_version(&versions);
        version[i] = -values[i];
        if (i > 0) {
            version = add_version(&versions);
            version[i - 1] = -values[i - 1];
            version[i] = -values[i];
        }
        if (zeroing)
            ((float *)add_version(&versions))[i] = 0;
    }
    if (zeroing)
        memset(add_version(&versions), 0, versions.bytes);
    assert_versions_differ(device, versions);
}

void checksums_notice_negation_and_zeroing(void **state)
{
    /* An even number of sign bits would cancel in a plain sum of words. */
    enum {
        COUNT = BLOCK_BYTES / sizeof(float) + 8
    };
    uint64_t seed = 1;
    float *values = random_values(&seed, COUNT);
    check_signs_and_zeroing(device_of(state), values, COUNT);
    for (size_t i = 0; i < COUNT; i++)
        values[i] = 1;
    check_signs_and_zeroing(device_of(state), values, COUNT);
    /* Negating these sets -0.0 against +0.0. */
    memset(values, 0, COUNT * sizeof *values);
    check_signs_and_zeroing(device_of(state), values, COUNT);
    free(values);
}

void checksums_tell_lengths_and_constants_apart(void **state)
{
    enum {
        LENGTHS = 2 * BLOCK_BYTES + 20,
        COUNT = 2 * BLOCK_BYTES / sizeof(float),
        CONSTANTS = 256,
    };
    static const float zeros[LENGTHS];
    static struct byte_range ranges[LENGTHS];
    struct device *device = device_of(state);
    struct test_array array = array_new(device, ON_DEVICE, DTYPE_U8, LENGTHS, zeros);
    for (size_t i = 0; i < LENGTHS; i++)
        ranges[i] = (struct byte_range){array.operand.data, i};
    assert_checksums_differ(device, ranges, LENGTHS);
    array_free(&array);

    struct versions versions = versions_new(zeros, COUNT * sizeof(float), 3 * CONSTANTS);
    for (int constant = 1; constant < CONSTANTS; constant++) {
        memset(add_version(&versions), constant, versions.bytes);
        float *positive = add_version(&versions);
        float *negative = add_version(&versions);
        for (size_t i = 0; i < COUNT; i++) {
            positive[i] = (float)constant / 16;
            negative[i] = -positive[i];
        }
    }
    assert_versions_differ(device, versions);
}
