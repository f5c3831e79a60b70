/* Maps a sample's turn in a data epoch to its index in the data set, in constant memory.
 *
 * A checkpoint says only which turns have been used, so this function must never change. */
#pragma once

#include <stdint.h>

#include "stepwell/v1/model.pb-c.h"

/* `order` has been checked, and `turn` is less than its length. */
uint64_t permutation_index(const Wire__DataOrder *order, uint64_t data_epoch, uint64_t turn);
