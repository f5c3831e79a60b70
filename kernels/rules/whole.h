/* The rules that need a whole tensor, from which the host and every device build their tables.
 *
 * Such a rule has two files. rules/NAME.h, which is both C and CUDA, defines the functions of its
 * elementwise stages, and stage.h gives each a row. rules/NAME.c defines NAME_rule, and lists the
 * stages of an update. */
#pragma once

#include "kernels/rules/adafactor.h"
#include "kernels/rules/muon.h"

#define FOR_EACH_WHOLE_RULE(ROW) \
    ROW(adafactor)               \
    ROW(muon)

#define WHOLE_RULE_ADDRESS(name) &name##_rule,
