/* Tells whether a state is finite, from its entries as they are written or read. */
#pragma once

#include "common/model/span_iter.h"

/* Whether the elements, which are whole and belong to the walk's next span, hold a NaN or, if the
 * tensor has been trained, an infinity. Masks and observers keep infinities on purpose. */
bool holds_nonfinite(const Wire__Record *record, const struct span_iter *iter, const void *elements,
                     size_t bytes);
