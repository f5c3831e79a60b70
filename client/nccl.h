/* NCCL, loaded at run time, as a collective. */
#pragma once

#include "client/core/collective.h"

/* Shares the NCCL that the process has loaded already, such as PyTorch's, or else loads one.
 * STEPWELL_NCCL_LIBRARY names another, or is "none". A failure's message is the reason that status
 * will show, so it is under 200 bytes. */
struct collective *nccl_open(struct status *status);
