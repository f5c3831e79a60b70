/* The table of rules, from which the host and every device build theirs.
 *
 * A row is a name, then how many moments the rule always has, which come first in its list, and how
 * many it can have. The file rules/NAME.h, which is both C and CUDA, defines:
 *
 *   NAME_rule      its struct rule, for the host;
 *   NAME_element   its maths, as an element_function. */
#pragma once

#include "kernels/rules/adadelta.h"
#include "kernels/rules/adagrad.h"
#include "kernels/rules/adam.h"
#include "kernels/rules/adamax.h"
#include "kernels/rules/adamw.h"
#include "kernels/rules/asgd.h"
#include "kernels/rules/nadam.h"
#include "kernels/rules/radam.h"
#include "kernels/rules/rmsprop.h"
#include "kernels/rules/rprop.h"
#include "kernels/rules/sgd.h"

#define FOR_EACH_RULE(ROW) \
    ROW(sgd, 0, 1)         \
    ROW(adam, 2, 3)        \
    ROW(adamw, 2, 3)       \
    ROW(adamax, 2, 2)      \
    ROW(nadam, 2, 2)       \
    ROW(radam, 2, 2)       \
    ROW(rmsprop, 1, 3)     \
    ROW(adagrad, 1, 1)     \
    ROW(adadelta, 2, 2)    \
    ROW(asgd, 1, 1)        \
    ROW(rprop, 2, 2)

/* Whether a row's rule can ask for this set of moments. */
#define ROW_ALLOWS(set, fixed, all) ((set) < 1U << (all) && ((set) + 1) % (1U << (fixed)) == 0)
