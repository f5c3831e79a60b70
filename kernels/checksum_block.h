/* How one block of bytes enters a checksum, on every device. This file is both C and CUDA.
 *
 * A range is cut into blocks of 2 KiB, counted from its first byte, and a block into little-endian
 * 64-bit words. The last block may have fewer words, and its last word is padded with zeros. With
 * all sums taken modulo 2^64:
 *
 *   1. a block's sum is that of checksum_word_term() over its words;
 *   2. the checksum is the sum of checksum_block_term() over the blocks, and so 0 for no bytes.
 *
 * Both sums may be taken in any order. XXH3 itself is not used because it scrambles its
 * accumulators after each block: every block then depends on the one before, so a range cannot be
 * split among a GPU's threads.
 *
 * A change within one aligned group of 4 bytes always changes the checksum. Another change is
 * missed by chance: about once in 2^32 if it lies in one block, and far less often if it lies in
 * several. The keys are public, so the checksum is no defence against bytes that were chosen to
 * collide. */
#pragma once

#include "kernels/arithmetic.h"

enum {
    CHECKSUM_WORD_BYTES = 8,
    CHECKSUM_BLOCK_WORDS = 256,
    CHECKSUM_BLOCK_BYTES = CHECKSUM_BLOCK_WORDS * CHECKSUM_WORD_BYTES,
};

/* This is SplitMix64's output function, which is a bijection. */
KERNEL_INLINE uint64_t checksum_mix(uint64_t value)
{
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

/* Keys are mixed because evenly spaced ones would cancel: swapping two sparse rows would add to one
 * word's term just what it takes from another's. Mixing costs more than reading a word does, so all
 * blocks share the keys of their words, and a device works those out once. */
KERNEL_INLINE uint64_t checksum_key(uint64_t index)
{
    return checksum_mix((index + 1) * UINT64_C(0x9e3779b97f4a7c15));
}

/* `key` is checksum_key() of the word's index in its block. The product alone would ignore one half
 * whenever the other is zero. With the keyed word added, a change of one half is multiplied by a
 * number that is positive and has at most 32 factors of two, so the change cannot vanish. */
KERNEL_INLINE uint64_t checksum_word_term(uint64_t word, uint64_t key)
{
    uint64_t keyed = word ^ key;
    return (uint64_t)(uint32_t)keyed * (uint32_t)(keyed >> 32) + keyed;
}

/* `end` is the offset in the range just past the block's last byte. It gives the term the block's
 * position, and gives the checksum the range's length. */
KERNEL_INLINE uint64_t checksum_block_term(uint64_t block_sum, uint64_t end)
{
    return checksum_mix(block_sum + checksum_key(CHECKSUM_BLOCK_WORDS + end));
}

/* Reads the word at `bytes` a byte at a time, with zeros for all but the first `present`. */
KERNEL_INLINE uint64_t checksum_padded_word(const unsigned char *bytes, uint64_t present)
{
    uint64_t word = 0;
    for (uint32_t i = 0; i < CHECKSUM_WORD_BYTES && i < present; i++)
        word |= (uint64_t)bytes[i] << 8 * i;
    return word;
}
