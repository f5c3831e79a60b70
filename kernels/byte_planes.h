/* Turns the change between two arrays of floating-point values into bytes that compress well.
 *
 * Each value is taken as an integer *word* of 2 or 4 bytes. Close values of one sign have close
 * words, so the new word minus the old is a small number. Zigzag coding moves that number's sign to
 * its lowest bit, which leaves its high bytes zero. *Plane* k then holds byte k of every number, so
 * that an entropy coder sees the nearly random low bytes apart from the nearly constant high ones.
 *
 * The arithmetic is modular, so any bytes at all make the round trip. The arrays may have any
 * alignment, and must not overlap. */
#pragma once

#include <stddef.h>

/* Writes the `word_bytes` planes of `values` minus `base`, each of `count` bytes, end to end. */
void byte_planes_subtract(unsigned char *planes, const void *values, const void *base, size_t count,
                          size_t word_bytes);

/* Adds such planes to `values`, which holds the base. */
void byte_planes_add(void *values, const unsigned char *planes, size_t count, size_t word_bytes);
