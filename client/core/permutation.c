#include "client/core/permutation.h"

enum {
    FEISTEL_ROUNDS = 8,
    /* Narrower halves have so few round functions that some orders would be plainly favoured. */
    MIN_HALF_BITS = 4,
};

/* SplitMix64's step: a bijection in which each bit of the input affects every bit of the output. */
static uint64_t mix(uint64_t value)
{
    value += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

/* A Feistel network, which permutes the numbers of twice `half_bits` bits. */
static uint64_t encipher(uint64_t value, uint64_t key, unsigned half_bits)
{
    uint64_t mask = (UINT64_C(1) << half_bits) - 1;
    uint64_t left = value >> half_bits;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < FEISTEL_ROUNDS; round++) {
        uint64_t next = left ^ (mix(key ^ round << 32 ^ right) & mask);
        left = right;
        right = next;
    }
    return left << half_bits | right;
}

uint64_t permutation_index(const Wire__DataOrder *order, uint64_t data_epoch, uint64_t turn)
{
    if (!order->shuffle)
        return turn;
    uint64_t key = mix(mix(order->seed) ^ data_epoch);
    unsigned half_bits = MIN_HALF_BITS;
    while (UINT64_C(1) << 2 * half_bits < order->length)
        half_bits++;
    /* This is cycle walking. The cycle that holds `turn` comes back below the length, at the latest
     * at `turn` itself. */
    uint64_t index = encipher(turn, key, half_bits);
    while (index >= order->length)
        index = encipher(index, key, half_bits);
    return index;
}
