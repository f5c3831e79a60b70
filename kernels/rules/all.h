/* The table of rules, from which the host and every device build theirs.
 *
 * A row is a name, then the fewest and the most moments that the rule's options can ask for. The
 * file rules/NAME.h, which is both C and CUDA, defines:
 *
 *   NAME_rule      its struct rule, for the host;
 *   NAME_element   its maths, as an element_function. */
#pragma once

#include "kernels/rules/adam.h"
#include "kernels/rules/adamw.h"
#include "kernels/rules/sgd.h"

#define FOR_EACH_RULE(ROW) \
    ROW(sgd, 0, 1)         \
    ROW(adam, 2, 3)        \
    ROW(adamw, 2, 3)
