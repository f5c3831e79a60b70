/* Scans a checkpoint's elements, as they are written or read, for signs of divergence. */
#pragma once

#include "common/model/span_iter.h"

/* Returns whether the elements hold a NaN or, if their tensor is a parameter that has been trained,
 * an infinity. Other tensors, such as masks and observers, keep infinities on purpose. The elements
 * are whole, and belong to the iterator's next span. */
bool holds_nonfinite(const Wire__Record *record, const struct span_iter *iter, const void *elements,
                     size_t bytes);
